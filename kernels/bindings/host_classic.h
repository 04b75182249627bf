// host.h on the classic TORCH_LIBRARY API, for torch 2.1 to 2.10. A build serves only the torch
// that it was made against.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <optional>

namespace corex {

using at::Tensor;
using c10::ScalarType;

// torch 2.1 cannot pass a std::optional, so the ops take their arguments from its stack themselves.
template <typename T>
void unbox(const c10::IValue& value, T& to) {
  to = value.to<T>();
}

template <typename T>
void unbox(const c10::IValue& value, std::vector<T>& to);

template <typename T>
void unbox(const c10::IValue& value, std::optional<T>& to) {
  if (!value.isNone()) unbox(value, to.emplace());
}

template <typename T>
void unbox(const c10::IValue& value, std::vector<T>& to) {
  for (const c10::IValue& item : value.toListRef()) unbox(item, to.emplace_back());
}

template <typename Result, typename... Arguments>
void call_on_stack(Result (*op)(Arguments...), torch::jit::Stack& stack) {
  std::tuple<Arguments...> arguments;
  auto next = stack.end() - sizeof...(Arguments);
  std::apply([&](auto&... each) { (unbox(*next++, each), ...); }, arguments);
  torch::jit::drop(stack, sizeof...(Arguments));
  if constexpr (std::is_void_v<Result>) {
    std::apply(op, std::move(arguments));
  } else if constexpr (std::is_same_v<Result, Tensor>) {
    stack.emplace_back(std::apply(op, std::move(arguments)));
  } else {
    std::apply([&](auto... each) { (stack.emplace_back(each), ...); },
               std::apply(op, std::move(arguments)));
  }
}

template <auto kOp>
void boxed(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  call_on_stack(kOp, *stack);
}

}  // namespace corex

#define COREX_BOXED(name) torch::CppFunction::makeFromBoxedFunction<&boxed<&name##_op>>()
#define COREX_OP(name, signature)                                         \
  TORCH_LIBRARY_FRAGMENT(corex, m) { m.def(#name signature); }            \
  TORCH_LIBRARY_IMPL(corex, CPU, m) { m.impl(#name, COREX_BOXED(name)); } \
  TORCH_LIBRARY_IMPL(corex, CUDA, m) { m.impl(#name, COREX_BOXED(name)); }

// The checks that every op over a paged KV cache shares.
#pragma once

#include "bindings/call.h"
#include "kv_cache/paged_cache.h"

namespace corex {

inline HeadScales check_scale(Call& call, const char* name, const OptionalTensor& scale,
                              DType cached) {
  if (!scale) return {};
  call.require(is_fp8(cached), name, " is given for a cache that is not FP8; expected None");
  const bool is_shared = scale->dim() == 0 || (scale->dim() == 1 && scale->sizes()[0] == 1);
  const char* shape = !is_shared ? "Hkv" : scale->dim() == 0 ? "" : "1";
  const View view = call.floats(name, *scale, shape, DType::f32);
  const HeadScales scales{reinterpret_cast<const float*>(view.data),
                          is_shared ? 0 : view.stride[0]};
  for (int64_t head = 0; call.on_cpu() && head < call["Hkv"]; ++head)
    call.require(isfinite(scales.of(head)), name,
                 " holds a number that is not positive and finite");
  return scales;
}

// The head size has been checked as "D". The two caches may cut their heads in different ways.
inline PagedCache check_cache(Call& call, const Tensor& cache, const OptionalTensor& scale,
                              bool holds_keys) {
  const char* name = holds_keys ? "key_cache" : "value_cache";
  const auto checked = [&](const char* shape) {
    return call.checked(name, cache, shape,
                        {DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::e5m2});
  };
  View view;
  if (cache.defined() && cache.dim() == 5) {
    view = checked(holds_keys ? "N Hkv block D/x x" : "N Hkv block D/y y");
    call.require(view.size[3] * view.size[4] == call["D"], name, " has heads of ", view.size[3],
                 " x ", view.size[4], " elements; expected D=", call["D"], " in all");
  } else {
    view = checked("N Hkv block D").split(3, 1, call["D"]);
  }
  call.require(call["block"] > 0, name, " has blocks of 0 tokens; expected at least 1");
  return {view, check_scale(call, holds_keys ? "key_scale" : "value_scale", scale, view.dtype)};
}

}  // namespace corex

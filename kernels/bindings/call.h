// One call of an op: checks its arguments by name, allocates, and runs a kernel on their device.
#pragma once

#include <string_view>

#include "bindings/host.h"
#include "cpu/instruction_sets.h"

namespace corex {

std::optional<DType> dtype_of(const Tensor& tensor);
std::vector<std::string_view> words_of(std::string_view text);

// A shape is written as names with spaces between, such as "T H". A name takes its size from the
// first argument that has it, and every later one must agree.
class Call final : public Host {
 public:
  Call(const char* op, const Tensor& first);

  View floats(const char* name, const Tensor& tensor, const char* shape) {
    return checked(name, tensor, shape, {DType::bf16, DType::f16, DType::f32});
  }
  View floats(const char* name, const Tensor& tensor, const char* shape, DType dtype) {
    return checked(name, tensor, shape, {dtype});
  }
  View any_weight(const char* name, const Tensor& tensor, const char* shape) {
    return checked(name, tensor, shape,
                   {DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::u8});
  }
  // If `is_packed`, a byte holds two elements of the last dimension.
  View checked(const char* name, const Tensor& tensor, const char* shape,
               std::initializer_list<DType> dtypes, bool is_packed = false);
  View sized(const char* name, const Tensor& tensor, const std::vector<int64_t>& sizes,
             DType dtype);

  // An argument that was left out gives an absent view.
  template <typename... Rest>
  View floats(const char* name, const OptionalTensor& tensor, Rest... rest) {
    return tensor ? floats(name, *tensor, rest...) : View{};
  }
  View integers(const char* name, const OptionalTensor& tensor, const char* shape) {
    return tensor ? checked(name, *tensor, shape, {DType::i32, DType::i64}) : View{};
  }
  View booleans(const char* name, const OptionalTensor& tensor, const char* shape) {
    return tensor ? checked(name, *tensor, shape, {DType::boolean}) : View{};
  }

  int64_t operator[](std::string_view dimension) const;
  void define(std::string_view dimension, int64_t size) { sizes_.emplace_back(dimension, size); }

  // Marks an argument as changed in place. It may share memory neither with itself nor with another
  // argument, unless it is the very tensor that `may_be` names.
  View writable(const char* name, const View& view, const char* may_be = "");

  // Refuses an index outside [low, end). Only the CPU can look without waiting for a device.
  void check_range(const char* name, const View& indices, int64_t low, int64_t end) const;

  // Refuses a row that a GPU kernel would have to hold in more shared memory than it may use.
  void check_scratch(const char* what, int64_t floats) const;

  bool on_cpu() const { return device_ == kOnCpu; }

  [[noreturn]] void fail(const std::string& message) const;
  template <typename... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (!condition) fail((text(parts) + ...));
  }

  struct Output {
    Tensor tensor;
    View view;
  };
  Output output(DType dtype, std::initializer_list<int64_t> sizes) const;

  View scratch(DType dtype, std::initializer_list<int64_t> sizes) override;
  void parallel_for(int64_t count, int64_t grain,
                    const std::function<void(int64_t, int64_t)>& range) override {
    run_on_threads(count, grain, range);
  }

  // Calls `kernel` with a Cpu or a Cuda.
  template <typename Kernel>
  void run(const Kernel& kernel) {
    check_overlaps();
    if (on_cpu()) return kernel(Cpu{*this, vector_kernels()});
#ifdef COREX_WITH_CUDA
    const Chip chip = describe_chip(device_);
    if (chip.code_arch != 0) {
      const CurrentDevice current(device_);
      return kernel(Cuda{*this, current_stream(device_), chip});
    }
#endif
    throw std::runtime_error(std::string("corex::") + op_ + ": the library has no kernels for " +
                             "this GPU; it was built for [" COREX_ARCHS "]");
  }

 private:
  static std::string text(std::string_view part) { return std::string(part); }
  static std::string text(int64_t part) { return std::to_string(part); }
  DType checked_dtype(const char* name, const Tensor& tensor,
                      std::initializer_list<DType> dtypes) const;
  const int64_t* find(std::string_view dimension) const;
  View remembered(const char* name, const View& view);
  void check_overlaps() const;  // in overlap.cpp

  struct Argument {
    std::string name;
    View view;
    const char* may_be;  // null unless the argument is written
  };

  const char* op_;
  Tensor first_;
  int device_;
  std::vector<std::pair<std::string_view, int64_t>> sizes_;
  std::vector<Argument> arguments_;
  std::vector<Tensor> scratch_;
};

}  // namespace corex

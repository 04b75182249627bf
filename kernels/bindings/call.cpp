#include "bindings/call.h"

#include <algorithm>

#include "bindings/overlap.h"
#include "common/tasks.h"

namespace corex {
namespace {

template <typename Items, typename Show>
std::string joined(const Items& items, const char* separator, Show show) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : separator) + show(item);
  return text;
}

template <typename Sizes>
std::string shape_text(const Sizes& sizes) {
  return "(" + joined(sizes, ", ", [](int64_t size) { return std::to_string(size); }) + ")";
}

std::string name_of(DType dtype) { return dtype_name(scalar_type(dtype)); }

std::string device_name(int device) {
  if (device == kElsewhere) return "a device without kernels";
  return device == kOnCpu ? "cpu" : "cuda:" + std::to_string(device);
}

}  // namespace

std::vector<std::string_view> words_of(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    words.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(text.size(), words.back().size() + 1));
  }
  return words;
}

Call::Call(const char* op, const Tensor& first)
    : op_(op), first_(first), device_(device_of(first)) {
  require(device_ != kElsewhere, "the first argument is on ", device_name(device_),
          "; expected cpu or cuda");
}

void Call::fail(const std::string& message) const {
  throw std::invalid_argument(std::string("corex::") + op_ + ": " + message);
}

const int64_t* Call::find(std::string_view dimension) const {
  for (const auto& [name, size] : sizes_) {
    if (name == dimension) return &size;
  }
  return nullptr;
}

int64_t Call::operator[](std::string_view dimension) const { return *find(dimension); }

DType Call::checked_dtype(const char* name, const Tensor& tensor,
                          std::initializer_list<DType> dtypes) const {
  require(tensor.defined(), name, " is None; expected a tensor");
  if (device_of(tensor) != device_) {
    fail(text(name) + " is on " + device_name(device_of(tensor)) + "; expected " +
         device_name(device_) + ", like the first argument");
  }
  const std::optional<DType> dtype = dtype_of(tensor);
  if (!dtype || std::find(dtypes.begin(), dtypes.end(), *dtype) == dtypes.end()) {
    fail(text(name) + " has dtype " + dtype_name(tensor.scalar_type()) + "; expected " +
         joined(dtypes, " or ", name_of));
  }
  return *dtype;
}

View Call::checked(const char* name, const Tensor& tensor, const char* shape,
                   std::initializer_list<DType> dtypes, bool is_packed) {
  const DType dtype = checked_dtype(name, tensor, dtypes);
  const auto sizes = tensor.sizes();
  const std::vector<std::string_view> dimensions = words_of(shape);
  bool agrees = sizes.size() == dimensions.size();
  for (size_t d = 0; agrees && d < sizes.size(); ++d) {
    const int64_t size = is_packed && d + 1 == sizes.size() ? 2 * sizes[d] : sizes[d];
    if (dimensions[d] == "1") {
      agrees = size == 1;
    } else if (const int64_t* known = find(dimensions[d])) {
      agrees = size == *known;
    } else {
      define(dimensions[d], size);
    }
  }
  if (!agrees) {
    const auto expected = [&](std::string_view dimension) {
      const int64_t* known = find(dimension);
      return text(dimension) + (known ? "=" + text(*known) : "");
    };
    fail(text(name) + " has shape " + shape_text(sizes) + "; expected (" +
         joined(dimensions, ", ", expected) + (is_packed ? "), two to a byte" : ")"));
  }
  return remembered(name, view_of(tensor, dtype));
}

View Call::sized(const char* name, const Tensor& tensor, const std::vector<int64_t>& sizes,
                 DType dtype) {
  checked_dtype(name, tensor, {dtype});
  const auto given = tensor.sizes();
  if (!std::equal(given.begin(), given.end(), sizes.begin(), sizes.end()))
    fail(text(name) + " has shape " + shape_text(given) + "; expected " + shape_text(sizes));
  return remembered(name, view_of(tensor, dtype));
}

View Call::any_weight(const char* name, const Tensor& tensor, const char* shape) {
  return checked(name, tensor, shape,
                 {DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::u8});
}

View Call::floats(const char* name, const Tensor& tensor, const char* shape) {
  return checked(name, tensor, shape, {DType::bf16, DType::f16, DType::f32});
}

View Call::floats(const char* name, const Tensor& tensor, const char* shape, DType dtype) {
  return checked(name, tensor, shape, {dtype});
}

View Call::integers(const char* name, const Tensor& tensor, const char* shape) {
  return checked(name, tensor, shape, {DType::i32, DType::i64});
}

View Call::booleans(const char* name, const Tensor& tensor, const char* shape) {
  return checked(name, tensor, shape, {DType::boolean});
}

View Call::remembered(const char* name, const View& view) {
  arguments_.push_back({name, view, nullptr});
  return view;
}

View Call::writable(const char* name, const View& view, const char* may_be) {
  for (Argument& argument : arguments_) {
    if (argument.name == name) argument.may_be = may_be;
  }
  return view;
}

void Call::check_overlaps() const {
  for (const Argument& written : arguments_) {
    if (!written.may_be) continue;
    require(!overlaps_itself(written.view), written.name, " is changed in place, but its elements ",
            "share memory; expected a tensor that is not expanded or unfolded");
    for (const Argument& other : arguments_) {
      if (&other == &written || !share_memory(written.view, other.view)) continue;
      require(other.name == written.may_be && are_same_elements(written.view, other.view),
              written.name, " is changed in place, but overlaps ", other.name,
              "; expected memory of its own");
    }
  }
}

void Call::check_range(const char* name, const View& indices, int64_t low, int64_t end) const {
  if (!on_cpu() || !indices) return;
  const View rows = indices.rank == 1 ? indices.split(0, 1, indices.size[0]) : indices;
  for (int64_t i = 0; i < rows.size[0]; ++i) {
    for (int64_t j = 0; j < rows.size[1]; ++j) {
      const int64_t index = rows.row(i).integer(j);
      require(index < end, name, " holds ", index, "; expected less than ", end);
      require(index >= low, name, " holds ", index, "; expected at least ", low);
    }
  }
}

void Call::check_scratch(const char* what, int64_t floats) const {
  require(on_cpu() || floats <= kMaxGpuScratchFloats, what, " is ", floats,
          "; on a GPU, expected at most ", kMaxGpuScratchFloats);
}

Call::Output Call::output(DType dtype, std::initializer_list<int64_t> sizes) const {
  const Tensor tensor = empty_beside(first_, scalar_type(dtype), sizes);
  return {tensor, view_of(tensor, dtype)};
}

View Call::scratch(DType dtype, std::initializer_list<int64_t> sizes) {
  const Output buffer = output(dtype, sizes);
  scratch_.push_back(buffer.tensor);
  return buffer.view;
}

void Call::parallel_for(int64_t count, int64_t grain,
                        const std::function<void(int64_t, int64_t)>& range) {
  run_on_threads(count, grain, range);
}

}  // namespace corex

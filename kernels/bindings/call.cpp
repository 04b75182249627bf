#include "bindings/call.h"

#include <algorithm>

#include "common/tasks.h"

namespace corex {
namespace {

// The first are in the order of DType.
constexpr int kKnownTypes = 9;
constexpr std::pair<ScalarType, const char*> kTypes[] = {
    {ScalarType::Float, "float32"},
    {ScalarType::Half, "float16"},
    {ScalarType::BFloat16, "bfloat16"},
    {ScalarType::Int, "int32"},
    {ScalarType::Long, "int64"},
    {ScalarType::Bool, "bool"},
    {ScalarType::Float8_e4m3fn, "float8_e4m3fn"},
    {ScalarType::Byte, "uint8"},
    {ScalarType::Float8_e5m2, "float8_e5m2"},
    {ScalarType::Double, "float64"},
    {ScalarType::Short, "int16"},
    {ScalarType::Char, "int8"}};

ScalarType scalar_type(DType dtype) { return kTypes[static_cast<int>(dtype)].first; }

// As Python spells it.
std::string dtype_name(ScalarType type) {
  for (const auto& [known, name] : kTypes) {
    if (known == type) return name;
  }
  return toString(type);
}

View view_of(const Tensor& tensor, DType dtype) {
  View view;
  view.data = static_cast<char*>(tensor.data_ptr());
  view.dtype = dtype;
  view.rank = tensor.dim();
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (int d = 0; d < view.rank; ++d) {
    view.size[d] = sizes[d];
    view.stride[d] = strides[d];
  }
  return view;
}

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

std::optional<DType> dtype_of(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  for (int i = 0; i < kKnownTypes; ++i) {
    if (kTypes[i].first == type) return static_cast<DType>(i);
  }
  return std::nullopt;
}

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

}  // namespace corex

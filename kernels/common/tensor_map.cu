#include <cudaTypedefs.h>

#include "common/launch.cuh"
#include "common/pipeline_sm90.cuh"

namespace corex {
namespace {

CUtensorMap encoded(const void* data, std::initializer_list<MapDimension> dimensions,
                    CUtensorMapDataType type, CUtensorMapSwizzle swizzle) {
  // Looked up, not linked, so that the library also loads where there is no driver.
  static const auto encode_map = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault),
               "finding the driver's tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  cuuint64_t sizes[kMaxRank], strides[kMaxRank];
  cuuint32_t box[kMaxRank], steps[kMaxRank], rank = 0;
  for (const MapDimension& dimension : dimensions) {
    sizes[rank] = dimension.size;
    // A dimension of one may have any stride in torch, but not here.
    strides[rank] = dimension.size > 1 ? dimension.stride_bytes : sizeof(Words);
    box[rank] = dimension.box;
    steps[rank++] = 1;
  }
  // With promotion to 256 bytes, an H200 streams weights 2% slower.
  CUtensorMap map;
  const CUresult status =
      encode_map(&map, type, rank, const_cast<void*>(data), sizes, strides + 1, box, steps,
                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_64B,
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("corex: CUDA refused a tensor map, with error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace

CUtensorMap tensor_map(const void* data, std::initializer_list<MapDimension> dimensions) {
  const bool is_narrow = dimensions.begin()->box == 32;
  return encoded(data, dimensions, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                 is_narrow ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap word_map(const void* data, std::initializer_list<MapDimension> dimensions) {
  return encoded(data, dimensions, CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace corex

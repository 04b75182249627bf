#include <cudaTypedefs.h>

#include "common/launch.cuh"
#include "common/pipeline_sm90.cuh"

namespace corex {

CUtensorMap tensor_map(const void* data, std::initializer_list<MapDimension> dimensions) {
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
  CUtensorMap map;
  const CUresult status =
      encode_map(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), sizes,
                 strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                 box[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("corex: CUDA refused a tensor map, with error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace corex

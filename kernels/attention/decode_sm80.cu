#include "attention/decode_products_sm80.cuh"
// After the products.
#include "attention/decode.cuh"

namespace corex::attention {

void launch_decode_sm80(const Params& p, Format format, int rows, const Cuda& device) {
  with_format(format, [&](auto cache, auto size) {
    constexpr DType kCache = decltype(cache)::value;
    constexpr int kSize = decltype(size)::value;
    if constexpr (kSize == 256) {
      if (rows == 16) return launch_shape<Shape<kCache, kSize, 16>, WarpProducts>(p, device);
      if (rows == 64) return launch_shape<Shape<kCache, kSize, 64>, WarpProducts>(p, device);
    }
    launch_shape<Shape<kCache, kSize, 32>, WarpProducts>(p, device);
  });
}

}  // namespace corex::attention

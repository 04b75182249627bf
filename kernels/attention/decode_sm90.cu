#include "attention/decode_products_sm90.cuh"
// After the products.
#include "attention/decode.cuh"

namespace corex::attention {

void launch_decode_sm90(const Params& p, Format format, int rows, const Cuda& device) {
  with_format(format, [&](auto cache, auto) {
    constexpr DType kCache = decltype(cache)::value;
    constexpr int kOtherRows = kIsFp8<kCache> ? 32 : 128;
    if (rows == 64) return launch_shape<Shape<kCache, 256, 64, true>, GroupProducts>(p, device);
    launch_shape<Shape<kCache, 256, kOtherRows, true>, GroupProducts>(p, device);
  });
}

}  // namespace corex::attention

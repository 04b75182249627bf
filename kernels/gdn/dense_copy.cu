#include "common/tasks.h"
#include "gdn/untuned.h"

namespace corex {

View dense_copy(const View& view, DType type, const Cuda& device) {
  View from = view;
  while (from.rank < 3) from = from.split(0, 1, from.size[0]);
  const View to = device.host.scratch(type, {from.size[0], from.size[1], from.size[2]});
  for_each_task(
      device, {to.size[0] * to.size[1], to.size[2]}, COREX_TASK(int64_t task, const Team& team) {
        const int64_t outer = task / to.size[1], inner = task % to.size[1];
        const Row source = from.row(outer, inner), target = to.row(outer, inner);
        COREX_FOR_LANE(i, team, target.size) {
          if (type == DType::i32) {
            reinterpret_cast<int32_t*>(target.data)[i] =
                larger<int64_t>(smaller<int64_t>(source.integer(i), INT32_MAX), INT32_MIN);
          } else {
            target.set(i, source[i]);
          }
        }
      });
  View copy = view;
  copy.data = to.data, copy.dtype = type;
  for (int d = 0; d < copy.rank; ++d) copy.stride[d] = to.stride[d + 3 - copy.rank];
  return copy;
}

}  // namespace corex

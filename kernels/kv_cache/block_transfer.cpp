#include "kv_cache/block_transfer.h"

#include "common/tasks.h"
#include "kv_cache/copy.h"

namespace corex {
namespace {

// A page can be a megabyte, so several teams share it.
constexpr int64_t kPieceSize = 8192;

}  // namespace

void transfer_blocks(const BlockTransferArgs& a, const Target& device) {
  const int64_t halves = a.cache.size[0], page = a.cache.size[2];
  const int64_t pieces = larger<int64_t>(ceil_div(page, kPieceSize), 1);
  const int64_t run_size = size_of(a.cache.dtype) == 1 ? sizeof(Words) : kPack;
  const Tasks tasks{a.blocks.size[0] * halves * pieces, smaller(page, kPieceSize)};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const int64_t row = task / (halves * pieces), half = task / pieces % halves;
        const int64_t block = a.blocks.row().integer(row);
        if (block < 0 || block >= a.cache.size[1]) {
          if (team.lane == 0) *reinterpret_cast<volatile int32_t*>(a.error_flag.data) = 1;
          return;
        }
        const Row cached = a.cache.row(half, block), staged = a.staging.row(row, half);
        const Row from = a.into_cache ? staged : cached, to = a.into_cache ? cached : staged;
        const int64_t first = task % pieces * kPieceSize;
        const int64_t size = smaller(page - first, int64_t{kPieceSize});
        COREX_FOR_LANE(run, team, ceil_div(size, run_size)) {
          const int64_t i = run * run_size, count = smaller(size - i, run_size);
          copy_elements(from.slice(first + i, count), to.slice(first + i, count));
        }
      });
}

}  // namespace corex

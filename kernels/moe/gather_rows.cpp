#include "moe/gather_rows.h"

#include "common/rows.h"
#include "common/tasks.h"
#include "moe/experts.h"

namespace corex {
namespace {

template <typename Unit>
COREX_DEVICE void copy_units(const Row& from, const Row& to, int64_t count, const Team& team) {
  const Unit* const source = reinterpret_cast<const Unit*>(from.data);
  Unit* const out = reinterpret_cast<Unit*>(to.data);
  COREX_FOR_LANE(i, team, count) out[i * to.stride] = source[i * from.stride];
}

}  // namespace

void gather_rows(const GatherRowsArgs& a, const Target& device) {
  const int64_t rows = a.out.size[1], size = a.out.size[2];
  if (size == 0) return;
  const bool is_aligned = a.source.has_aligned_rows() && a.out.has_aligned_rows();
  const int64_t words = size * size_of(a.out.dtype) / sizeof(Words);
  for_each_task(
      device, {a.out.size[0] * rows, size}, COREX_TASK(int64_t task, const Team& team) {
        const TokenAndHead at(task, rows);
        const int64_t id = a.ids.row().integer(at.token);
        const Row out = a.out.row(at.token, at.head);
        if (id < 0 || id >= a.source.size[0]) {
          COREX_FOR_LANE(i, team, size) out.set(i, result_without_expert(id));
        } else if (is_aligned) {
          copy_units<Words>(a.source.row(id, at.head), out, words, team);
        } else if (out.dtype == DType::f32) {
          copy_units<uint32_t>(a.source.row(id, at.head), out, size, team);
        } else {
          copy_units<uint16_t>(a.source.row(id, at.head), out, size, team);
        }
      });
}

}  // namespace corex

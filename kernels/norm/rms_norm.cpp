#include "norm/rms_norm.h"

#include "common/rows.h"
#include "common/tasks.h"

namespace corex {
namespace {

template <typename Rows>
void normalize(Rows, const RmsNormArgs& a, const Target& device) {
  const int64_t heads = a.x.size[1], size = a.x.size[2];
  const float inverse_size = 1.0 / size;
  for_each_task(
      device, {a.x.size[0] * heads, size}, COREX_TASK(int64_t task, const Team& team) {
        const TokenAndHead at(task, heads);
        const auto row = [&](const View& view) { return Rows::of(view, at.token, at.head); };
        // On a GPU a lane mostly has one pack. Keeping its last saves a second trip to memory.
        Pack value{}, scale{};
        int64_t last = -1;
        float squares = 0;
        COREX_FOR_PACK(i, team, size) {
          // With no branch between them, the three loads travel together.
          value = row(a.x).load(i);
          const Pack residual = row(a.residual ? a.residual : a.x).load(i);
          scale = Rows::of(a.weight).load(i);
          COREX_FOR_ELEMENT(j) {
            const float sum = round_to(value.at[j] + residual.at[j], row(a.x).dtype);
            value.at[j] = a.residual ? sum : value.at[j];
          }
          if (a.sum_out) row(a.sum_out).store(i, value);
          COREX_FOR_ELEMENT(j) squares += value.at[j] * value.at[j];
          last = i;
        }
        const float inverse = a.inverse ? a.inverse.row(at.token)[at.head]
                                        : inverse_sqrt(team.sum(squares) * inverse_size + a.eps);
        COREX_NO_UNROLL
        for (int64_t i = last; i >= 0; i -= team.width * kPack) {
          if (i != last) {
            value = (a.sum_out ? row(a.sum_out) : row(a.x)).load(i);
            scale = Rows::of(a.weight).load(i);
          }
          COREX_FOR_ELEMENT(j) scale.at[j] += a.weight_offset;
          if (a.gate) {
            const Pack gate = row(a.gate).load(i);
            COREX_FOR_ELEMENT(j) scale.at[j] *= silu(gate.at[j]);
          }
          COREX_FOR_ELEMENT(j) value.at[j] = value.at[j] * inverse * scale.at[j];
          row(a.out).store(i, value);
        }
      });
}

}  // namespace

void rms_norm(const RmsNormArgs& a, const Target& device) {
  if (rms_norm_in_vectors(a, device) || rms_norm_in_registers(a, device)) return;
  with_rows({a.x, a.out, a.weight, a.residual, a.sum_out, a.gate},
            [&](auto rows) { normalize(rows, a, device); });
}

}  // namespace corex

#include "linear/gate.h"

#include "common/rows.h"
#include "common/tasks.h"

namespace corex {
namespace {

template <typename Rows>
void multiply(Rows, const GateArgs& a, const Target& device) {
  const int64_t heads = a.x.size[1], size = a.x.size[2];
  for_each_task(
      device, {a.x.size[0] * heads, size}, COREX_TASK(int64_t task, const Team& team) {
        const TokenAndHead at(task, heads);
        COREX_FOR_PACK(i, team, size) {
          Pack value = Rows::of(a.x, at.token, at.head).load(i);
          const Pack gate = Rows::of(a.gate, at.token, at.head).load(i);
          COREX_FOR_ELEMENT(j) {
            value.at[j] *=
                a.activation == Activation::silu ? silu(gate.at[j]) : gate_sigmoid(gate.at[j]);
          }
          Rows::of(a.out, at.token, at.head).store(i, value);
        }
      });
}

}  // namespace

void apply_gate(const GateArgs& a, const Target& device) {
  with_rows({a.x, a.gate, a.out}, [&](auto rows) { multiply(rows, a, device); });
}

}  // namespace corex

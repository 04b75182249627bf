// The gated delta rule, token by token. For each value head, with S as (Dv, Dk):
//   S <- decay · S;   S <- S + beta · (v - S k) k';   o = S q
// Value head j reads key head j / (Hv / Hk). The three parts are also ops of their own.
#pragma once

#include "gdn/sequences.h"

namespace corex {

// beta = sigmoid(b), and decay = exp(-exp(a_log) · softplus(a + dt_bias)).
struct GatesArgs {
  View b, a;            // (T, Hv)
  View a_log, dt_bias;  // (Hv)
  View beta, decay;     // (T, Hv)
  bool round_beta;      // to b's format
};

// Copies q, scaled by Dk^-1/2, and k to fp32, repeating heads if the outputs have more.
struct QkMapArgs {
  View query, key;          // (T, Hk, Dk)
  View query_out, key_out;  // (T, a multiple of Hk, Dk)
  bool normalize;           // to length one, first
};

struct RecurrenceArgs {
  View query, key;   // (T, Hk, Dk)
  View value, out;   // (T, Hv, Dv)
  View beta, decay;  // (T, Hv)
  View state;        // (slots, Hv, Dv, Dk), updated in place; fp32 between tokens, unless stepwise
  Sequences sequences;
};

void gdn_gates(const GatesArgs& args, const Cpu& device);
void gdn_gates(const GatesArgs& args, const Cuda& device);
void gdn_qk_map(const QkMapArgs& args, const Cpu& device);
void gdn_qk_map(const QkMapArgs& args, const Cuda& device);
void gdn_recurrence(const RecurrenceArgs& args, const Cpu& device);
void gdn_recurrence(const RecurrenceArgs& args, const Cuda& device);

// The recurrence and the idle tokens on tensor cores, for prompts in half precision with heads of
// 128. Returns false, having launched nothing, for arguments that it cannot take.
bool gdn_recurrence_head128(const RecurrenceArgs& args, const Cuda& device);
inline bool gdn_recurrence_head128(const RecurrenceArgs&, const Cpu&) { return false; }

// Likewise for the recurrence alone on the CPU's vector kernels.
bool gdn_recurrence_in_vectors(const RecurrenceArgs& args, const Cpu& device);
inline bool gdn_recurrence_in_vectors(const RecurrenceArgs&, const Cuda&) { return false; }

// Writes the rows of `out` that the recurrence leaves alone: those of no live sequence.
void fill_idle_tokens(const View& out, const Sequences& sequences, const Cpu& device);
void fill_idle_tokens(const View& out, const Sequences& sequences, const Cuda& device);

COREX_INLINE float inverse_length(float squares) { return inverse_sqrt(squares + 1e-6f); }

COREX_INLINE float decay_of(float a, float a_log, float dt_bias) {
  return expf(-expf(a_log) * softplus(a + dt_bias));
}

}  // namespace corex

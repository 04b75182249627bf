// gdn.h for prompts with heads of 128: which arguments the passes take, and the last of the four.
#include "common/plan.h"
#include "gdn/prefill_sm80.cuh"

namespace corex {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kLanes;
constexpr int kRounds = 4, kWarpHeads = kRounds * kLanes / kHeadPieces;

struct FinishArgs : PrefillLayer {
  unsigned channel_parts, history_blocks, head_parts;
};

#if __CUDA_ARCH__ >= 800

// The gated norm of a few heads of one token, half a warp to a head.
template <DType kType>
__device__ void normalize(const FinishArgs& a, int64_t token, int first_head) {
  // In bf16 the core has the range that it needs, and lies where the output will.
  using Core = std::conditional_t<kType == DType::bf16, Words, Pack>;
  const int heads = a.out.size[1], piece = lane_index() % kHeadPieces;
  const auto head_of = [&](int round) {
    return first_head + 2 * round + lane_index() / kHeadPieces;
  };
  const Pack weight = a.norm_weight.row().load(piece * kPack);
  Core cores[kRounds] = {};
  Words gates[kRounds] = {};
  wait_for_earlier_kernels();
  COREX_FOR(round, kRounds) {
    const int head = head_of(round);
    if (head >= heads) continue;
    cores[round] = head_at<const Core>(a.prefill.core, token, head)[piece];
    gates[round] = head_at<const Words>(a.gate, token, head)[piece];
  }
  COREX_FOR(round, kRounds) {
    Pack x;
    if constexpr (kType == DType::bf16) {
      x = decode_pack(cores[round], kType);
    } else {
      x = cores[round];
    }
    float squares = 0;
    COREX_FOR(i, kPack) squares += x.at[i] * x.at[i];
    COREX_FOR(step, 4) squares += __shfl_xor_sync(~0u, squares, 1 << step);
    const float scale = inverse_sqrt(squares / kHeadSize + a.eps);
    const Pack gate = decode_pack(gates[round], kType);
    COREX_FOR(i, kPack) x.at[i] *= scale * weight.at[i] * quick_silu(gate.at[i]);
    if (head_of(round) < heads) {
      head_at<Words>(a.out, token, head_of(round))[piece] = encode_pack(x, kType);
    }
  }
}

#endif

// The first blocks move the convolution's states on, which every earlier pass has read by now.
template <DType kType>
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ FinishArgs a) {
#if __CUDA_ARCH__ >= 800
  const Sequences& sequences = a.prefill.sequences;
  if (blockIdx.x < a.history_blocks) {
    const Sequence sequence = sequences[blockIdx.x / a.channel_parts];
    const int64_t channel = blockIdx.x % a.channel_parts * kThreads + threadIdx.x;
    wait_for_earlier_kernels();
    if (sequence.is_live && channel < a.conv.x.size[1]) remember_inputs(a.conv, sequence, channel);
    return;
  }
  const unsigned task = (blockIdx.x - a.history_blocks) * kWarps + threadIdx.x / kLanes;
  const int64_t token = task / a.head_parts;
  const int first_head = task % a.head_parts * kWarpHeads;
  const Sequence sequence = sequences.holding(token);
  if (a.gate && a.prefill.takes(sequence)) return normalize<kType>(a, token, first_head);
  wait_for_earlier_kernels();
  if (sequence.is_live || token >= sequences.tokens) return;
  for (int head = first_head; head < smaller<int>(first_head + kWarpHeads, a.out.size[1]); ++head) {
    for (int i = lane_index(); i < kHeadSize; i += kLanes) {
      a.out.row(token, head).set(i, sequence.filler);
    }
  }
#endif
}

// Other chips, dtypes and sizes are for the planner to report.
bool is_tuned(const PrefillArgs& a, const Cuda& device) {
  static_assert(kHeadSize == kGdnHeadSize && kConvTaps == kGdnTaps);
  const Why why = why_gdn_is_unchunked(device.chip, a.value.dtype, a.key.size[2], a.value.size[2],
                                       a.conv_weight.size[1]);
  if (!why.empty() || !a.sequences.starts || a.sequences.count == 0) return false;
  const bool is_huge = a.places() > UINT16_MAX ||
                       a.sequences.tokens * a.value.size[1] > INT32_MAX ||
                       a.places() * a.key.size[1] * a.key.size[1] > INT32_MAX / 2;
  return !is_refused(!a.state.has_aligned_rows() ? kUnalignedState
                     : is_huge                   ? kHugeBatch
                                                 : nullptr);
}

PrefillArgs prefill_of(const GdnArgs& g) {
  return {g.query(),     g.key(),      g.value(), g.b,   g.a,         g.a_log, g.dt_bias,
          g.conv_weight, g.conv_state, g.state,   g.out, g.sequences, 2};
}

const char* why_not_whole_layer(const GdnArgs& g) {
  if (g.gate.dtype != g.qkv.dtype) return kOtherGateType;
  if (!g.has_dense_heads()) return kUnalignedOutput;
  return g.conv_weight && g.conv_weight.dtype != g.qkv.dtype ? kOtherTapsType : nullptr;
}

void allocate_terms(PrefillArgs& a, Host& host) {
  const int64_t keys = a.places() * a.key.size[1], heads = a.places() * a.value.size[1];
  const int64_t bytes = keys * sizeof(KeyTerms) + heads * sizeof(HeadTerms);
  a.key_terms = reinterpret_cast<KeyTerms*>(host.scratch(DType::f32, {bytes / 4}).data);
  a.head_terms = reinterpret_cast<HeadTerms*>(a.key_terms + keys);
}

void finish(const PrefillLayer& layer, const Cuda& device) {
  FinishArgs a{layer};
  const Sequences& sequences = a.prefill.sequences;
  a.channel_parts = a.conv.weight ? ceil_div(a.conv.x.size[1], kThreads) : 0;
  a.history_blocks = a.channel_parts * sequences.count;
  a.head_parts = ceil_div(a.out.size[1], kWarpHeads);
  const dim3 blocks(a.history_blocks + ceil_div(sequences.tokens * a.head_parts, kWarps));
  const bool is_bf16 = a.prefill.key.dtype == DType::bf16;
  launch(device, {blocks, kThreads, 0, true},
         is_bf16 ? finish_kernel<DType::bf16> : finish_kernel<DType::f16>, a);
}

}  // namespace

bool gdn_prefill_head128(const GdnArgs& given, const Cuda& device) {
  if (!given.gate || given.sequences.stepwise || !is_tuned(prefill_of(given), device) ||
      is_refused(why_not_whole_layer(given))) {
    return false;
  }
  GdnArgs g = given;
  g.qkv = with_aligned_rows(g.qkv, device), g.gate = with_aligned_rows(g.gate, device);
  if (g.conv_weight) g.conv_weight = with_dense_taps(g.conv_weight, device);
  const DType type = g.qkv.dtype;
  PrefillLayer layer{prefill_of(g), {g.qkv, {}, g.conv_weight, g.conv_state, g.sequences},
                     g.out,         g.gate,
                     g.norm_weight, g.eps};
  const bool in_warpgroups = type == DType::bf16 && device.chip.has_wgmma && g.conv_weight;
  // A lone sequence among several tokens is all but surely a prompt, which spares two launches.
  const bool is_lone = in_warpgroups && g.sequences.count == 1 && g.sequences.tokens > 1;
  const View& keys = g.unsettled.keys;
  if (g.unsettled && is_lone && keys.dtype == type && keys.has_aligned_rows()) {
    layer.unsettled = g.unsettled;
  } else if (g.unsettled) {
    settle_rings(g.settling(), device);
  }
  if (in_warpgroups) {
    if (is_lone) {
      layer.prefill.shortest = 1;
    } else {
      decode_single_tokens(g, device);
    }
    prefill_in_warpgroups(layer, device);
    return true;
  }
  if (type == DType::f16) {
    layer.prefill.core = device.host.scratch(DType::f32, {g.out.size[0], g.out.size[1], kHeadSize});
  }
  allocate_terms(layer.prefill, device.host);
  // This never starts early, which is what lets the chunks read qkv before their wait.
  decode_single_tokens(g, device);
  prepare_chunks(layer.prefill, true, device);
  scan_chunks(layer.prefill, device);
  finish(layer, device);
  return true;
}

bool gdn_recurrence_head128(const RecurrenceArgs& r, const Cuda& device) {
  PrefillArgs a{r.query, r.key, r.value, r.beta, r.decay,     {}, {},
                {},      {},    r.state, r.out,  r.sequences, 1};
  const bool is_mixed = a.query.dtype != a.value.dtype || a.key.dtype != a.value.dtype;
  if (!is_tuned(a, device) || is_refused(is_mixed ? "GDN's q, k and v differ in dtype" : nullptr))
    return false;
  for (View* view : {&a.query, &a.key, &a.value}) *view = with_aligned_rows(*view, device);
  allocate_terms(a, device.host);
  prepare_chunks(a, false, device);
  scan_chunks(a, device);
  finish({a, {}, r.out}, device);
  return true;
}

}  // namespace corex

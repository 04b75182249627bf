// The warpgroup of Hopper's scan that normalizes and gates the outputs.
#pragma once

#include "gdn/scan_block_sm90.cuh"

namespace corex::warpgroups {

#ifdef COREX_HAS_WGMMA

__device__ __forceinline__ uint4 halved(uint4 pairs) {
  for (uint32_t* pair : {&pairs.x, &pairs.y, &pairs.z, &pairs.w}) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(*pair) : "r"(0x3f003f00));
  }
  return pairs;
}

// A warp takes 16 tokens, and swaps their sums of squares with the other block's.
__device__ __forceinline__ void normalize(const Args& a, const Work& work, ScanMemory& shared,
                                          int warp, int& swaps) {
  constexpr int kAcross = kRows / kPack;
  const int piece = lane_index() % kAcross, quad = threadIdx.x % kWarpgroup / kAcross;
  const int column = own_half() * kAcross + piece;
  const Pack weight = a.norm_weight.row().load(column * kPack);
  const int64_t first = work.first_token(0) + quad * kLaneTokens;
  const int64_t gate_pitch = a.gate.stride[0] / kPack, out_pitch = a.out.stride[0] / kPack;
  const uint4* gate = head_at<const uint4>(a.gate, first, own_head()) + column;
  uint4* out = head_at<uint4>(a.out, first, own_head()) + column;
  int left = work.sequence.end - first;
  uint4 gates[kLaneTokens] = {};
  const auto load_gates = [&](int tokens) {
    COREX_FOR(t, kLaneTokens) {
      if (t < tokens) gates[t] = __ldcs(gate + t * gate_pitch);
    }
    gate += kChunk * gate_pitch;
  };
  const auto decoded = [](uint4 words) {
    const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
    Pack pack;
    COREX_FOR(i, kPack) pack.at[i] = half_of<kType>(pairs[i / 2], i % 2);
    return pack;
  };
  load_gates(left);
  work.meet(0);
  COREX_NO_UNROLL
  for (int chunk = 0; chunk < work.chunks; ++chunk, ++swaps) {
    work.meet(chunk + 1);
    Pack x[kLaneTokens];
    float squares[kLaneTokens] = {};
    COREX_FOR(t, kLaneTokens) {
      const char* own = shared.outputs[chunk & 1] + swizzled(quad * kLaneTokens + t, piece);
      x[t] = decoded(*reinterpret_cast<const uint4*>(own));
      COREX_FOR(i, kPack) squares[t] += x[t].at[i] * x[t].at[i];
    }
    COREX_FOR(step, 3) {
      COREX_FOR(t, kLaneTokens) squares[t] += __shfl_xor_sync(~0u, squares[t], 1 << step);
    }
    const Barrier landed{shared_address(&shared.squares_landed[swaps & 1][warp])};
    float4& others = shared.squares[swaps & 1][quad];
    if (piece == 0) {
      landed.arrive_expecting(sizeof(others));
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2,%3,%4,%5}, "
          "[%1];" ::"r"(in_block(own_half() ^ 1, shared_address(&others))),
          "r"(in_block(own_half() ^ 1, landed.address)), "f"(squares[0]), "f"(squares[1]),
          "f"(squares[2]), "f"(squares[3])
          : "memory");
    }
    COREX_FOR(t, kLaneTokens) {
      const Pack half = decoded(halved(gates[t]));
      COREX_FOR(i, kPack) x[t].at[i] *= weight.at[i] * silu_of_twice(half.at[i]);
      pin(x[t].at);
    }
    load_gates(left - kChunk);
    landed.wait(swaps >> 1 & 1);
    const float4 rest = others;
    const float rests[] = {rest.x, rest.y, rest.z, rest.w};
    COREX_FOR(t, kLaneTokens) {
      const float scale = inverse_sqrt((squares[t] + rests[t]) / kHeadSize + a.eps);
      COREX_FOR(i, kPack) x[t].at[i] *= scale;
      const Words words = encode_pack(x[t], kType);
      if (t < left) out[t * out_pitch] = {words.at[0], words.at[1], words.at[2], words.at[3]};
    }
    out += kChunk * out_pitch, left -= kChunk;
  }
}

#endif

}  // namespace corex::warpgroups

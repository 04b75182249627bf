#pragma once
#include <stdlib.h>
namespace corex {
struct Knob { unsigned long long* trace; int policy, warps, tiles, l2; };
inline Knob knob(int kind) {
  const char *t = getenv("TRACE"), *p = getenv("KNOBS");
  Knob k{t ? (unsigned long long*)strtoull(t, 0, 10) + kind * 8192 * 8 : nullptr, 1, 12, 0, 0};
  if (p) { p += kind * 5; auto d = [](char c) { return c >= 'a' ? c - 'a' + 10 : c - '0'; }; k.policy = d(p[0]); k.warps = d(p[1]); k.tiles = d(p[2]); k.l2 = d(p[3]); }
  return k;
}
#ifdef TRACING
#define STAMP(i) if (p.knob.trace && threadIdx.x == 0 && blockIdx.y == 0) { unsigned long long t; unsigned sm; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t) :: "memory"); p.knob.trace[blockIdx.x * 8 + i] = t; if (i == 0) { asm("mov.u32 %0, %smid;" : "=r"(sm)); p.knob.trace[blockIdx.x * 8 + 7] = sm; } }
#else
#define STAMP(i)
#endif
}

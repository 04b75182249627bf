// The checks that every op over a paged KV cache shares.
#pragma once

#include "bindings/call.h"
#include "kv_cache/paged_cache.h"

namespace corex {

// The head size has been checked as "D". The two caches may cut their heads in different ways.
inline PagedCache check_cache(Call& call, const char* name, const Tensor& cache, bool holds_keys) {
  View view;
  if (cache.defined() && cache.dim() == 5) {
    view = call.floats(name, cache, holds_keys ? "N Hkv block D/x x" : "N Hkv block D/y y");
    call.require(view.size[3] * view.size[4] == call["D"], name, " has heads of ", view.size[3],
                 " x ", view.size[4], " elements; expected D=", call["D"], " in all");
  } else {
    view = call.floats(name, cache, "N Hkv block D").split(3, 1, call["D"]);
  }
  call.require(call["block"] > 0, name, " has blocks of 0 tokens; expected at least 1");
  return {view};
}

}  // namespace corex

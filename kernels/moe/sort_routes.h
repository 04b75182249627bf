// A stable counting sort of routes by expert. A route whose id is outside [0, E) is not counted.
#pragma once

#include "common/device.h"

namespace corex {

// The outputs are contiguous int32.
struct SortRoutesArgs {
  View ids;         // (M)
  View positions;   // (M): where each route goes, or -1
  View routes;      // (M): the route at each position, and -1 after the last
  View sizes;       // (E)
  View cleared{};   // (N): becomes zeros, which spares the GEMM that follows a launch
  View upcoming{};  // a weight whose first rows a GPU fetches into L2 meanwhile, optional
};

inline int32_t* int32s(const View& view) { return reinterpret_cast<int32_t*>(view.data); }

void sort_routes(const SortRoutesArgs& args, const Cpu& device);
void sort_routes(const SortRoutesArgs& args, const Cuda& device);

// In one launch. Returns false, having launched nothing, for arguments that it cannot take.
bool sort_by_scanning(const SortRoutesArgs& args, const Cuda& device);
inline bool sort_by_scanning(const SortRoutesArgs&, const Cpu&) { return false; }

}  // namespace corex

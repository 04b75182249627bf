// topk_softmax.h and then sort_routes.h in one launch, for a few tokens.
#pragma once

#include "moe/sort_routes.h"
#include "moe/topk_softmax.h"

namespace corex {

// Returns false, having launched nothing, for arguments that it cannot take. It leaves the end of
// `sort.routes` unwritten. `upcoming` is a later projection's weight, or absent: part of it is
// fetched into L2 until the logits come.
bool route_and_sort(const TopkSoftmaxArgs& routing, const SortRoutesArgs& sort,
                    const View& upcoming, const Cuda& device);

}  // namespace corex

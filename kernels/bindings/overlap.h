// Whether two strided tensors share memory. Views that interleave, as K and V in one cache, do not.
#pragma once

#include "common/view.h"

namespace corex {

bool share_memory(const View& a, const View& b);

// Whether two of a tensor's elements lie at one address.
bool overlaps_itself(const View& view);

// Whether each element of `a` is the same element of `b`.
bool are_same_elements(const View& a, const View& b);

}  // namespace corex

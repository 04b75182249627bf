// Whether strided arguments share memory. Views that interleave, as K and V in one cache, do not.
#include <algorithm>

#include "bindings/call.h"

namespace corex {
namespace {

// Sums that take each stride between zero and `most` times.
class Offsets {
 public:
  void add(int64_t stride, int64_t most) {
    if (stride == 0 || most <= 0) return;
    span_ += stride * most;
    const auto at = std::find_if(terms_.begin(), terms_.end(),
                                 [&](const Term& term) { return term.stride <= stride; });
    if (at != terms_.end() && at->stride == stride) {
      at->most += most;
    } else {
      terms_.insert(at, {stride, most});
    }
  }

  bool include(int64_t offset) const { return reach(offset, 0, span_); }

 private:
  // With the largest stride first, ordinary layouts leave one or two counts to try for each.
  bool reach(int64_t offset, size_t first, int64_t span) const {
    if (offset < 0 || offset > span) return false;
    if (first == terms_.size()) return true;
    const auto [stride, most] = terms_[first];
    const int64_t rest = span - stride * most;
    for (int64_t n = std::min(most, offset / stride); n >= 0 && offset - n * stride <= rest; --n) {
      if (reach(offset - n * stride, first + 1, rest)) return true;
    }
    return false;
  }

  struct Term {
    int64_t stride, most;
  };
  std::vector<Term> terms_;
  int64_t span_ = 0;
};

bool is_empty(const View& view) { return std::count(view.size, view.size + view.rank, 0) > 0; }

int64_t first_byte(const View& view) { return reinterpret_cast<intptr_t>(view.data); }

int64_t last_byte(const View& view) {
  int64_t last = first_byte(view) + size_of(view.dtype) - 1;
  for (int d = 0; d < view.rank; ++d) last += (view.size[d] - 1) * view.stride_bytes(d);
  return last;
}

// Counted up from a's first byte and down from b's last, a shared byte's offsets add up to the
// distance between those two.
bool share_memory(const View& a, const View& b) {
  if (last_byte(a) < first_byte(b) || last_byte(b) < first_byte(a)) return false;
  if (is_empty(a) || is_empty(b)) return false;
  Offsets offsets;
  for (const View* view : {&a, &b}) {
    for (int d = 0; d < view->rank; ++d) offsets.add(view->stride_bytes(d), view->size[d] - 1);
    offsets.add(1, size_of(view->dtype) - 1);
  }
  return offsets.include(last_byte(b) - first_byte(a));
}

// Two elements first differ in some dimension, where the lower index may as well be zero.
bool overlaps_itself(const View& view) {
  if (is_empty(view)) return false;
  View rest = view;
  for (int d = 0; d < view.rank; ++d) {
    const View later = rest.narrow(d, 1, view.size[d] - 1);
    rest.size[d] = 1;
    if (share_memory(rest, later)) return true;
  }
  return false;
}

// Whether each element of `a` is the same element of `b`.
bool are_same_elements(const View& a, const View& b) {
  if (a.data != b.data || a.rank != b.rank || a.dtype != b.dtype) return false;
  for (int d = 0; d < a.rank; ++d) {
    if (a.size[d] != b.size[d] || (a.size[d] > 1 && a.stride[d] != b.stride[d])) return false;
  }
  return true;
}

}  // namespace

void Call::check_overlaps() const {
  for (const Argument& written : arguments_) {
    if (!written.may_be) continue;
    require(!overlaps_itself(written.view), written.name, " is changed in place, but its elements ",
            "share memory; expected a tensor that is not expanded or unfolded");
    for (const Argument& other : arguments_) {
      if (&other == &written || !share_memory(written.view, other.view)) continue;
      require(other.name == written.may_be && are_same_elements(written.view, other.view),
              written.name, " is changed in place, but overlaps ", other.name,
              "; expected memory of its own");
    }
  }
}

}  // namespace corex

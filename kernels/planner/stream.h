// Lays out a block of the weight stream, given its quads and its chunk.
#pragma once

#include "common/plan.h"

namespace corex {

int most_stream_warps(const StreamConfig& c, const Chip& chip);

// For rows of `columns` elements, at most `tiles` tiles, and about `warps` warps.
void lay_out_rounds(StreamConfig& c, stream::SharedPlan& shared, int64_t columns, int64_t tiles,
                    int warps, const Chip& chip);

// Blocks that start early crowd onto whichever multiprocessors fall free first. One that asks for
// over half of the shared memory is `alone`, which a block that stays to the end must be.
enum class Company { alone, paired };

// For each of `warps`, which have up to `jobs`. The queues start where `shared` ends.
stream::Queues plan_queues(StreamConfig& c, const stream::SharedPlan& shared, Format format,
                           int warps, int64_t jobs, Company company, const Chip& chip);

}  // namespace corex

// How many clusters of blocks a chip runs at once.
#pragma once

namespace corex {

constexpr int kMostClusterBlocks = 8;

// By their number of blocks, each of which takes a whole multiprocessor. A cluster stays within a
// group of multiprocessors, whose sizes differ even from card to card.
struct Clusters {
  int of[kMostClusterBlocks + 1] = {};
};

// Of the current device, which must have clusters. Asked of the driver once.
Clusters resident_clusters();

}  // namespace corex

// How a GPU instance divides one problem. The core works it out once, for the plan.
#pragma once

#include "common/numeric.hpp"

namespace ckpy {

// Tiles in flight while a resident block works on one.
constexpr int kRingDepth = 2;
constexpr int kMergeBlock = 256;
// Arrival counters lie a cache line apart.
constexpr int kCounterStride = 32;

// Division by a multiply and a shift, for values below 2^31.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(int64_t divisor) {
    const uint64_t value = uint64_t(smaller(larger<int64_t>(divisor, 1), int64_t(1) << 31));
    uint32_t shift = 0;
    while (uint64_t(1) << shift < value) ++shift;
    return {uint32_t(value), uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1), shift};
  }

  CKPY_INLINE uint32_t quotient(uint32_t n) const {
    return (uint32_t(uint64_t(n) * multiplier >> 32) + n) >> shift;
  }
  CKPY_INLINE uint32_t remainder(uint32_t n) const { return n - quotient(n) * value; }
};

// One launch. Channels are dealt into slabs, and each slab's rows into splits, one for a block.
// A row is a folded row of x (columns), a vector (planes) or an element (strided).
struct GpuPass {
  int32_t blocks, shared_bytes;
  int64_t slabs, splits;
  int32_t slab_channels;  // at most one for each thread
  int32_t team_shift;     // 2^team_shift threads merge a channel's states

  // Split s takes the rows from s * split_rows, `step_rows` apart, over at most `split_span`.
  int64_t rows, split_rows, split_span, step_rows;

  // columns and strided
  Divisor lanes;        // threads across a slab
  int32_t lines;        // threads down it
  Divisor posts;        // states per column that reach shared memory
  int32_t fold;         // rows of x that are read as one, to fill whole vectors
  int64_t row_stride;   // elements between folded rows
  int64_t batch_slabs;  // slabs per batch
  Divisor channels;     // per folded row, or more than a slab has

  Divisor inner;          // elements per plane
  Divisor plane_vectors;  // planes: whole vectors that every plane holds
  Divisor plane_edges;    // planes: the elements besides, if `ragged`
  bool ragged;

  // Byte offsets in shared memory. States are at 0.
  int32_t gates_at, coefficients_at, ring_at;
  int32_t groups;        // hold: slabs in progress at once
  int32_t ring_tiles;    // hold: tiles that stay in shared memory
  int32_t cached_tiles;  // hold: tiles before those that should stay in the cache
};

struct GpuGeometry {
  GpuPass accumulate, apply;  // a resident instance has only the first
  int32_t merge_blocks, merge_team_shift;
  // Byte offsets in the workspace. Partial states are at 0, as [channel][split].
  int64_t coefficients_at, counters_at;
};

}  // namespace ckpy

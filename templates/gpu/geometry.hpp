// How a GPU instance divides one problem. The core works it out once, for the plan.
#pragma once

#include "common/form.hpp"
#include "common/numeric.hpp"

namespace ckpy {

// Tiles in flight while a resident block works on one.
constexpr int kRingDepth = 2;
constexpr int kMergeBlock = 256;
constexpr int64_t kMostMergeBlocks = 1 << 20;
// Of the states that the waves of a planes block post, a thread merges this many by itself.
constexpr int kPostsPerMember = 4;
// Arrival counters lie a cache line apart.
constexpr int kCounterStride = 32;
// A CRC: the messages of one launch, the rows that a message's fixed costs count as, and the
// fewest rows worth a block. Rows are counted in 32 bits.
constexpr int kCrcMessages = 120, kCrcSetupRows = 8, kCrcLeastRows = 8;
constexpr int64_t kCrcMostBytes = int64_t(1) << 39;

// Division by a multiply and a shift, for values below 2^31.
struct Divisor {
  uint32_t value, multiplier, shift;

  // A value of 0 is kept, for a count that nothing is then divided by.
  static Divisor of(int64_t value) {
    const uint64_t divisor = uint64_t(smaller(larger<int64_t>(value, 1), int64_t(1) << 31));
    uint32_t shift = 0;
    while (uint64_t(1) << shift < divisor) ++shift;
    const uint64_t multiplier = (((uint64_t(1) << shift) - divisor) << 32) / divisor + 1;
    return {uint32_t(value == 0 ? 0 : divisor), uint32_t(multiplier), shift};
  }

  CKPY_INLINE uint32_t quotient(uint32_t n) const {
    return (uint32_t(uint64_t(n) * multiplier >> 32) + n) >> shift;
  }
  CKPY_INLINE uint32_t remainder(uint32_t n) const { return n - quotient(n) * value; }
};

// How a thread's vector of columns lies across the channels.
enum class Span : int32_t { kChannelEach, kTwoPlanes, kAny };

// One launch. Channels are dealt into slabs, and each slab's rows into splits, one for a block.
// A row is a folded row of x (columns), a vector (planes) or an element (strided).
struct GpuPass {
  int32_t blocks, shared_bytes;
  Divisor groups;  // slabs in progress at once; block b has group b % groups and split b / groups
  int32_t slabs, splits;
  int32_t slab_channels;  // at most one for each thread
  int32_t team_shift;     // 2^team_shift threads merge a channel's states

  // A block takes `lines` rows a step, and the splits take turns. A thread has `steps`, and one
  // more if its first row is below `spare_rows`.
  Divisor lines;
  int32_t steps, spare_rows, step_rows;
  int64_t rows;

  // columns and strided
  Divisor lanes;              // threads across a slab
  int32_t fold;               // rows of x that are read as one, to fill whole vectors
  Divisor batch_slabs;        // slabs per batch
  int64_t row_stride;         // elements between folded rows
  Divisor channels;           // per folded row, or more than a slab has
  int32_t post_pitch;         // vectors of states between lines in shared memory
  int32_t column_team_shift;  // also for planes of cells: the threads that merge by shuffles
  Span span;

  Divisor inner;          // elements per plane
  Divisor planes;         // planes, second pass: those of a sample
  Divisor plane_vectors;  // planes: whole vectors that every plane holds
  Divisor plane_edges;    // planes: the elements besides, if `ragged`
  bool ragged;

  // Args::infers_from_arrays. Each further cache line of parameters would delay the first loads.
  bool reads_ahead;

  // Byte offsets in shared memory. States are at 0.
  int32_t gates_at, coefficients_at, ring_at;
  int32_t ring_tiles;   // hold: tiles that stay in shared memory
  int32_t early_steps;  // hold: of the next slab, which are prefetched between the passes
};

// How a narrow tile brings a slab through shared memory, some rows at a time, and reduces it there.
struct Staging {
  // x as the tile sees it: plain rows count as batches of one channel.
  Form form;
  int64_t extent;  // from x's first element to its last
  // A slab is several whole batches, or some channels of one.
  int32_t batches, rows;
  Divisor channels, batch_slabs;

  // It is copied as contiguous pieces. Pitches count elements in shared memory.
  enum Pieces : int32_t { kOne, kBatches, kRows } pieces;
  Divisor piece_vectors;
  int32_t batch_pitch, row_pitch;

  // A channel's values are strands: down the rows, or else along each row's plane. Of a team,
  // 2^strand_shift threads share one.
  int32_t strand_shift;
  bool goes_down, reads_vectors;
  bool writes_runs;  // one thread takes a whole channel as one run
};

// The most values that a thread adds up in shared memory before they move to a state.
constexpr int kStagedRun = 64;

// A strided reduction's rows, where at most two loops are reduced. Strides count bytes.
struct TwoLoops {
  Divisor inner;
  bool are_all;
  int64_t stride, jump;  // from row to row, and more where the inner loop begins again
};

// The team for merging `states`: a power of two, at most `threads` and at most a wave.
inline int team_shift_for(int threads, int64_t states, int wave) {
  int shift = 0;
  while (2 << shift <= smaller(threads, wave) && 1 << shift < states) ++shift;
  return shift;
}

// Blocks for `jobs` teams of 2^shift threads. Past the most, each takes several turns.
inline int32_t merge_blocks_for(int64_t jobs, int32_t shift) {
  return int32_t(smaller<int64_t>(ceil_div<int64_t>(jobs, kMergeBlock >> shift), kMostMergeBlocks));
}

// One launch of the sum of dscale and dbias: it adds the terms of `samples` onto the first `kept`.
struct SampleSum {
  int32_t samples, kept, team_shift;

  static SampleSum of(int32_t samples, int wave) {
    constexpr int kMostAtLast = 512, kFold = 32, kPerThread = 8;
    if (samples > kMostAtLast) return {samples, (samples - 1) / kFold + 1, 0};
    return {samples, 1, team_shift_for(kMergeBlock, ceil_div(samples, kPerThread), wave)};
  }
};

// Between a streamed group norm's passes: `per_group` teams of 2^shift threads finish a group.
struct GroupTeams {
  int32_t shift, per_group;
};

// Group norm where each cell is one element. x is `lines` of whole samples, and a line is cut into
// `pieces` of whole groups. A block takes the same piece of every `splits`-th line, so each of its
// threads keeps to the same channels.
struct LoneCells {
  int64_t lines;
  int32_t splits, samples;  // of a line
  int32_t length, piece;    // in elements
  Divisor pieces, channels;
  int32_t team_shift;  // 2^team_shift threads merge a group's shares
  bool writes_cells;   // a parameter's gradient may have a row for each sample
};

struct GpuGeometry {
  GpuPass accumulate, apply;  // a resident instance has only the first
  int32_t merge_blocks, merge_team_shift;
  bool can_start_early;  // while the kernel before it ends
  // Byte offsets in the workspace. Partial states are at 0, as [channel][split].
  int64_t coefficients_at, counters_at;
  Staging staging;
  TwoLoops two_loops;
  // Group norm. The shares of the cells are in the workspace too.
  int64_t shares_at;
  GroupTeams group_teams;
  Divisor group_size;
  int32_t summed_samples;  // the first so many have terms of dscale and dbias
  SampleSum sample_sum;    // set for each launch
  LoneCells lone_cells;
};

}  // namespace ckpy

// Layer and RMS norm see x as rows, each of which is normalised over its positions. This is where
// those lie, and how an instance divides them. The core works it out once, for the plan.
#pragma once

#include "common/launch.hpp"

namespace ckpy::rows {

// The tensors that rows lie in. Forward and backward give the second and third different roles.
enum Tensor { kX, kSecond, kThird, kResult, kMean, kInvStd, kTensors };
constexpr Tensor kPreAdd = kSecond, kSum = kThird, kDy = kSecond, kDsum = kThird;
// The tensors that have a value for each position.
enum Parameter { kScale, kBias, kDscale, kDbias, kParameters };

constexpr ckpy_role kForwardRoles[kTensors] = {CKPY_X, CKPY_PRE_ADD, CKPY_X_SUM,
                                               CKPY_Y, CKPY_MEAN,    CKPY_INV_STD};
constexpr ckpy_role kBackwardRoles[kTensors] = {CKPY_X,  CKPY_DY,   CKPY_DSUM,
                                                CKPY_DX, CKPY_MEAN, CKPY_INV_STD};
constexpr ckpy_role kParameterRoles[kParameters] = {CKPY_SCALE, CKPY_BIAS, CKPY_DSCALE, CKPY_DBIAS};

// Nested loops through some tensors, innermost first. There is at least one. Strides count bytes,
// and are 0 for a tensor that is absent.
template <int kCount>
struct Walk {
  struct Loop {
    int64_t size, stride[kCount];
  };
  struct Place {
    int64_t offset[kCount];
    int64_t run;  // the steps that are left of the innermost loop
  };
  int32_t rank;
  Loop loops[CKPY_MAX_RANK];

  CKPY_INLINE int64_t step(int tensor) const { return loops[0].stride[tensor]; }

  CKPY_INLINE Place at(int64_t index) const {
    Place place{{}, loops[0].size};
    CKPY_NO_UNROLL
    for (int depth = 0; index != 0; ++depth) {
      const Loop& loop = loops[depth];
      const int64_t rest = index < loop.size ? 0 : divide(index, loop.size);
      const int64_t steps = index - rest * loop.size;
      index = rest;
      if (depth == 0) place.run -= steps;
      CKPY_UNROLL
      for (int tensor = 0; tensor < kCount; ++tensor)
        place.offset[tensor] += steps * loop.stride[tensor];
    }
    return place;
  }
};

struct Form {
  int64_t count, length;  // the rows, and the positions of each
  bool centers;           // layer norm, and not RMS norm
  Walk<kTensors> rows, positions;
  Walk<kParameters> parameters;  // the same positions, in the same order

  bool is_contiguous(Parameter parameter, int64_t item_bytes) const {
    int64_t stride = item_bytes;
    for (int depth = 0; depth < parameters.rank && length > 1; ++depth) {
      if (parameters.loops[depth].stride[parameter] != stride) return false;
      stride *= parameters.loops[depth].size;
    }
    return true;
  }
};

// A thread's scratch has arrays by row, of which the states take six; arrays by position; and a
// panel for each tensor that is copied or computed, the last being dy through the activation.
constexpr int kCpuRowArrays = 4 + 6, kCpuPositionArrays = 4, kGated = kResult + 1,
              kCpuPanels = kGated + 1;

// A thread works on a panel at a time: a batch of rows, by a chunk of their positions.
struct CpuPlan {
  bool in_columns;                  // a vector lies across rows, and not along one
  bool splits;                      // the threads divide the positions, and not the rows
  bool prefetches, fetches_panels;  // the latter: the next panel, and not just the next lines
  bool writes_bands;                // several lines at a time
  bool streams_sum;                 // if the result streams, x + pre_add does so from a copy
  bool is_direct[kMean];            // the loops can use the tensor where it lies
  int64_t batch, chunk, most_threads;
  int64_t row_array_bytes, position_array_bytes, panel_at[kCpuPanels];
  // The workspace has the threads' scratch, then their posts, then the totals of dscale and dbias.
  int64_t scratch_bytes, posts_at, totals_at, total_pitch;
};
// The most that a post takes: a row's count, mean and squares, as doubles.
constexpr int64_t kCpuPostBytes = 24;

// The threads whose indices differ in the bits from `low` to `high` only. The rest is derived from
// those once, or else every thread would do so for every row.
struct ThreadBits {
  int32_t low, high;
  int32_t wave_end;  // the bits below this one lie within a wave
  int32_t last;      // the highest rank
  int32_t lanes;     // a mask of the bits within a wave
  // Each wave posts its sum. Then the lanes that differ in `gatherers` share the reading.
  int32_t waves, gatherers;

  static ThreadBits of(int low, int high, int wave) {
    const int wave_end = larger(low, smaller(high, wave == 64 ? 6 : 5));
    const int lanes = (1 << wave_end) - (1 << low), waves = 1 << (high - wave_end);
    return {low, high, wave_end, (1 << (high - low)) - 1, lanes, waves, lanes & (waves - 1) << low};
  }
  CKPY_INLINE int size() const { return 1 << (high - low); }
  CKPY_INLINE int rank_of(int thread) const { return thread >> low & last; }
  CKPY_INLINE bool meets() const { return waves > 1; }
  // The values that a block posts in shared memory, for each such group's sum.
  int posts(int block) const { return meets() ? block >> (wave_end - low) : 0; }
};

// All tiles but the strided one find a row by this many loops.
constexpr int kGpuRowLoops = 3;
CKPY_INLINE constexpr int regular_loops(int run) { return run > 1 ? 1 : 2; }
// Those of a thread's loads that lie within any regular row. Single elements are the ones to gain.
CKPY_INLINE constexpr int sure_loads(int vector, int loads) { return vector == 1 ? loads / 2 : 0; }
constexpr int kGpuHelperBlock = 256;
constexpr int kMergedBytes = 16;  // of dscale or dbias, for each team of that helper

// Whether a block takes several turns, so as to keep its sums or its parameters.
CKPY_INLINE constexpr bool stays(int run, bool is_backward) { return is_backward || run == 1; }

// Where the rows that a tile fetches ahead of their turn wait.
enum class Waiting { kNowhere, kInShared, kInRegisters, kInCache };
constexpr int kMostTurnsAhead = 2;

constexpr Waiting waiting_of(Layout layout, int vector, bool is_backward) {
  if (layout == Layout::kStrided) return Waiting::kNowhere;
  // An element may be too small to copy asynchronously, and backward has no registers to spare.
  if (vector == 1) return is_backward ? Waiting::kInCache : Waiting::kInRegisters;
  return is_backward || layout == Layout::kColumns ? Waiting::kInShared : Waiting::kNowhere;
}

// The values that a block moves at once when it adds up its threads' dscale and dbias.
CKPY_INLINE constexpr int piece_of(int run, int value_bytes) {
  return smaller(run, 16 / value_bytes);
}

// Whether a thread of a block that does not stay asks, before the arithmetic on one of its loads,
// if the row has ended. A team that is over twice too large is seldom chosen.
CKPY_INLINE constexpr bool may_stop_at(int load, int loads) { return 2 * load >= loads; }

// A team of threads holds a chunk of a row, and a block's teams take a turn's rows together. Block
// b has chunk b % chunks, and every groups-th turn from b / chunks on.
struct GpuPlan {
  bool can_start_early;
  // Rows are whole, in few loops, and laid out alike in every tensor. Their statistics lie in the
  // rows' order, and backward is given them and makes dx. A tile that can look ahead does so.
  bool is_regular;
  ThreadBits team, peers;          // a thread's peers have its positions, in other rows
  int32_t spacing_shift, spacing;  // between a thread's loads, in positions
  int32_t load_stride;             // likewise, in elements, if the plan is regular
  Divisor chunks, loop_sizes[kGpuRowLoops - 1];
  int32_t groups;
  int64_t batch;  // the rows that the workspace has states for, where they have several chunks
  int32_t turns_ahead;  // how long before its turn a row is fetched
  // In shared memory: each of two areas for posts, then what a tile holds, then a stage for each
  // turn ahead. At the end dscale and dbias take the stages' place, so many runs at a time.
  int32_t post_bytes, stage_at, stage_bytes, shared_bytes;
  int32_t round_runs;
  // The teams that merge a row's chunks, and a position's groups.
  ThreadBits chunk_team, group_team;
  // The workspace has scale and bias as plain arrays, and then these.
  int64_t position_pitch;
  int64_t partials_at, chunk_states_at, row_states_at;
};

struct Geometry {
  Form form;
  CpuPlan cpu;
  GpuPlan gpu;
};

}  // namespace ckpy::rows

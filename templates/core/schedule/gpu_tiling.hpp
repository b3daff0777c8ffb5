// The ways in which a GPU tile can be laid over a problem, before any is priced.
#pragma once

#include "core/schedule/gpu_prices.hpp"
#include "core/schedule/schedule.hpp"

namespace ckpy {

// A division into slabs, with the rows not yet split.
struct Tiling {
  GpuPass pass{};
  int64_t slabs = 0;
  int lines = 0;                             // rows that a block takes in one step
  double row_elements = 0;                   // in a row of a slab, on average
  int64_t piece_bytes = 0, pitch_bytes = 0;  // of a slab's contiguous pieces; 0 if it is one
  int64_t edges = 0;                         // elements of a slab that lie outside its vectors
  int scratch_bytes = 0;                     // shared memory besides the ring
  int block_states = 0;                      // states that meet in shared memory
};

struct Tilings {
  const char* refusal = nullptr;
  Tiling choices[11];  // one for each halving of the widest slab
  int count = 0;

  const Tiling* begin() const { return choices; }
  const Tiling* end() const { return choices + count; }
};

constexpr int kReservedSharedBytes = 1024;  // that NVIDIA keeps of each block's share

struct TileFacts {
  const Work& work;
  const InstanceSpec& spec;
  const ckpy_device& device;
  const Prices& prices = *work.prices;
  const int block = spec.reduced_threads * spec.kept_threads;
  const int loads = spec.reduced_slice * spec.kept_slice / spec.vector;
  // The bytes of an element that both passes read.
  const int held_bytes = work.item_bytes + work.family.takes_gradient * work.gradient_item_bytes;

  bool vectors_are_aligned() const {
    const int widest = larger(work.item_bytes, work.gradient_item_bytes);
    return work.alignment >= smaller(16, spec.vector * widest);
  }
  // A resident slab is whole groups: their channels, or 0 where there is no such rule.
  int64_t slab_unit() const { return spec.holds * work.args.groups.size; }
  int blocks_per_unit() const {
    return larger(1, smaller(spec.blocks_per_unit, device.threads_per_unit / block));
  }
  double resident_blocks(int64_t shared_bytes) const {
    const int64_t fitting = device.shared_bytes_per_unit / (shared_bytes + kReservedSharedBytes);
    return double(device.units) * larger<int64_t>(1, smaller<int64_t>(blocks_per_unit(), fitting));
  }
  // For a table with a value for each channel of a slab: see Lattice::slot_of.
  int table_bytes(int channels) const {
    const bool padded = spec.layout == Layout::kColumns && spec.vector > 1;
    return (channels + padded * channels / spec.vector) * spec.coefficient_bytes;
  }

  bool copies_are_async() const;
  bool can_start_early() const;
  // A block that starts early takes whatever place comes free. Where the blocks leave no room for
  // the next kernel's, each asks for so much shared memory that no unit takes more than its share.
  int64_t bytes_that_spread(int64_t blocks) const;
};

Tilings tilings_of(const TileFacts& facts);

// Whether a strided tile can find x's elements by TwoLoops.
bool has_two_loops(const Work& work);

inline int team_shift_for(int threads, int64_t states) {
  return team_shift_for(threads, states, kWaveSize);
}

// The splits take turns, a step at a time, so that they move through memory together.
void deal_rows(GpuPass& pass, int64_t splits, int64_t groups);

// A thread counts its steps and elements in 32 bits.
constexpr int64_t kMaxSteps = 1 << 26;
// NVIDIA counts a grid's blocks in 31 bits, and AMD its threads in 32.
inline int64_t max_blocks(int block) {
  return kPlatform == Platform::kHip ? UINT32_MAX / block : INT32_MAX;
}

// For a first pass in several splits, which a further launch merges.
double merge_seconds(const TileFacts& facts, int64_t splits);
void lay_out_workspace(const TileFacts& facts, Schedule& schedule);

Schedule schedule_hold(const TileFacts& facts);
Schedule schedule_stream(const TileFacts& facts);
Schedule schedule_spans(const TileFacts& facts);
Schedule schedule_narrow(const TileFacts& facts);
Schedule schedule_lone_cells(const TileFacts& facts);
Schedule schedule_whole_columns(const TileFacts& facts);

inline Schedule refused(const char* reason) {
  Schedule schedule;
  schedule.refusal = reason;
  return schedule;
}

}  // namespace ckpy

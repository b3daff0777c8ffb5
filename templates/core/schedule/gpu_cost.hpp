// The parts of a GPU launch's cost that its schedules share.
#pragma once

#include "core/schedule/gpu_tiling.hpp"

namespace ckpy::cost {

// Equal blocks, of which `resident` run at a time.
struct Blocks {
  double count, resident;
  double bytes;         // that each moves, over its efficiency
  double trips;         // to memory, one after another
  double instructions;  // over all its threads
};

inline double issue_seconds(const TileFacts& facts, double blocks_on_unit, double instructions) {
  return (blocks_on_unit + facts.prices.hiding_threads / facts.block) * instructions *
         facts.prices.instruction;
}

inline double seconds(const TileFacts& facts, const Blocks& blocks) {
  const Prices& prices = facts.prices;
  const double order = prices.overlap_order;
  const int units = facts.device.units;
  const auto wave = [&](double count) {
    const double on_unit = double(int64_t((count + units - 1) / units));
    const double memory = larger(count, on_unit * units / prices.unit_share) * blocks.bytes /
                          (facts.device.bytes_per_second * prices.read_share);
    const double threads =
        issue_seconds(facts, on_unit, blocks.instructions) + blocks.trips * prices.latency;
    return pow(pow(memory, order) + pow(threads, order), 1 / order);
  };
  const double full_waves = double(int64_t(blocks.count / blocks.resident));
  const double rest = blocks.count - full_waves * blocks.resident;
  const double last = rest > 0 ? wave(rest) : 0;
  if (full_waves < 2) return full_waves * wave(blocks.resident) + last;
  return wave(blocks.resident) * blocks.count / blocks.resident + prices.last_wave * last;
}

// For a block that reads that many tiles of its slab.
inline double piece_efficiency(const Prices& prices, const Tiling& tiling, double tiles) {
  const int64_t bytes = tiling.piece_bytes, alignment = bytes | tiling.pitch_bytes;
  if (bytes >= tiling.pitch_bytes) return 1;
  const double drift = prices.drift_bytes * tiles / (tiles + prices.drift_tiles);
  return bytes / (bytes + (alignment % 32 != 0) * prices.straddle_bytes +
                  (bytes < 64) * prices.short_piece_bytes + (alignment % 128 != 0) * drift);
}

// Of writing such pieces. Sectors that two blocks share are written in part, twice.
inline double write_efficiency(const Prices& prices, const Tiling& tiling) {
  const int64_t bytes = tiling.piece_bytes;
  if (bytes >= tiling.pitch_bytes || (bytes | tiling.pitch_bytes) % 32 == 0) return 1;
  return bytes / (bytes + prices.written_straddle_bytes);
}

// For a second pass.
inline double apply_efficiency(const Prices& prices, const Tiling& tiling) {
  if (tiling.piece_bytes >= tiling.pitch_bytes) return 1;
  return piece_efficiency(prices, tiling, prices.apply_drift_tiles) *
         write_efficiency(prices, tiling) / (1 + prices.apply_piece_bytes / tiling.piece_bytes);
}

// For a round that takes that many slabs side by side.
inline double round_efficiency(const Prices& prices, const Tiling& tiling, int64_t slabs) {
  const int64_t bytes = tiling.piece_bytes * slabs, alignment = bytes | tiling.pitch_bytes;
  if (bytes >= tiling.pitch_bytes) return 1;
  return bytes / (bytes + (alignment % 128 != 0) * prices.shared_line_bytes +
                  (alignment % 64 != 0) * prices.shared_burst_bytes);
}

inline double work_factor(const Work& work) {
  if (work.tracks_indices) return work.prices->indexed_work;
  return work.takes_moments ? work.prices->moments_work : 1;
}

inline double output_factor(const Work& work) {
  return work.tracks_indices ? work.prices->indexed_output : 1;
}

// Instructions that one thread spends on one vector of one tensor.
inline double vector_instructions(const TileFacts& facts, double per_value) {
  const Layout layout = facts.spec.layout;
  const double address = layout == Layout::kStrided
                             ? facts.prices.strided_address * facts.work.nest.rank
                         : layout == Layout::kPlanes ? facts.prices.planes_address
                                                     : facts.prices.columns_address;
  if (layout == Layout::kStrided && has_two_loops(facts.work))
    return facts.prices.two_loops_address + per_value;
  return address + per_value * facts.spec.vector;
}

// Those of an activation, a combiner or padding, beyond a ReLU's or a sum's.
inline double variant_instructions(const TileFacts& facts, int64_t steps) {
  const double per_value = facts.spec.instructions * facts.prices.variant_share +
                           facts.work.is_padded * facts.prices.padded_value;
  return double(steps) * facts.spec.vector * per_value;
}

// Instructions that one thread spends on `steps` steps of the first pass.
inline double accumulate_instructions(const TileFacts& facts, int64_t steps) {
  const double work = work_factor(facts.work),
               tiles = double(ceil_div<int64_t>(steps, facts.loads));
  const double tensors = facts.work.accumulate_bytes / facts.work.item_bytes;
  const bool has_variant = facts.work.family.takes_gradient || !facts.work.family.applies;
  return steps * tensors * vector_instructions(facts, facts.prices.add_value * work) +
         has_variant * variant_instructions(facts, steps) +
         tiles * (facts.loads * facts.prices.tile_load +
                  facts.spec.kept_slice * facts.prices.close_state * work);
}

inline double apply_instructions(const TileFacts& facts, int64_t steps) {
  const double tensors = facts.work.apply_bytes / facts.work.item_bytes;
  return steps * tensors * vector_instructions(facts, facts.prices.write_value) +
         variant_instructions(facts, steps);
}

// Instructions that a block spends setting out and merging its threads' states.
inline double merge_instructions(const TileFacts& facts, const Tiling& tiling) {
  const GpuPass& pass = tiling.pass;
  // A channel of several columns is merged in a second stage.
  const int64_t columns = pass.fold * pass.inner.value;
  const int64_t steps =
      pass.column_team_shift + (columns > 1 ? pass.team_shift + (columns >> pass.team_shift) : 0);
  const double merging = facts.prices.posted_state * tiling.block_states * (columns > 1 ? 2 : 1) +
                         facts.prices.gather_step * facts.block * steps;
  return facts.block * facts.prices.accumulate_setup + merging * work_factor(facts.work);
}

}  // namespace ckpy::cost

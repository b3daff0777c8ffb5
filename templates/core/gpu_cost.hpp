// What things cost on a GPU. The constants were fitted on an H100.
#pragma once

#include "core/gpu_tiling.hpp"

namespace ckpy::cost {

constexpr double kLaunch = 1.5e-6;
constexpr double kLatency = 0.8e-6;      // of one trip to memory
constexpr double kBarrier = 1.5e-6;      // blocks publish, meet and read back
constexpr double kShareOfPeak = 0.91;    // of the memory's rated speed
constexpr double kUnitShare = 2.0;       // a unit alone can pull this many times its even share
constexpr double kCacheShare = 0.45;     // of the last cache, that survives from pass to pass
constexpr double kCachedByte = 0.3;      // a byte from that cache, against one from memory
constexpr double kPartialByte = 0.02e-9;   // a block reads one byte of partial states
constexpr double kThreadStep = 4.5e-12;  // a unit issues one instruction for one thread

// Equal blocks, of which `resident` run at a time.
struct Blocks {
  double count, resident;
  double bytes;         // that each moves, over its efficiency
  double trips;         // to memory, one after another
  double instructions;  // over all its threads
};

inline double seconds(const Blocks& blocks, const ckpy_device& device) {
  const double bandwidth = device.bytes_per_second * kShareOfPeak;
  const auto wave = [&](double count) {
    const double per_unit = double(int64_t((count + device.units - 1) / device.units));
    const double memory = larger(count, per_unit * device.units / kUnitShare) * blocks.bytes / bandwidth;
    const double issue = per_unit * blocks.instructions * kThreadStep;
    const double latency = blocks.trips * kLatency;
    // The limits overlap, but not perfectly.
    const double worst = larger(memory, larger(issue, latency));
    return worst + 0.15 * (memory + issue + latency - worst);
  };
  const double full_waves = double(int64_t(blocks.count / blocks.resident));
  const double rest = blocks.count - full_waves * blocks.resident;
  const double last = rest > 0 ? wave(rest) : 0;
  // Later waves do not start together, so the last is seldom alone for long.
  if (full_waves >= 2) return wave(blocks.resident) * blocks.count / blocks.resident + 0.3 * last;
  return full_waves * wave(blocks.resident) + last;
}

// Instructions that one thread spends on one vector in one pass.
inline double vector_instructions(const TileFacts& facts) {
  const double addressing = facts.spec.layout == Layout::kStrided  ? 60.0 * facts.work.nest.rank
                            : facts.spec.layout == Layout::kPlanes ? 16
                                                                   : 8;
  return addressing + 2.5 * facts.spec.vector * facts.held_bytes / facts.work.item_bytes * 2;
}

// Instructions that a block spends setting out and merging its threads' states.
inline double merge_instructions(const TileFacts& facts, const Tiling& tiling) {
  const int states = facts.spec.layout == Layout::kColumns ? facts.spec.vector : 1;
  return facts.block * (200.0 + 30 * states) + 30.0 * tiling.block_states;
}

}  // namespace ckpy::cost

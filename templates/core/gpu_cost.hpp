// What things cost on a GPU. The constants are fitted to timings on an H100.
#pragma once

#include "core/gpu_tiling.hpp"

namespace ckpy::cost {

// Seconds.
constexpr double kLaunch = 2.1e-6;
constexpr double kLatency = 5.61e-7;       // of one trip to memory
constexpr double kBarrier = 1.77e-6;       // blocks publish, meet and read back
constexpr double kRound = 2.57e-7;         // a resident block drains and starts on its next slab
constexpr double kPartialByte = 5.76e-11;  // a block reads one byte of partial states
constexpr double kInstruction = 3.71e-12;  // a unit issues one instruction for one thread

// Memory.
constexpr double kReadShare = 0.926;     // of the rated speed, that reading reaches
constexpr double kWriteCost = 1.05;      // a byte written, against one read
constexpr double kUnitShare = 1.93;      // a unit alone can pull this many times its even share
constexpr double kCacheShare = 0.341;    // of the last cache, that survives from pass to pass
constexpr double kCachedByte = 0.403;    // a byte from that cache, against one from memory
constexpr double kReturnByte = 1.06;     // a byte that a resident block goes back for
constexpr double kCrowdedByte = 1.04;    // a byte of columns whose splits share a unit
constexpr double kShortRunBytes = 3.74;  // lost each time that a tile moves on within a long row
// Bytes lost on each piece of a row: to straddling sectors, to being shorter than a cache line, and
// to the rest of its row being read at another time.
constexpr double kStraddleBytes = 26.9;
constexpr double kShortPieceBytes = 5.95;
constexpr double kLonePieceBytes = 3.61;

// Instructions of one thread: to address a vector, and for each value in it.
constexpr double kColumnsAddress = 14.1;
constexpr double kPlanesAddress = 10.2;
constexpr double kStridedAddress = 12.2;  // per loop
constexpr double kValue = 2.78;
constexpr double kEdgeValue = 30;      // all told, for an element outside the vectors
constexpr double kOutput = 30;         // to finish an output
constexpr double kNarrowValue = 24.1;  // through shared memory
constexpr double kApplySetup = 203;    // once for each thread
constexpr double kApplyColumn = 44.9;  // for each word of a slab's coefficients
constexpr double kAccumulateSetup = 288;
constexpr double kPostedState = 26.1;  // for each state that goes through shared memory
// With this few threads on a unit, it issues at half speed.
constexpr double kHidingThreads = 448;

constexpr double kImperfectOverlap = 0.116;  // the share of the lesser limits that still shows
constexpr double kLastWave = 0.0246;         // the share of a last, partial wave that runs alone

// Equal blocks, of which `resident` run at a time.
struct Blocks {
  double count, resident;
  double bytes;         // that each moves, over its efficiency
  double trips;         // to memory, one after another
  double instructions;  // over all its threads
};

inline double issue_seconds(const TileFacts& facts, double blocks_on_unit, double instructions) {
  return (blocks_on_unit + kHidingThreads / facts.block) * instructions * kInstruction;
}

inline double seconds(const TileFacts& facts, const Blocks& blocks) {
  const int units = facts.device.units;
  const auto wave = [&](double count) {
    const double on_unit = double(int64_t((count + units - 1) / units));
    const double memory = larger(count, on_unit * units / kUnitShare) * blocks.bytes /
                          (facts.device.bytes_per_second * kReadShare);
    const double issue = issue_seconds(facts, on_unit, blocks.instructions);
    const double latency = blocks.trips * kLatency;
    const double worst = larger(memory, larger(issue, latency));
    return worst + kImperfectOverlap * (memory + issue + latency - worst);
  };
  const double full_waves = double(int64_t(blocks.count / blocks.resident));
  const double rest = blocks.count - full_waves * blocks.resident;
  const double last = rest > 0 ? wave(rest) : 0;
  if (full_waves < 2) return full_waves * wave(blocks.resident) + last;
  return wave(blocks.resident) * blocks.count / blocks.resident + kLastWave * last;
}

// For pieces of `bytes` that lie `pitch` apart. `alone`: their neighbours are read much later.
inline double piece_efficiency(int64_t bytes, int64_t pitch, bool alone) {
  if (bytes >= pitch) return 1;
  return bytes / (bytes + ((bytes | pitch) % 32 != 0) * kStraddleBytes +
                  (bytes < 128) * kShortPieceBytes + alone * kLonePieceBytes);
}

// What the second pass moves for one element, with writes at their higher price.
inline double apply_bytes(const TileFacts& facts) {
  return facts.work.apply_bytes + (kWriteCost - 1) * facts.work.gradient_item_bytes;
}

// Instructions that one thread spends on one vector in one pass.
inline double vector_instructions(const TileFacts& facts) {
  const Layout layout = facts.spec.layout;
  const double address = layout == Layout::kStrided  ? kStridedAddress * facts.work.nest.rank
                         : layout == Layout::kPlanes ? kPlanesAddress
                                                     : kColumnsAddress;
  return address + kValue * facts.spec.vector * facts.held_bytes / facts.work.item_bytes;
}

// Instructions that a block spends setting out and merging its threads' states.
inline double merge_instructions(const TileFacts& facts, const Tiling& tiling) {
  const int stages = 1 + (tiling.pass.fold * tiling.pass.inner.value > 1);
  return facts.block * kAccumulateSetup + kPostedState * tiling.block_states * stages;
}

}  // namespace ckpy::cost

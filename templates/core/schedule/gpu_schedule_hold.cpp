// Resident instances: how wide a slab, how many blocks on each, and how many slabs at once.
#include "core/generated.hpp"
#include "core/schedule/gpu_cost.hpp"

namespace ckpy {
namespace {

// Of its next slabs, which a unit prefetches while it pauses. More gains nothing on Hopper.
constexpr int64_t kEarlyBytes = 48 << 10;

struct Residence {
  GpuPass pass{};
  double seconds = 0, held_share = 0;
};

int64_t tile_bytes_of(const TileFacts& facts) {
  return int64_t(facts.block) * facts.loads * facts.spec.vector * facts.held_bytes;
}

// What a block moves for one slab, with each byte at its price.
double slab_bytes(const TileFacts& facts, double elements, double held_share, int64_t blocks) {
  const Work& work = facts.work;
  const double once = work.accumulate_bytes + work.apply_bytes - facts.held_bytes;
  const double bypassing = work.apply_bytes - facts.held_bytes - work.gradient_item_bytes;
  const double again = (1 - held_share) * elements * facts.held_bytes;
  const double cached =
      smaller(again, facts.prices.cache_share * facts.device.cache_bytes / blocks);
  return elements * (once + bypassing * (facts.prices.bypass_byte - 1)) +
         again * facts.prices.return_byte - cached;
}

// Between a slab's two passes, when a block moves nothing.
double pause_seconds(const TileFacts& facts, const Tiling& tiling, int64_t splits, double on_unit) {
  const int64_t shares = tiling.pass.slab_channels * facts.slab_unit();
  const double instructions =
      cost::merge_instructions(facts, tiling) +
      facts.block *
          (facts.prices.hold_setup + facts.work.family.has_groups * facts.prices.group_setup) +
      shares * facts.prices.gather_step;
  const double merge = cost::issue_seconds(facts, on_unit, instructions);
  if (splits == 1) return merge;
  const double partial_bytes = double(tiling.pass.slab_channels) * splits * facts.spec.state_bytes;
  // With more blocks to a unit, each has the registers for fewer partial states at a time.
  const Prices& prices = facts.prices;
  return merge + prices.barrier + prices.barrier_block * on_unit * facts.device.units +
         prices.partial_byte * partial_bytes * facts.blocks_per_unit();
}

Residence reside(const TileFacts& facts, const Tiling& tiling, int64_t most_tiles, int64_t splits) {
  const int64_t resident = int64_t(facts.device.units) * facts.blocks_per_unit();
  Residence residence{tiling.pass};
  GpuPass& pass = residence.pass;
  const int64_t rounds = ceil_div(tiling.slabs, resident / splits);
  const int64_t at_once = ceil_div(tiling.slabs, rounds), blocks = at_once * splits;
  if (facts.spec.layout == Layout::kPlanes) {  // the team also merges the splits
    pass.team_shift =
        larger(pass.team_shift, team_shift_for(facts.block / pass.slab_channels, splits));
  }

  const int64_t steps = ceil_div(pass.rows, tiling.lines * splits);
  const int64_t tiles = ceil_div<int64_t>(steps, facts.loads);
  pass.ring_tiles = int32_t(larger<int64_t>(smaller(tiles, most_tiles), kRingDepth + 1));
  const int64_t needed = tiling.scratch_bytes + pass.ring_tiles * tile_bytes_of(facts);
  // Blocks that wait for no other need not all be resident. They still stay, to prefetch, if no
  // more of them would fit; but not on short pieces, whose shared lines suffer as they drift apart.
  const bool has_long_pieces = tiling.piece_bytes >= smaller<int64_t>(tiling.pitch_bytes, 256);
  const bool fills_unit =
      needed * (facts.blocks_per_unit() + 1) > facts.device.shared_bytes_per_unit;
  const bool stays = splits > 1 || (fills_unit && has_long_pieces && facts.copies_are_async());
  deal_rows(pass, splits, stays ? at_once : tiling.slabs);
  pass.early_steps =
      int32_t(kEarlyBytes / facts.blocks_per_unit() / (tile_bytes_of(facts) / facts.loads));
  pass.shared_bytes = int32_t(larger(needed, facts.bytes_that_spread(pass.blocks)));
  residence.held_share = smaller(1.0, double(pass.ring_tiles) / tiles);

  const double elements = double(pass.rows) / splits * tiling.row_elements;
  const double on_unit = double(ceil_div<int64_t>(blocks, facts.device.units));
  const bool crowded = on_unit > 1 && splits > 1 && facts.spec.layout == Layout::kColumns;
  const double efficiency = cost::piece_efficiency(facts.prices, tiling, tiles) *
                            cost::write_efficiency(facts.prices, tiling) *
                            cost::round_efficiency(facts.prices, tiling, at_once) /
                            (crowded ? facts.prices.crowded_byte : 1);
  const double instructions =
      cost::accumulate_instructions(facts, steps) + cost::apply_instructions(facts, steps);
  const cost::Blocks round{double(blocks), double(resident),
                           slab_bytes(facts, elements, residence.held_share, blocks) / efficiency,
                           double(tiles) * 2 / (kRingDepth + 1), facts.block * instructions};
  const double pause = pause_seconds(facts, tiling, splits, on_unit);
  // While one block of a unit pauses, another that does not wait for it may keep memory busy.
  const double later_pause =
      splits > 1 ? pause + facts.prices.split_round : (pause + facts.prices.round) / on_unit;
  residence.seconds = facts.prices.launch + pause + later_pause * (rounds - 1) +
                      facts.work.family.has_groups * rounds * facts.prices.group_round +
                      cost::seconds(facts, round) * (rounds + double(pass.slabs) / at_once) / 2;
  // While a lone block works through what it holds, no other keeps memory busy.
  if (facts.blocks_per_unit() == 1 && facts.work.family.takes_gradient) {
    const double exposed = facts.block * 2 * cost::variant_instructions(facts, steps);
    residence.seconds += cost::issue_seconds(facts, 1, exposed) * facts.prices.lone_share *
                         residence.held_share * rounds;
  }
  if (steps > kMaxSteps) residence.seconds = 0;
  return residence;
}

}  // namespace

Schedule schedule_hold(const TileFacts& facts) {
  const Work& work = facts.work;
  const ckpy_device& device = facts.device;
  if (!work.accumulates || !work.applies) return refused("it runs both passes, and one is wanted");
  const Tilings tilings = tilings_of(facts);
  if (tilings.refusal) return refused(tilings.refusal);

  const int64_t resident = int64_t(device.units) * facts.blocks_per_unit();
  const int64_t shared_bytes =
      smaller(device.shared_bytes_per_block,
              device.shared_bytes_per_unit / facts.blocks_per_unit() - kReservedSharedBytes);
  Residence best;
  Choice choice(work.ways[0]);
  for (const Tiling& tiling : tilings) {
    const int64_t most_tiles = (shared_bytes - tiling.scratch_bytes) / tile_bytes_of(facts);
    if (most_tiles <= kRingDepth) continue;
    const int64_t most_splits =
        device.grid_barrier ? smaller(resident, ceil_div<int64_t>(tiling.pass.rows, tiling.lines))
                            : 1;
    // For each number of slabs at once, the most splits that it leaves room for.
    for (int64_t splits = most_splits; splits > 0; splits = resident / (resident / splits + 1)) {
      if (!choice.considers_next()) continue;
      const Residence offer = reside(facts, tiling, most_tiles, splits);
      if (offer.seconds > 0 && choice.takes(offer.seconds)) best = offer;
    }
  }
  if (!choice.taken()) return refused("the device has too little shared memory for its ring");

  Schedule schedule;
  const GpuPass& pass = schedule.gpu.accumulate = best.pass;
  schedule.seconds = best.seconds;
  schedule.ways[0] = choice.taken();
  if (pass.splits > 1) {
    schedule.gpu.counters_at =
        round_up<int64_t>(work.args.channels * pass.splits * facts.spec.state_bytes, 128);
    schedule.workspace_size =
        schedule.gpu.counters_at + pass.groups.value * kCounterStride * sizeof(uint32_t);
  }
  // The cost of a grid barrier has not been measured on AMD, so there it is left to tuning.
  schedule.may_be_default = pass.splits == 1 || kPlatform != Platform::kHip;
  schedule.explanation.add(
      "1 launch of %d blocks: %d slabs of %d channels in %d splits, %ld rounds, %.0f%% held",
      pass.blocks, pass.slabs, pass.slab_channels, pass.splits,
      ceil_div<int64_t>(pass.slabs, pass.groups.value), 100 * best.held_share);
  return schedule;
}

}  // namespace ckpy

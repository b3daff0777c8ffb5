// Instances with a launch for each pass.
#include <initializer_list>

#include "core/schedule/gpu_cost.hpp"

namespace ckpy {
namespace {

// Each of a group's teams reads all of its shares.
constexpr int64_t kMostGroupTeams = 64;

void offer_first_pass(const TileFacts& facts, const Tiling& tiling, Choice& choice, GpuPass& best) {
  const double resident = facts.resident_blocks(tiling.scratch_bytes);
  const int64_t all_steps = ceil_div<int64_t>(tiling.pass.rows, tiling.lines);
  const double run_bytes = double(tiling.lines) * facts.spec.reduced_slice * facts.work.item_bytes;
  const double byte_price =
      facts.spec.layout == Layout::kPlanes ? 1 + facts.prices.short_run_bytes / run_bytes : 1;
  for (double waves : {0.0, 0.25, 0.5, 1.0, 2.0, 4.0}) {
    int64_t splits = smaller(int64_t(waves * resident / tiling.pass.slabs),
                             ceil_div<int64_t>(all_steps, facts.loads));
    splits = larger(splits, all_steps / kMaxSteps + 1);
    if (splits > max_blocks(facts.block) / tiling.slabs || splits > INT32_MAX / facts.block)
      continue;
    if (!choice.considers_next()) continue;
    const int64_t steps = ceil_div(all_steps, splits);
    const int64_t tiles = ceil_div<int64_t>(steps, facts.loads);
    const double elements = double(tiling.pass.rows) / splits * tiling.row_elements;
    const double edges = double(tiling.edges) / splits;
    const cost::Blocks blocks{double(tiling.slabs) * splits, resident,
                              elements * facts.work.accumulate_bytes * byte_price /
                                  cost::piece_efficiency(facts.prices, tiling, tiles),
                              double(tiles) + (edges > 0) + edges / facts.block,
                              facts.block * cost::accumulate_instructions(facts, steps) +
                                  edges * facts.prices.edge_value +
                                  cost::merge_instructions(facts, tiling)};
    const double seconds = facts.prices.launch + cost::seconds(facts, blocks) +
                           (splits > 1 ? merge_seconds(facts, splits) : 0);
    if (!choice.takes(seconds)) continue;
    best = tiling.pass;
    deal_rows(best, splits, tiling.slabs);
    best.shared_bytes =
        int32_t(larger<int64_t>(tiling.scratch_bytes, facts.bytes_that_spread(best.blocks)));
  }
}

void offer_second_pass(const TileFacts& facts, const Tiling& tiling, Choice& choice,
                       GpuPass& best) {
  if (!choice.considers_next()) return;
  const Work& work = facts.work;
  const InstanceSpec& spec = facts.spec;
  GpuPass pass = tiling.pass;
  int64_t blocks = 0, steps = facts.loads;
  double efficiency = 1, instructions = cost::apply_instructions(facts, 1), setup = 0;
  if (spec.layout == Layout::kColumns) {
    pass.steps = int32_t(steps);
    pass.step_rows = tiling.lines;
    pass.groups = Divisor::of(tiling.slabs);
    blocks = tiling.slabs * ceil_div(pass.rows, tiling.lines * steps);
    pass.shared_bytes = facts.table_bytes(pass.slab_channels);
    pass.reads_ahead = work.args.infers_from_arrays;
    const bool divides = pass.span != Span::kChannelEach;
    setup = spec.vector * (facts.prices.apply_word * spec.coefficient_bytes / 4 +
                           divides * facts.prices.apply_column);
    efficiency = cost::apply_efficiency(facts.prices, tiling);
  } else if (spec.layout == Layout::kPlanes) {
    const int64_t piece = facts.block * facts.loads * spec.vector;
    pass.inner = Divisor::of(smaller(work.args.form.inner, piece));
    pass.planes = Divisor::of(smaller(work.args.channels, piece + 1));
    blocks = ceil_div(work.elements, piece);
    pass.shared_bytes = int32_t((piece / pass.inner.value + 2) * spec.coefficient_bytes);
    instructions += pass.ragged * spec.vector * spec.coefficient_bytes / 4;
  } else {
    blocks = ceil_div<int64_t>(larger(work.elements, work.args.channels), facts.block);
    steps = ceil_div<int64_t>(blocks, 1 << 20);
    blocks = ceil_div(blocks, steps);
  }
  if (blocks > max_blocks(facts.block) || pass.shared_bytes > facts.device.shared_bytes_per_block)
    return;

  pass.blocks = int32_t(blocks);
  const double cached = smaller(work.elements * work.accumulate_bytes,
                                facts.prices.cache_share * facts.device.cache_bytes);
  const double bytes = work.elements * work.apply_bytes - cached;
  const cost::Blocks all{double(blocks), facts.resident_blocks(pass.shared_bytes),
                         bytes / blocks / efficiency, double(steps) / facts.loads,
                         facts.block * (steps * instructions + facts.prices.apply_setup + setup)};
  if (choice.takes(facts.prices.apply_launch + cost::seconds(facts, all))) best = pass;
}

}  // namespace

double merge_seconds(const TileFacts& facts, int64_t splits) {
  const double states = double(facts.work.args.channels) * splits;
  return facts.prices.merge_launch + facts.prices.latency * splits / 256.0 +
         2 * states * facts.spec.state_bytes / facts.device.bytes_per_second;
}

void lay_out_workspace(const TileFacts& facts, Schedule& schedule) {
  const Work& work = facts.work;
  const int64_t channels = work.args.channels;
  GpuGeometry& geometry = schedule.gpu;
  const int64_t splits = geometry.accumulate.splits;
  if (!work.family.accumulates) return;
  if (splits != 1) {
    geometry.merge_team_shift = team_shift_for(kMergeBlock, splits);
    const int64_t teams = kMergeBlock >> geometry.merge_team_shift;
    geometry.merge_blocks = int32_t(smaller(ceil_div(channels, teams), max_blocks(kMergeBlock)));
    geometry.coefficients_at = round_up<int64_t>(channels * splits * facts.spec.state_bytes, 128);
  }
  schedule.workspace_size = geometry.coefficients_at + channels * facts.spec.coefficient_bytes;
  if (!work.family.has_groups) return;
  const int64_t size = work.args.groups.size;
  const int shift = team_shift_for(kMergeBlock, size);
  geometry.group_teams = {shift,
                          int32_t(smaller(ceil_div<int64_t>(size, 1 << shift), kMostGroupTeams))};
  geometry.shares_at = round_up<int64_t>(schedule.workspace_size, 128);
  schedule.workspace_size = geometry.shares_at + channels * facts.spec.state_bytes;
}

Schedule schedule_stream(const TileFacts& facts) {
  const Work& work = facts.work;
  const Tilings tilings = tilings_of(facts);
  if (tilings.refusal) return refused(tilings.refusal);
  Schedule schedule;
  GpuPass &accumulate = schedule.gpu.accumulate, &apply = schedule.gpu.apply;
  Choice first(work.ways[0]), second(work.ways[1]);
  for (const Tiling& tiling : tilings) {
    if (work.accumulates) offer_first_pass(facts, tiling, first, accumulate);
    if (work.applies) offer_second_pass(facts, tiling, second, apply);
  }
  if ((work.accumulates && !first.taken()) || (work.applies && !second.taken())) {
    return refused("the problem is too large for its grid");
  }

  schedule.seconds = first.seconds() + second.seconds();
  schedule.ways[0] = first.taken(), schedule.ways[1] = second.taken();
  lay_out_workspace(facts, schedule);
  const bool finishes_groups = work.family.has_groups && work.applies;
  if (finishes_groups) schedule.seconds += merge_seconds(facts, 2);
  const int launches =
      work.accumulates + (schedule.gpu.merge_blocks > 0) + finishes_groups + work.applies;
  schedule.explanation.add("%d launch%s", launches, launches == 1 ? "" : "es");
  if (work.accumulates) {
    schedule.explanation.add("; reduces %d slabs of %d channels in %d splits", accumulate.slabs,
                             accumulate.slab_channels, accumulate.splits);
  }
  if (work.applies) schedule.explanation.add("; writes with %d blocks", apply.blocks);
  if (work.applies && facts.spec.layout == Layout::kColumns) {
    schedule.explanation.add(", %d channels wide", apply.slab_channels);
  }
  return schedule;
}

}  // namespace ckpy

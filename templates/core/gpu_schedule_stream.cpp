// Instances with a launch for each pass.
#include <initializer_list>

#include "core/gpu_cost.hpp"

namespace ckpy {
namespace {

struct PricedPass {
  GpuPass pass{};
  double seconds = 0;  // 0 if the grid would be too large
};

double resident_blocks(const TileFacts& facts, int64_t shared_bytes) {
  const int64_t fitting = facts.device.shared_bytes_per_unit / (shared_bytes + 1024);
  return double(facts.device.units) * larger<int64_t>(1, smaller<int64_t>(facts.blocks_per_unit(), fitting));
}

double merge_seconds(const TileFacts& facts, int64_t splits) {
  const double states = double(facts.work.args.channels) * splits;
  return cost::kLaunch + cost::kLatency * splits / 256.0 +
         2 * states * facts.spec.state_bytes / facts.device.bytes_per_second;
}

PricedPass first_pass(const TileFacts& facts, const Tiling& tiling) {
  const double resident = resident_blocks(facts, tiling.scratch_bytes);
  const int64_t all_steps = ceil_div<int64_t>(tiling.pass.rows, tiling.lines);
  PricedPass best;
  for (double waves : {0.0, 0.25, 0.5, 1.0, 2.0, 4.0}) {
    if (knob("X_WAVES", -1) >= 0) waves = knob("X_WAVES", 0);
    int64_t splits = smaller(int64_t(waves * resident / tiling.pass.slabs), ceil_div<int64_t>(all_steps, facts.loads));
    splits = larger(splits, all_steps / kMaxSteps + 1);
    if (splits > kMaxBlocks / larger<int64_t>(tiling.slabs, facts.block)) continue;
    const int64_t steps = ceil_div(all_steps, splits);
    const double elements = double(tiling.pass.rows) / splits * tiling.row_elements;
    const double edges = double(tiling.edges) / splits;
    const cost::Blocks blocks{
        double(tiling.slabs) * splits, resident,
        elements * facts.work.accumulate_bytes / cost::piece_efficiency(tiling.piece_bytes, tiling.pitch_bytes, false),
        double(ceil_div<int64_t>(steps, facts.loads)) + (edges > 0) + edges / facts.block,
        double(steps) * facts.block * cost::vector_instructions(facts) + edges * cost::kEdgeValue +
            cost::merge_instructions(facts, tiling)};
    const double seconds = cost::kLaunch + cost::seconds(facts, blocks) +
                           (splits > 1 ? merge_seconds(facts, splits) : 0);
    if (best.seconds > 0 && seconds >= best.seconds) continue;
    best = {tiling.pass, seconds};
    deal_rows(best.pass, splits, tiling.slabs);
    best.pass.shared_bytes = tiling.scratch_bytes;
  }
  return best;
}

PricedPass second_pass(const TileFacts& facts, const Tiling& tiling) {
  const Work& work = facts.work;
  const InstanceSpec& spec = facts.spec;
  PricedPass priced{tiling.pass};
  GpuPass& pass = priced.pass;
  int64_t blocks = 0, steps = facts.loads;
  double efficiency = 1, instructions = cost::vector_instructions(facts);
  if (spec.layout == Layout::kColumns) {
    steps *= int(knob("X_TILES", 1));
    pass.steps = int32_t(steps);
    pass.step_rows = tiling.lines;
    pass.groups = Divisor::of(tiling.slabs);
    blocks = tiling.slabs * ceil_div(pass.rows, tiling.lines * steps);
    pass.shared_bytes = pass.slab_channels * spec.coefficient_bytes;
    efficiency = cost::piece_efficiency(tiling.piece_bytes, tiling.pitch_bytes, false);
  } else if (spec.layout == Layout::kPlanes) {
    const int64_t piece = facts.block * facts.loads * spec.vector;
    pass.inner = Divisor::of(smaller(work.args.form.inner, piece));
    blocks = ceil_div(work.elements, piece);
    pass.shared_bytes = int32_t((piece / pass.inner.value + 2) * spec.coefficient_bytes);
    instructions += pass.ragged * spec.vector * spec.coefficient_bytes / 4;
  } else {
    blocks = ceil_div<int64_t>(larger(work.elements, work.args.channels), facts.block);
    steps = ceil_div<int64_t>(blocks, 1 << 20);
    blocks = ceil_div(blocks, steps);
  }
  if (blocks > kMaxBlocks || pass.shared_bytes > facts.device.shared_bytes_per_block) return priced;

  pass.blocks = int32_t(blocks);
  const double cached = smaller(work.elements * work.accumulate_bytes, cost::kCacheShare * facts.device.cache_bytes);
  const double bytes = work.elements * cost::apply_bytes(facts) - cached * (1 - cost::kCachedByte);
  const cost::Blocks all{double(blocks), resident_blocks(facts, pass.shared_bytes), bytes / blocks / efficiency,
                         double(steps) / facts.loads, facts.block * (steps * instructions + cost::kApplySetup)};
  priced.seconds = cost::kLaunch + cost::seconds(facts, all);
  return priced;
}

void lay_out_workspace(const TileFacts& facts, Schedule& schedule) {
  const Work& work = facts.work;
  const int64_t channels = work.args.channels;
  GpuGeometry& geometry = schedule.gpu;
  const int64_t splits = geometry.accumulate.splits;
  if (work.operation == CKPY_BATCHNORM_INFER || work.operation == CKPY_L1_NORM_BACKWARD) return;
  if (splits != 1) {
    geometry.merge_team_shift = team_shift_for(kMergeBlock, splits);
    const int64_t teams = kMergeBlock >> geometry.merge_team_shift;
    geometry.merge_blocks = int32_t(smaller(ceil_div(channels, teams), kMaxBlocks));
    geometry.coefficients_at = round_up<int64_t>(channels * splits * facts.spec.state_bytes, 128);
  }
  schedule.workspace_size = geometry.coefficients_at + channels * facts.spec.coefficient_bytes;
}

}  // namespace

Schedule schedule_stream(const TileFacts& facts) {
  const Work& work = facts.work;
  const Tilings tilings = tilings_of(facts);
  if (tilings.refusal) return refused(tilings.refusal);
  PricedPass first, second;
  const auto keep_cheaper = [](PricedPass& best, const PricedPass& offer) {
    if (offer.seconds > 0 && (best.seconds == 0 || offer.seconds < best.seconds)) best = offer;
  };
  for (const Tiling& tiling : tilings) {
    if (work.accumulates) keep_cheaper(first, first_pass(facts, tiling));
    if (work.applies) keep_cheaper(second, second_pass(facts, tiling));
  }
  if ((work.accumulates && first.seconds == 0) || (work.applies && second.seconds == 0)) {
    return refused("the problem is too large for its grid");
  }

  Schedule schedule;
  schedule.gpu.accumulate = first.pass;
  schedule.gpu.apply = second.pass;
  schedule.seconds = first.seconds + second.seconds;
  lay_out_workspace(facts, schedule);
  const int launches = work.accumulates + (schedule.gpu.merge_blocks > 0) + work.applies;
  schedule.explanation.add("%d launch%s", launches, launches == 1 ? "" : "es");
  if (work.accumulates) {
    schedule.explanation.add("; reduces %d slabs of %d channels in %d splits", first.pass.slabs,
                             first.pass.slab_channels, first.pass.splits);
  }
  if (work.applies) schedule.explanation.add("; writes with %d blocks", second.pass.blocks);
  return schedule;
}

Schedule schedule_narrow(const TileFacts& facts) {
  const Work& work = facts.work;
  const Form& form = work.args.form;
  if (form.outer > 1 || form.batches > 1) return refused("the reduced axes are not contiguous");
  if (form.inner > facts.spec.reduced_slice) return refused("the rows are longer than its slice");
  if (!facts.vectors_are_aligned()) return refused("the buffers are not aligned to its vectors");

  Schedule schedule;
  GpuPass& pass = schedule.gpu.accumulate;
  // More rows for a thread keep more bytes in flight, so long as every unit still has blocks.
  const int64_t spare = form.channels / (resident_blocks(facts, 0) * facts.block);
  const int64_t thread_rows = larger<int64_t>(1, smaller(facts.spec.reduced_slice / form.inner, spare));
  pass.slab_channels = int32_t(facts.block * thread_rows);
  const int64_t blocks = ceil_div<int64_t>(form.channels, pass.slab_channels);
  const int64_t bytes = pass.slab_channels * form.inner * work.item_bytes;
  pass.shared_bytes = int32_t(bytes + bytes / 16);
  if (blocks > kMaxBlocks) return refused("the problem is too large for its grid");
  if (pass.shared_bytes > facts.device.shared_bytes_per_block) {
    return refused("the device has too little shared memory");
  }
  pass.blocks = int32_t(blocks);
  const cost::Blocks all{double(blocks), resident_blocks(facts, pass.shared_bytes), double(work.bytes_moved) / blocks, 1,
                         pass.slab_channels * (cost::kNarrowRow + cost::kNarrowValue * form.inner)};
  schedule.seconds = cost::kLaunch + cost::seconds(facts, all);
  schedule.explanation.add("1 launch of %d blocks of %d rows", pass.blocks, pass.slab_channels);
  return schedule;
}

}  // namespace ckpy

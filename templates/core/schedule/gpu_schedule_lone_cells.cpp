// Group norm with no spatial axis, in one launch.
#include "core/schedule/gpu_cost.hpp"

namespace ckpy {

// A thread adds up that many terms of dscale in its own precision.
constexpr int64_t kMostLinesOfBlock = 256;

Schedule schedule_lone_cells(const TileFacts& facts) {
  const Work& work = facts.work;
  const Groups& groups = work.args.groups;
  const int vector = facts.spec.vector;
  if (work.args.count != 1) return refused("a cell has several elements");
  if (groups.samples_inside) return refused("the samples lie between a group's channels");
  if (!work.applies) return refused("it runs both passes, and one is wanted");
  if (!facts.vectors_are_aligned()) return refused("the buffers are not aligned to its vectors");
  if (work.elements % vector != 0) return refused("the data is not whole vectors");
  if (groups.channels > 1 << 28) return refused("the problem is too large for its grid");

  // A line and a piece are whole vectors.
  const int64_t most = facts.block * vector, unit = least_common_multiple(groups.size, vector);
  const int64_t least = least_common_multiple(groups.channels, vector);
  if (unit > most) return refused("the groups are too wide for a block");
  const int64_t length = least * larger<int64_t>(most / least, 1);
  const int64_t pieces = ceil_div(length, most / unit * unit);
  const int64_t piece = round_up(ceil_div(length, pieces), unit);

  Schedule schedule;
  GpuPass& pass = schedule.gpu.accumulate;
  pass.shared_bytes = int32_t((most + facts.block) * facts.spec.state_bytes);
  if (pass.shared_bytes > facts.device.shared_bytes_per_block) {
    return refused("the device has too little shared memory");
  }
  const double resident = facts.resident_blocks(pass.shared_bytes);
  const int64_t lines = ceil_div(work.elements, length);
  const int64_t splits =
      larger(smaller(int64_t(resident) / pieces, lines), ceil_div(lines, kMostLinesOfBlock));
  if (splits > smaller<int64_t>(max_blocks(facts.block), INT32_MAX) / pieces) {
    return refused("the problem is too large for its grid");
  }
  pass.blocks = int32_t(splits * pieces);

  LoneCells& lone = schedule.gpu.lone_cells;
  lone.lines = lines, lone.splits = int32_t(splits);
  lone.length = int32_t(length), lone.piece = int32_t(piece);
  lone.samples = int32_t(length / groups.channels);
  lone.pieces = Divisor::of(pieces), lone.channels = Divisor::of(groups.channels);
  lone.team_shift = team_shift_for(int(facts.block * groups.size / piece), groups.size);
  lone.writes_cells = !groups.is_summed(CKPY_DSCALE) || !groups.is_summed(CKPY_DBIAS);
  schedule.gpu.summed_samples = int32_t(smaller(splits * lone.samples, groups.samples));

  const int64_t turns = ceil_div(lines, splits);
  const double per_cell =
      work.family.takes_gradient ? facts.prices.lone_backward_cell : facts.prices.lone_forward_cell;
  const double instructions = cost::accumulate_instructions(facts, turns) +
                              cost::apply_instructions(facts, turns) +
                              turns * (facts.prices.lone_turn + vector * per_cell);
  const cost::Blocks all{double(pass.blocks), resident, double(work.bytes_moved) / pass.blocks,
                         double(turns), facts.block * instructions};
  schedule.seconds = facts.prices.launch + cost::seconds(facts, all);
  schedule.explanation.add("1 launch of %d blocks, each taking %d cells up to %ld times",
                           pass.blocks, lone.piece, turns);
  return schedule;
}

}  // namespace ckpy

#include <stdlib.h>

#include "core/generated.hpp"
#include "core/schedule/gpu_cost.hpp"

namespace ckpy {
namespace {

// Threads as rows of `lanes`, in the columns and strided layouts.
void lay_lattice(const TileFacts& facts, Tiling& tiling, int lanes) {
  GpuPass& pass = tiling.pass;
  const int vector = facts.spec.vector, channel_columns = pass.fold * pass.inner.value;
  tiling.lines = facts.block / lanes;
  pass.lanes = Divisor::of(lanes);
  pass.span = channel_columns == 1                          ? Span::kChannelEach
              : pass.fold == 1 && channel_columns >= vector ? Span::kTwoPlanes
                                                            : Span::kAny;
  pass.post_pitch = lanes + (lanes % 4 == 0);  // so that lines fall in different banks
  pass.column_team_shift = team_shift_for(facts.block / (lanes * vector), tiling.lines);
  tiling.block_states = (tiling.lines + (channel_columns > 1)) * pass.post_pitch * vector;
  pass.team_shift = channel_columns == 1
                        ? pass.column_team_shift
                        : team_shift_for(facts.block / pass.slab_channels, channel_columns);
}

void add_choice(const TileFacts& facts, Tilings& tilings, Tiling tiling) {
  GpuPass& pass = tiling.pass;
  const int per_channel = round_up(facts.table_bytes(pass.slab_channels), 16);
  const bool gated = facts.work.family.takes_gradient || facts.slab_unit() > 0;
  pass.lines = Divisor::of(tiling.lines);
  pass.gates_at =
      round_up(facts.work.accumulates * tiling.block_states * facts.spec.state_bytes, 16);
  pass.coefficients_at = pass.gates_at + gated * per_channel;
  tiling.scratch_bytes = pass.ring_at = round_up(pass.coefficients_at + per_channel, 128);
  pass.slabs = int32_t(tiling.slabs);
  if (tiling.scratch_bytes <= facts.device.shared_bytes_per_block &&
      tiling.slabs <= max_blocks(facts.block)) {
    tilings.choices[tilings.count++] = tiling;
  }
}

const char* tile_columns(const TileFacts& facts, Tilings& tilings) {
  const Form& form = facts.work.args.form;
  const int vector = facts.spec.vector, item = facts.work.item_bytes;
  const int64_t row = form.channels * form.inner;
  if (!facts.vectors_are_aligned()) return "the buffers are not aligned to its vectors";
  const int fold = int(vector / greatest_common_divisor(row, vector));
  if (form.batch_stride % vector != 0 ||
      (fold == 1 ? form.outer_stride % vector != 0 : form.outer_stride != row)) {
    return "the rows are not aligned to its vectors";
  }
  if (facts.work.is_padded && vector > 1 && form.inner > 1) {
    return "a vector would hold parts of several planes of a padded batch";
  }
  if (form.outer % fold != 0) return "the rows do not fold into whole vectors";
  // A slab is whole channels and whole vectors. Folded rows cannot be cut at all.
  int64_t unit = fold > 1 ? form.channels : vector / greatest_common_divisor(form.inner, vector);
  if (const int64_t group = facts.slab_unit()) unit = least_common_multiple(unit, group);

  int64_t previous = 0;
  for (int most_lanes = facts.spec.kept_threads; most_lanes > 0; most_lanes /= 2) {
    int64_t channels = smaller<int64_t>(most_lanes * vector / fold / form.inner, facts.block);
    channels = smaller(channels / unit * unit, form.channels);
    if (channels == 0) break;
    const int64_t slabs = ceil_div(form.channels, channels);
    if (row * item % 128 != 0 || facts.slab_unit() > 0)
      channels = round_up(ceil_div(form.channels, slabs), unit);
    if (channels == previous) continue;
    previous = channels;

    Tiling tiling;
    GpuPass& pass = tiling.pass;
    pass.batch_slabs = Divisor::of(slabs);
    tiling.slabs = form.batches * slabs;
    pass.slab_channels = int32_t(channels);
    pass.rows = form.outer / fold;
    pass.fold = fold;
    pass.row_stride = form.outer_stride * fold;
    pass.inner = Divisor::of(form.inner);
    pass.channels = Divisor::of(fold > 1 ? form.channels : INT32_MAX);
    lay_lattice(facts, tiling, int(channels * form.inner * fold / vector));
    tiling.row_elements = double(row * fold) / slabs;
    // Whole groups may leave the last slab far narrower, but the widest sets the time.
    if (facts.slab_unit() > 0) tiling.row_elements = double(channels * form.inner * fold);
    tiling.piece_bytes = channels * form.inner * item;
    tiling.pitch_bytes = form.outer_stride * item;
    add_choice(facts, tilings, tiling);
  }
  if (previous > 0) return nullptr;
  if (fold == 1 && facts.slab_unit() > 1) return "the groups are too wide for a slab";
  return fold > 1 ? "the rows are not whole vectors, and too long to fold"
                  : "the planes are too large for a slab";
}

const char* tile_planes(const TileFacts& facts, Tilings& tilings) {
  const Form& form = facts.work.args.form;
  const int vector = facts.spec.vector;
  const int64_t channels = facts.work.args.channels;
  // A lone short plane is all edge, which only a reduction can take.
  const bool all_edge = channels == 1 && facts.spec.coefficient_bytes == 0;
  if (form.inner < vector && !all_edge) {
    return "the planes are shorter than its vectors";
  }
  Tiling tiling;
  GpuPass& pass = tiling.pass;
  const bool aligned = facts.vectors_are_aligned();
  pass.ragged = !aligned || (form.inner | form.outer_stride | form.batch_stride) % vector != 0;
  // A reduction finds its own aligned vectors; several tensors have to agree on theirs.
  if (!aligned && facts.spec.coefficient_bytes > 0)
    return "the buffers are not aligned to its vectors";
  if (pass.ragged && facts.spec.holds) return "the planes are not whole vectors";
  const int64_t vectors = larger<int64_t>(form.inner - pass.ragged * (vector - 1), 0) / vector;
  const int64_t edges = form.inner - vectors * vector;
  if (form.outer * larger(vectors, edges) > INT32_MAX) return "a channel has 2^31 vectors or more";

  pass.plane_vectors = Divisor::of(vectors);
  pass.plane_edges = Divisor::of(edges);
  pass.rows = form.outer * vectors;
  const auto offer = [&](int slab_channels, int lanes) {
    pass.slab_channels = slab_channels;
    tiling.slabs = ceil_div<int64_t>(channels, slab_channels);
    tiling.lines = lanes;
    tiling.row_elements =
        double(form.inner) / larger<int64_t>(vectors, 1) * channels / tiling.slabs;
    const int width = smaller(lanes & -lanes, kWaveSize);
    tiling.block_states = facts.block / width;
    pass.team_shift = team_shift_for(facts.block / slab_channels, lanes / width / kPostsPerMember);
    tiling.piece_bytes = slab_channels * form.inner * facts.work.item_bytes;
    tiling.pitch_bytes = form.outer > 1 ? form.outer_stride * facts.work.item_bytes : 0;
    tiling.edges = form.outer * edges * slab_channels;
    if (facts.work.family.has_groups) {
      pass.column_team_shift = team_shift_for(width, width);
      if (lanes < vectors && lanes * vector * facts.work.item_bytes < 128) {
        tiling.piece_bytes = lanes * vector * facts.work.item_bytes;
        tiling.pitch_bytes = form.inner * facts.work.item_bytes;
      }
    }
    add_choice(facts, tilings, tiling);
  };
  if (!facts.work.family.has_groups) {
    offer(facts.spec.kept_threads, facts.spec.reduced_threads);
    return nullptr;
  }
  const int64_t least = larger<int64_t>(facts.slab_unit(), 1);
  for (int64_t slab = least; slab <= smaller<int64_t>(facts.block, channels); slab *= 2) {
    // A cell's threads read whole cache lines, or at least whole sectors, where they are enough.
    const int lanes = int(facts.block / slab), multiple = lanes >= 8 ? 8 : lanes >= 2 ? 2 : 1;
    offer(int(slab), lanes / multiple * multiple);
  }
  return least > facts.block ? "a group has more channels than the block has threads" : nullptr;
}

const char* tile_strided(const TileFacts& facts, Tilings& tilings) {
  const Work& work = facts.work;
  // Lanes follow whichever of the kept and the reduced loops lies closest together.
  const bool kept_inside = work.nest.rank == 0 || work.nest.loops[work.nest.rank - 1].kept;
  int64_t lanes = facts.spec.kept_threads;
  if (!kept_inside)
    lanes = smaller(
        lanes,
        ceil_div<int64_t>(facts.block, larger<int64_t>(work.args.count / (2 * facts.loads), 1)));
  // Where the inner kept loop is short, further lanes would lie far away, and further lines near.
  const int64_t line = work.nest.rank > 0 ? work.nest.loops[work.nest.rank - 1].size : 1;
  if (kept_inside && !work.applies && line < kWaveSize &&
      work.args.count * line >= 4 * facts.block * facts.loads) {
    lanes = smaller(lanes, larger<int64_t>(line, 1));
  }
  lanes = smaller(lanes, work.args.channels);

  Tiling tiling;
  GpuPass& pass = tiling.pass;
  pass.slab_channels = int32_t(lanes);
  tiling.slabs = ceil_div(work.args.channels, lanes);
  pass.rows = work.args.count;
  pass.fold = 1;
  pass.inner = Divisor::of(1);
  pass.channels = Divisor::of(INT32_MAX);
  lay_lattice(facts, tiling, int(lanes));
  tiling.row_elements = double(work.args.channels) / tiling.slabs;
  add_choice(facts, tilings, tiling);
  return nullptr;
}

TwoLoops two_loops_of(const Nest& nest) {
  Nest::Loop outer{1}, inner{1};
  for (int depth = 0; depth < nest.rank; ++depth) {
    if (!nest.loops[depth].kept) outer = inner, inner = nest.loops[depth];
  }
  const int64_t stride = inner.stride[CKPY_X];
  return {Divisor::of(inner.size), true, stride, outer.stride[CKPY_X] - inner.size * stride};
}

}  // namespace

bool has_two_loops(const Work& work) {
  int loops = 0;
  for (int depth = 0; depth < work.nest.rank; ++depth) loops += !work.nest.loops[depth].kept;
  return !work.family.applies && loops <= 2 && work.args.count < INT32_MAX;
}

bool TileFacts::copies_are_async() const {
  return kPlatform == Platform::kCuda ? atoi(device.architecture + 3) >= 80
                                      : kPlatform != Platform::kHip;
}

bool TileFacts::can_start_early() const {
  return kPlatform == Platform::kCuda && atoi(device.architecture + 3) >= 90;
}

int64_t TileFacts::bytes_that_spread(int64_t blocks) const {
  const int64_t share = ceil_div<int64_t>(blocks, device.units);
  const int places = blocks_per_unit();
  if (!can_start_early() || share == 1 || share > places || 2 * share <= places) return 0;
  return device.shared_bytes_per_unit / (share + 1) - kReservedSharedBytes + 1;
}

void deal_rows(GpuPass& pass, int64_t splits, int64_t groups) {
  pass.splits = int32_t(splits);
  pass.groups = Divisor::of(groups);
  pass.blocks = int32_t(groups * splits);
  pass.step_rows = int32_t(pass.lines.value * splits);
  pass.steps = int32_t(pass.rows / pass.step_rows);
  pass.spare_rows = int32_t(pass.rows % pass.step_rows);
}

Tilings tilings_of(const TileFacts& facts) {
  Tilings tilings;
  const Layout layout = facts.spec.layout;
  const auto tile = layout == Layout::kColumns  ? tile_columns
                    : layout == Layout::kPlanes ? tile_planes
                                                : tile_strided;
  tilings.refusal = tile(facts, tilings);
  if (!tilings.refusal && tilings.count == 0)
    tilings.refusal = "it needs more shared memory or blocks than the device has";
  return tilings;
}

Schedule schedule(const Work& work, const InstanceSpec& spec, const ckpy_device& device) {
  if (work.irregularity && spec.layout != Layout::kStrided) return refused(work.irregularity);
  const Groups& groups = work.args.groups;
  if (larger(groups.size, groups.samples) > INT32_MAX)
    return refused("the problem is too large for its grid");
  if (spec.holds && !groups.are_runs())
    return refused("the samples lie between a group's channels");
  const TileFacts facts{work, spec, device};
  Schedule schedule = work.family.takes_spans    ? schedule_spans(facts)
                      : spec.takes_whole_columns ? schedule_whole_columns(facts)
                      : spec.layout == Layout::kNarrow && work.family.has_groups
                          ? schedule_lone_cells(facts)
                      : spec.layout == Layout::kNarrow ? schedule_narrow(facts)
                      : spec.holds                     ? schedule_hold(facts)
                                                       : schedule_stream(facts);
  if (spec.layout == Layout::kStrided && has_two_loops(work))
    schedule.gpu.two_loops = two_loops_of(work.nest);
  if (spec.layout == Layout::kStrided && facts.loads > 4)
    schedule.may_be_default = work.irregularity && has_two_loops(work);
  if (work.family.has_groups) {
    schedule.gpu.group_size = Divisor::of(groups.size);
    if (spec.layout != Layout::kNarrow) schedule.gpu.summed_samples = int32_t(groups.samples);
    const int launches = 1 + (SampleSum::of(schedule.gpu.summed_samples, kWaveSize).kept > 1);
    schedule.seconds += groups.sums_samples * launches * facts.prices.merge_launch;
  }
  schedule.gpu.can_start_early = facts.can_start_early();
  return schedule;
}

}  // namespace ckpy

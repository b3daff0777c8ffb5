// How a CPU tile is laid over a batchnorm or a group norm.
#include "core/schedule/cpu_planner.hpp"

namespace ckpy::cpu_model {
namespace {

// In wider rows, finding each lane's position costs more than folding saves.
constexpr int64_t kWidestFoldedPadding = 24;
// So much stays in the first cache between the passes.
constexpr int64_t kSharingBytes = 24 << 10;
// The terms of dscale that a lane adds up in its own precision.
constexpr int64_t kMostJoinedLines = 32;

class NormPlanner : Planner {
 public:
  using Planner::Planner;

  Schedule plan() {
    result_.refusal = refusal();
    if (result_.refusal != nullptr) return result_;
    if (spec_.layout == Layout::kStrided) {
      lay_out_strided();
    } else {
      spec_.layout == Layout::kColumns ? lay_out_columns() : lay_out_planes();
    }
    if (work_.family.has_groups) keep_groups_whole();
    cycles_ += geometry_.has_small_cells ? closing_ / double(lanes()) : closing_;
    cycles_ += variant_cycles();
    if (spec_.holds && work_.writes_mask && !groups_own_mask_bytes()) {
      geometry_.shares_states = true;
      if (!work_.family.has_groups)
        result_.refusal = "two groups of channels would share a byte of the mask";
      if (result_.refusal) return result_;
    }
    return finish(kLeastParallelSeconds);
  }

 private:
  // The channels whose first-pass inputs fill a quarter of a core's cache.
  int64_t channels_that_stay() const {
    const double channel_bytes = double(work_.args.count) * larger(work_.accumulate_bytes, 1.0);
    return int64_t(double(device_.unit_cache_bytes) / 4 / channel_bytes);
  }

  void lay_out_columns() {
    const int64_t inner = form_.inner, widest = kCpuGroupLimit / inner;
    geometry_.repeat = inner;
    geometry_.group = form_.channels <= widest ? form_.channels : widest / 16 * 16;
    geometry_.fold = choose_fold();
    extent_ = form_.outer;
    // With rows to spare, threads take rows, and each reads one contiguous range.
    const bool by_rows = !spec_.holds && work_.accumulates && form_.outer >= 256 &&
                         affordable_parts() >= device_.units;
    const int64_t slab = round_up<int64_t>(ceil_div<int64_t>(256, inner), 16);
    geometry_.granule =
        by_rows || geometry_.fold > 1 ? form_.channels : smaller(form_.channels, slab);
    if (by_rows && form_.channels > 16 * widest) geometry_.granule = geometry_.group;

    const int64_t folded = geometry_.fold * width_;
    const double rows = double(form_.batches * form_.outer) / double(geometry_.fold);
    const double runs = double(form_.batches * ceil_div(form_.outer, 256 * geometry_.fold));
    cycles_ = rows * (vectors(folded) + prices_.row_edge) * prices_.columns_vector * passes();
    closing_ = work_.accumulates * runs * double(folded) * prices_.column;
    if (work_.accumulates) cycles_ += runs * prices_.line;
    if (work_.applies) cycles_ += double(folded) * prices_.table_column;
    if (spec_.holds && geometry_.group < form_.channels) {
      cycles_ += rows * double(ceil_div(form_.channels, geometry_.group)) * 2 * prices_.line;
    }
  }

  // Narrow rows are read several at a time, so that they fill whole vectors.
  int64_t choose_fold() const {
    const int64_t widest = work_.is_padded ? kWidestFoldedPadding : 256;
    if (form_.outer_stride != width_ || width_ >= widest) return 1;
    int64_t fold = 1;
    const auto can_double = [&] { return 2 * fold * width_ <= kCpuGroupLimit; };
    while (fold * width_ % 16 != 0 && can_double() && form_.outer >= 64 * fold) fold *= 2;
    while (fold * width_ < 256 && can_double() && form_.outer >= 1024 * fold) fold *= 2;
    return fold;
  }

  void lay_out_planes() {
    extent_ = work_.args.count;
    const int64_t plane_bytes = form_.inner * work_.item_bytes;
    if (work_.writes_mask) {
      while (geometry_.granule * form_.inner % 8 != 0) geometry_.granule *= 2;
    }
    int64_t group = kCpuGroupLimit;
    if (spec_.holds && work_.accumulates) {
      group = larger(channels_that_stay(), ceil_div(kPageBytes, plane_bytes));
    }
    geometry_.group = round_up(smaller(group, kCpuGroupLimit), geometry_.granule);
    const double planes = double(form_.outer * channels_);
    cycles_ =
        planes * (vectors(form_.inner) + prices_.plane_edge) * prices_.planes_vector * passes();
    const double runs = double(channels_ * ceil_div(form_.outer, kCpuPlanesPerTurn));
    closing_ = work_.accumulates * runs * prices_.run;
  }

  void lay_out_strided() {
    const Nest& nest = work_.nest;
    const bool kept = nest.rank > 0 && nest.loops[nest.rank - 1].kept;
    const int64_t line = nest.rank > 0 ? larger<int64_t>(nest.loops[nest.rank - 1].size, 1) : 1;
    geometry_.group = kept ? 128 : 512;
    geometry_.granule = kept ? smaller(line, geometry_.group) : 1;
    extent_ = work_.args.count;
    const double elements = double(work_.elements);
    cycles_ =
        (elements * prices_.strided_element + elements / double(line) * prices_.line) * passes();
    cycles_ += double(channels_) * 2 * prices_.run;
    // Whatever the estimates, a tile that can run a problem copies less than this one.
    result_.may_be_default = work_.irregularity != nullptr;
  }

  // Where it can, a thread takes whole groups of a group norm, and best whole samples of columns.
  void keep_groups_whole() {
    const Groups& groups = work_.args.groups;
    const int64_t size = groups.size, most = kCpuGroupLimit / geometry_.repeat;
    geometry_.shares_states = !groups.are_runs() || size > most;
    if (geometry_.shares_states) return;
    const bool of_columns = spec_.layout == Layout::kColumns;
    const bool are_single_runs =
        of_columns ? form_.outer <= kCpuRunLength && geometry_.fold * form_.inner == 1
                   : spec_.layout == Layout::kPlanes && form_.outer == 1 &&
                         form_.inner <= 4 * kCpuRunLength;
    geometry_.has_small_cells = are_single_runs && !groups.samples_inside;
    int64_t unit = least_common_multiple(size, of_columns ? 16 : geometry_.granule);
    if (unit > most) unit = size;
    if (!of_columns || geometry_.group < form_.channels) {
      geometry_.group = larger(geometry_.group / unit * unit, unit);
    }
    const bool takes_samples =
        form_.batches >= device_.units || geometry_.granule == form_.channels;
    geometry_.granule =
        of_columns && takes_samples ? form_.channels : round_up(geometry_.granule, unit);
    const bool has_samples_to_share = groups.samples >= 8 * device_.units;
    if (of_columns && work_.args.count == 1 && geometry_.has_small_cells && has_samples_to_share) {
      join_samples();
    } else if (of_columns && geometry_.has_small_cells && geometry_.granule == form_.channels) {
      // Small samples share the work between the passes.
      const int64_t staying = smaller(
          kCpuGroupLimit, kSharingBytes / int64_t(work_.args.count * work_.accumulate_bytes));
      const int64_t samples = smaller(staying / form_.channels, form_.batches);
      if (samples > 1) geometry_.group = samples * form_.channels;
    }
  }

  // For cells that are single elements. Each thread has several runs of samples.
  void join_samples() {
    const Groups& groups = work_.args.groups;
    const int64_t most = groups.samples / (8 * device_.units);
    const int64_t line = larger<int64_t>(smaller(kCpuGroupLimit / groups.channels, most), 1);
    const int64_t lines = smaller(most / line, kMostJoinedLines);
    geometry_.joined_samples = line * lines;
    geometry_.group = smaller(line * groups.channels, kCpuGroupLimit / groups.size * groups.size);
    geometry_.granule = geometry_.joined_samples * groups.channels;
    if (work_.writes_mask) geometry_.granule = least_common_multiple(geometry_.granule, 8);
  }

  bool groups_own_mask_bytes() const {
    if (geometry_.joined_samples > 0) return true;
    if (smaller(geometry_.group, geometry_.granule) >= channels_) return true;
    const bool is_one_row = work_.family.has_groups && form_.outer * form_.batches == 1;
    return ((is_one_row ? 0 : width_) | geometry_.group * form_.inner |
            geometry_.granule * form_.inner) %
               8 ==
           0;
  }

  double closing_ = 0;  // the cycles for closing runs, which small cells do a vector at a time
};

}  // namespace

Schedule schedule_norm(const Work& work, const InstanceSpec& spec, const ckpy_device& device) {
  return NormPlanner(work, spec, device).plan();
}

}  // namespace ckpy::cpu_model

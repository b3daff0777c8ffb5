// How a CPU tile is laid over a reduction.
#include "core/schedule/cpu_planner.hpp"

namespace ckpy::cpu_model {
namespace {

#if defined(CKPY_HAS_16_LANES)
constexpr int64_t kReductionLanes = 16;
#else
constexpr int64_t kReductionLanes = 8;
#endif
// So little likely lies in a cache, from which every core reads one stream fastest.
constexpr int64_t kCachedBytes = 4 << 20;

class ReductionPlanner : Planner {
 public:
  using Planner::Planner;

  Schedule plan() {
    result_.refusal = refusal();
    if (result_.refusal != nullptr) return result_;
    lay_out_reduction();
    choose_streams(tiles_of_columns());
    cycles_ += variant_cycles();
    return finish(kLeastParallelReduction);
  }

 private:
  void lay_out_reduction() {
    const bool is_strided = spec_.layout == Layout::kStrided;
    result_.may_be_default = !is_strided || work_.irregularity != nullptr;
    if (spec_.layout == Layout::kColumns) return lay_out_reduced_columns();
    extent_ = work_.args.count;
    if (is_strided) return lay_out_strided_reduction();
    const double weight = reduction_weight(), layers = double(form_.batches * form_.outer);
    const double strips = layers * double(ceil_div(form_.channels, kReductionLanes));
    if (spec_.layout == Layout::kNarrow) {
      cycles_ = strips * (double(round_up<int64_t>(form_.inner, 4)) * prices_.narrow_transpose +
                          double(form_.inner) * weight + prices_.narrow_strip);
    } else {
      const double vectors = double(ceil_div(form_.inner, kReductionLanes));
      cycles_ = layers * double(form_.channels) * (vectors * weight + prices_.reduced_row) +
                strips * kReductionLanes * prices_.join_weight * weight;
    }
    // Threads keep off each other's cache lines of the results.
    geometry_.granule = channels_ >= 4096 ? 64 : 1;
  }

  // Whether memory serves a core faster in several streams or in one depends on the chip. Several
  // also share the work between one tile of columns and the next.
  void choose_streams(double tiles) {
    const double bytes = double(work_.elements * work_.item_bytes);
    const double memory = bytes * beyond_own_cache(bytes) / prices_.far_bytes;
    const double lone_byte = bytes > kCachedBytes ? prices_.lone_stream_byte : 1;
    const double lone_cycles = tiles * prices_.lone_tile;
    Choice choice(work_.ways[0]);
    for (bool is_lone : {true, false}) {
      const double byte = is_lone ? lone_byte : 1;
      const double cycles = cycles_ + (is_lone ? lone_cycles : prices_.streams);
      if (choice.considers_next() && choice.takes(overlapped(cycles, memory * byte))) {
        geometry_.has_one_stream = is_lone, far_byte_ = byte;
      }
    }
    cycles_ += geometry_.has_one_stream ? lone_cycles : prices_.streams;
    result_.ways[0] = choice.taken();
  }

  // Those that each begin a row of strips.
  double tiles_of_columns() const {
    const Nest& nest = work_.nest;
    const bool ends_kept = nest.rank > 0 && nest.loops[nest.rank - 1].kept;
    if (spec_.layout != Layout::kColumns && !(spec_.layout == Layout::kStrided && ends_kept))
      return 0;
    const int64_t line = spec_.layout == Layout::kColumns ? width_ : nest.loops[nest.rank - 1].size;
    return double(work_.elements) /
           double(larger<int64_t>(line * geometry_.fold, 1) * spec_.reduced_slice);
  }

  // The cycles that a combiner spends on a vector.
  double reduction_weight() const {
    return prices_.sum_weight + work_.takes_moments * prices_.moments_weight +
           work_.tracks_indices * prices_.indices_weight +
           spec_.instructions * prices_.instruction_weight;
  }

  void lay_out_reduced_columns() {
    geometry_.repeat = form_.inner;
    extent_ = form_.outer;
    if (form_.outer_stride == width_) geometry_.fold = choose_reduction_fold(width_, form_.outer);
    geometry_.granule = reduction_granule(form_.channels, width_);
    const int64_t folded = geometry_.fold * width_, rows = form_.outer / geometry_.fold;
    const double weight = reduction_weight(), strips = double(ceil_div(folded, kReductionLanes));
    const double tiles = double(ceil_div<int64_t>(rows, spec_.reduced_slice));
    double batch = strips * (double(rows) * weight + tiles * prices_.columns_strip);
    const bool are_apart = (form_.outer_stride - width_) * work_.item_bytes >= kPageBytes;
    if (are_apart) batch += double(rows) * prices_.reduced_row;
    if (folded > form_.channels) {
      const double runs = double(ceil_div<int64_t>(rows, 2048));
      batch += runs * double(folded) * prices_.close_weight * weight +
               double(form_.channels) * prices_.reduced_channel;
    }
    cycles_ = double(form_.batches) * batch;
  }

  void lay_out_strided_reduction() {
    const Nest& nest = work_.nest;
    cycles_ =
        double(work_.elements) * prices_.strided_term + double(channels_) * prices_.reduced_channel;
    if (nest.rank < 2 || !nest.loops[nest.rank - 1].kept) return;
    const Nest::Loop &line = nest.loops[nest.rank - 1], &rows = nest.loops[nest.rank - 2];
    if (!rows.kept && line.stride[CKPY_X] == work_.item_bytes &&
        rows.stride[CKPY_X] == line.size * work_.item_bytes) {
      geometry_.fold = choose_reduction_fold(line.size, rows.size);
    }
    geometry_.granule = reduction_granule(line.size, line.size);
  }

  // Narrow rows are read several at a time. Each column that this adds has a run to close, which
  // many values must repay.
  int64_t choose_reduction_fold(int64_t width, int64_t rows) const {
    const int64_t values = work_.args.count / geometry_.repeat;
    int64_t fold = 1;
    const auto can_double = [&](int64_t least) {
      return fold * width < 256 && rows >= 16 * fold && values >= least * fold;
    };
    const auto wastes_lanes = [&] {
      return 4 * round_up(fold * width, kReductionLanes) > 5 * fold * width;
    };
    while (wastes_lanes() && can_double(width <= 4 ? 256 : 1024)) fold *= 2;
    while (can_double(4096)) fold *= 2;
    return fold;
  }

  // Threads divide a line of channels only where each has long stretches of it, or rows are few.
  int64_t reduction_granule(int64_t line, int64_t width) const {
    const bool has_rows = extent_ >= 256 && affordable_parts() >= device_.units;
    const bool is_short = width * work_.item_bytes < 4 * kPageBytes * device_.units;
    return geometry_.fold > 1 || (has_rows && is_short) ? line : smaller<int64_t>(line, 64);
  }
};

}  // namespace

Schedule schedule_reduction(const Work& work, const InstanceSpec& spec, const ckpy_device& device) {
  return ReductionPlanner(work, spec, device).plan();
}

}  // namespace ckpy::cpu_model

#include "core/schedule/cpu_planner.hpp"

namespace ckpy {
namespace cpu_model {

// Wider planes would only make the table of coefficients larger.
constexpr int64_t kWidestColumnPlane = 64;
// Shorter planes, and a first pass over a lone tensor of halves, are bound by instructions, so the
// last cache saves them nothing.
constexpr int64_t kLongPlaneBytes = 512;
constexpr int64_t kLastCacheBytesPerCore = 4 << 20;

Schedule Planner::plan_flat() {
  const double bytes = double(work_.args.count);
  cycles_ = bytes * beyond_own_cache(bytes) / prices_.far_bytes;
  geometry_.parallel = cycles_ * prices_.cycle > kLeastParallelSeconds;
  // A narrow CRC is bound by its instructions.
  cycles_ += work_.family.takes_spans * bytes * prices_.crc_byte / spec_.vector;
  return conclude(geometry_.parallel ? device_.units : 1);
}

Schedule Planner::finish(double least_seconds) {
  geometry_.parallel = (cycles_ + memory_cycles(false)) * prices_.cycle > least_seconds;
  geometry_.outgrows_cache = double(work_.elements) * work_.apply_bytes > last_cache_bytes();
  size_scratch();
  return conclude(busy_threads());
}

double Planner::variant_cycles() const {
  const int variant_passes = work_.family.takes_gradient ? passes() : 1;
  return vectors(work_.elements) * spec_.instructions * prices_.instruction * variant_passes;
}

const char* Planner::refusal() const {
  if (spec_.layout == Layout::kStrided) return nullptr;
  if (work_.irregularity != nullptr) return work_.irregularity;
  if (spec_.layout == Layout::kColumns) {
    if (!work_.family.applies && form_.channels == 1 && form_.batches > 1)
      return "a row holds only one of the channels";
    if (work_.is_padded && form_.inner > 1)
      return "a row would hold several positions of a padded batch";
    // A table of every cell's columns would be larger than x.
    const int64_t widest = work_.family.has_groups ? lanes() - 1 : kWidestColumnPlane;
    return form_.inner > widest ? "the planes are too large for columns" : nullptr;
  }
  if (form_.batches > 1 && form_.inner == 1)
    return "only columns and strided tiles take a batch of problems";
  if (form_.inner == 1 && form_.channels > 1) return "the contiguous axis is kept, not reduced";
  if (spec_.layout != Layout::kNarrow) return nullptr;
  return form_.inner > spec_.reduced_slice ? "the rows are longer than the tile" : nullptr;
}

int64_t Planner::state_bytes() const {
  const int64_t given = work_.family.takes_gradient * kCpuGivenValues * larger(work_.item_bytes, 4);
  return rooms_for(spec_.state_bytes + given) * kCpuStateBytes;
}

int64_t Planner::affordable_parts() const {
  return work_.args.count * work_.item_bytes / (8 * state_bytes());
}

// A device reports one such cache, and a chip of many cores has several.
double Planner::last_cache_bytes() const {
  return double(larger<int64_t>(device_.cache_bytes, threads() * kLastCacheBytesPerCore));
}

double Planner::beyond_own_cache(double bytes) const {
  const double missed = smaller(1.0, bytes / (prices_.missing_share * last_cache_bytes()));
  return prices_.cached_byte + (1 - prices_.cached_byte) * missed * missed;
}

double Planner::overlapped(double cycles, double memory) const {
  return larger(cycles, memory) + smaller(cycles, memory) * prices_.overlap_loss;
}

void Planner::size_scratch() {
  CpuGeometry& geometry = geometry_;
  if (geometry.parallel) {
    // Room for more threads than there are today.
    geometry.parts = larger<int64_t>(device_.units, 64);
    if (work_.accumulates) {
      geometry.parts =
          larger<int64_t>(smaller(smaller(geometry.parts, extent_), affordable_parts()), 1);
    }
    // So many granules divide evenly among any number of threads.
    if (channels_ / geometry.granule >= 8 * larger<int64_t>(device_.units, 64)) geometry.parts = 1;
  }
  if (work_.applies && (!spec_.holds || geometry.parts > 1 || geometry.shares_states)) {
    // The spare entries keep the coefficients of one column out of one cache set.
    geometry.table_pitch = round_up<int64_t>(geometry.fold * channels_ * geometry.repeat, 16) + 16;
    geometry.table_bytes = geometry.table_pitch * spec_.coefficient_bytes;
  }
  geometry.scratch_bytes = geometry.table_bytes;
  if ((geometry.parts > 1 || geometry.shares_states) && work_.accumulates) {
    geometry.scratch_bytes += geometry.parts * channels_ * state_bytes();
  }
  if (geometry.scratch_bytes > kCpuStackScratchBytes) {
    result_.workspace_size = size_t(geometry.scratch_bytes);
  }
}

// Also adds the cost of memory, which depends on how the threads divide the work.
double Planner::busy_threads() {
  split_ = split_among(threads(), channels_, geometry_);
  held_ = spec_.holds && split_.parts == 1 && !geometry_.shares_states;
  if (held_ && spec_.layout == Layout::kColumns && split_.shares > 1 &&
      geometry_.granule < form_.channels) {
    // Neighbouring threads may write the same cache line in every row.
    cycles_ += double(form_.outer * split_.shares) * prices_.line;
  }
  if (held_ && spec_.layout == Layout::kPlanes && split_.shares > 1) {
    cycles_ += double(form_.outer * split_.shares) * prices_.shared_planes;
  }
  cycles_ = overlapped(cycles_, memory_cycles(held_));
  if (split_.parts > 1 || (!work_.accumulates && !held_)) return double(threads());
  const int64_t granules = ceil_div(channels_, geometry_.granule);
  const int64_t longest = ceil_div(granules, split_.shares) * geometry_.granule;
  return larger(double(channels_) / double(longest), 1.0);
}

double Planner::memory_cycles(bool held) const {
  const double elements = double(work_.elements), near = double(device_.unit_cache_bytes);
  const double first = work_.accumulates * elements * work_.accumulate_bytes;
  const double second = work_.applies * elements * work_.apply_bytes;
  if (larger(first, second) <= near * double(threads()))
    return (first + second) / prices_.near_bytes;
  // What the second pass finds still in the core's own cache: all of a group that fits, or the
  // end of a stream.
  const int64_t group = smaller(geometry_.group, ceil_div(channels_, split_.shares));
  const bool fits = first / double(channels_) * double(group) <= near / 2;
  const double kept = held ? fits * first : smaller(first, near / 2 * double(threads()));
  const double reused = work_.applies ? kept : 0;
  double far = first + second - reused;
  const bool of_planes = spec_.layout == Layout::kPlanes;
  const bool is_cached = second <= prices_.cached_share * last_cache_bytes();
  const bool fits_last = first / double(channels_) * double(group * threads()) <=
                         prices_.staying_share * last_cache_bytes();
  const bool stays_in_last = held && !fits && fits_last && geometry_.outgrows_cache && of_planes &&
                             work_.accumulate_bytes >= 4 &&
                             form_.inner * work_.item_bytes >= kLongPlaneBytes;
  if (stays_in_last) far -= first * (1 - prices_.last_cache_byte);
  if (held && form_.outer > 1 && group < form_.channels) {
    // What is prefetched past a stretch's end is wasted, unless it stays until the next group.
    const double stretch = double(group * form_.inner * work_.item_bytes);
    const double loss = is_cached && of_planes  ? prices_.cached_loss
                        : fits || stays_in_last ? prices_.staying_loss
                                                : prices_.leaving_loss;
    far *= 1 + loss * kPageBytes / stretch;
  }
  if (!held && geometry_.repeat > 1) {
    far += elements * prices_.table_byte *
           smaller(1.0, double(geometry_.table_bytes) / prices_.slow_table_bytes);
  }
  if (!held && double(geometry_.table_bytes) > prices_.table_share * near) {
    far += double(geometry_.table_bytes) * double(form_.outer + 1);
  }
  const double byte = beyond_own_cache(larger(first, second)) * far_byte_;
  return far * byte / prices_.far_bytes + reused / prices_.near_bytes;
}

Schedule Planner::conclude(double busy) {
  const double barriers = held_ || !work_.applies ? 1 : 2;
  result_.seconds = cycles_ * prices_.cycle / larger(busy, 1.0) + 0.2e-6 +
                    geometry_.parallel * barriers * prices_.team;
  result_.cpu = geometry_;
  Text& text = result_.explanation;
  if (!geometry_.parallel || device_.units <= 1) {
    text.add("one thread");
  } else if (work_.family.is_flat) {
    text.add("%d threads", device_.units);
  } else {
    text.add("%d threads: %lld shares of the channels by %lld parts of each", device_.units,
             (long long)split_.shares, (long long)split_.parts);
  }
  if (geometry_.fold > 1) text.add("; %lld rows read as one", (long long)geometry_.fold);
  if (result_.ways[0] && !geometry_.has_one_stream) text.add("; several streams");
  if (geometry_.joined_samples > 0) {
    text.add("; runs of %lld samples", (long long)geometry_.joined_samples);
  }
  if (held_) text.add("; finishes %lld channels at a time", (long long)geometry_.group);
  return result_;
}

}  // namespace cpu_model

Schedule schedule(const Work& work, const InstanceSpec& spec, const ckpy_device& device) {
  if (work.family.is_flat) return cpu_model::Planner(work, spec, device).plan_flat();
  return work.family.applies ? cpu_model::schedule_norm(work, spec, device)
                             : cpu_model::schedule_reduction(work, spec, device);
}

}  // namespace ckpy

// What the CPU's schedules share: how threads and caches divide a problem, and what that costs.
#pragma once

#include "core/schedule/cpu_prices.hpp"
#include "core/schedule/schedule.hpp"

namespace ckpy::cpu_model {

// Less work than this does not repay waking a team of threads.
constexpr double kLeastParallelSeconds = 12e-6, kLeastParallelReduction = 24e-6;
// A stretch of memory that is shorter than a page is read at less than the full rate.
constexpr int64_t kPageBytes = 4096;

// A family's planner lays out `geometry_` and counts `cycles_`, and then calls `finish`.
class Planner {
 public:
  Planner(const Work& work, const InstanceSpec& spec, const ckpy_device& device)
      : work_(work),
        spec_(spec),
        device_(device),
        prices_(*work.prices),
        form_(work.args.form),
        channels_(work.args.channels),
        width_(form_.channels * form_.inner) {}

  Schedule plan_flat();

 protected:
  const char* refusal() const;
  // Threads take part if one alone would need more than `least_seconds`.
  Schedule finish(double least_seconds);

  int passes() const { return work_.accumulates + work_.applies; }
  int64_t lanes() const { return smaller(spec_.vector, work_.item_bytes == 8 ? 8 : 16); }
  double vectors(int64_t length) const { return double(ceil_div(length, lanes())); }
  double variant_cycles() const;
  // The most parts whose states stay small beside the data.
  int64_t affordable_parts() const;
  // The cost of a byte against one from memory, where a pass moves so many.
  double beyond_own_cache(double bytes) const;
  double overlapped(double cycles, double memory) const;

  const Work& work_;
  const InstanceSpec& spec_;
  const ckpy_device& device_;
  const Prices& prices_;
  const Form& form_;
  const int64_t channels_, width_;
  Schedule result_;
  CpuGeometry geometry_{false, false, false, false, false, 1, 1, 1, 1, 1, 0, 0, 0, 0};
  int64_t extent_ = 0;   // as in cpu::Family
  double cycles_ = 0;    // on one thread
  double far_byte_ = 1;  // against its usual cost

 private:
  int64_t threads() const { return geometry_.parallel ? larger(device_.units, 1) : 1; }
  int64_t state_bytes() const;
  double last_cache_bytes() const;
  void size_scratch();
  double busy_threads();
  double memory_cycles(bool held) const;
  Schedule conclude(double busy);

  CpuSplit split_{1, 1};
  bool held_ = false;
};

Schedule schedule_norm(const Work& work, const InstanceSpec& spec, const ckpy_device& device);
Schedule schedule_reduction(const Work& work, const InstanceSpec& spec, const ckpy_device& device);

}  // namespace ckpy::cpu_model

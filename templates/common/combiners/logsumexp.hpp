// ln(sum(exp(x))), in one pass: the sum is kept relative to the largest value so far.
#pragma once

#include "common/combiners/combiner.hpp"

namespace ckpy {

template <class T>
struct PeakedSum {
  T peak;
  double sum;  // of exp(x - peak)
};

template <class T>
struct LogSumExp : CombinerOf<LogSumExp<T>, T, PeakedSum<T>, 2> {
  using LogSumExp::CombinerOf::CombinerOf;
  using State = PeakedSum<T>;
  template <class V>
  using Run = Fields<V, 2>;
  enum { kPeak, kSum };
  static constexpr uint32_t kSummed = 0;
  static constexpr bool kMayFail = true;
  static constexpr bool kWantsFours = kSame<T, f32>;  // a double's further exp costs too much
  static constexpr T kNeutral = -__builtin_inff();
  static constexpr int kLongestRun = 1024;
  // Not minus infinity, whose distance from itself is NaN.
  static constexpr T kLowest = kSame<T, f32> ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;

  CKPY_INLINE State empty() const { return {kLowest, 0}; }
  CKPY_INLINE State merge(State a, State b) const {
    const double distance = a.peak == b.peak ? 0 : double(b.peak) - a.peak;
    const double weight = is_wide() ? exp(-fabs(distance)) : exp(f32(-fabs(distance)));
    return distance > 0 ? State{b.peak, a.sum * weight + b.sum}
                        : State{a.peak, b.sum * weight + a.sum};
  }
  template <class V>
  CKPY_INLINE Run<V> open(V) const {
    return {broadcast<V>(kLowest), V{}};
  }
  template <class V, class Slots>
  CKPY_INLINE void add(Run<V>& run, V x, Slots) const {
    run = join(run, Run<V>{this->omitting_as_lowest(x, -infinity<T>()), broadcast<V>(1)});
  }
  // The peak rises once for them all.
  template <class, class V, class Slots>
  CKPY_INLINE void add_four(Run<V>& run, Fields<V, 4> values, Slots, int) const {
    this->omit_all(values, -infinity<T>());
    const V peak = at_least(run[kPeak], largest_of(values));
    CKPY_UNROLL
    for (int k = 0; k < 4; ++k) values[k] = Math<true>::decay(values[k] - peak);
    run = {peak, run[kSum] * Math<true>::decay(run[kPeak] - peak) + sum_of(values)};
  }
  // The rough exponential errs only where its term is small.
  template <class V>
  CKPY_INLINE Run<V> join(const Run<V>& a, const Run<V>& b) const {
    const V distance = b[kPeak] - a[kPeak], weight = Math<true>::decay(-fabs(distance));
    return {at_least(a[kPeak], b[kPeak]),
            distance > 0 ? a[kSum] * weight + b[kSum] : b[kSum] * weight + a[kSum]};
  }
  // Two infinities make NaN of their distance.
  template <class V>
  CKPY_INLINE auto holds(const Run<V>& run) const {
    return run[kSum] <= this->largest_run;
  }
  CKPY_INLINE bool is_lost(const State& state) const { return state.sum != state.sum; }
  template <class IndexOf>
  CKPY_INLINE State close(const Run<T>& run, int64_t, IndexOf) const {
    return {run[kPeak], run[kSum]};
  }
  template <class IndexOf>
  CKPY_INLINE void absorb(State& state, const Run<T>& run, int, int, IndexOf) const {
    const T distance = run[kPeak] - state.peak, weight = Math<true>::inner_exp(-fabs(distance));
    // The distance is NaN between two infinite peaks.
    state = distance > 0
                ? State{run[kPeak], state.sum * weight + run[kSum]}
                : State{state.peak, state.sum + (distance <= 0 ? run[kSum] * weight : run[kSum])};
  }
  CKPY_INLINE void finish(const Args& args, const Offsets& at, State state) const {
    this->write_result(args, at, state.peak + (is_wide() ? log(state.sum) : log(f32(state.sum))));
  }
  template <class Out, class V>
  CKPY_INLINE void write(const Args&, Out out, const Run<V>& run) const {
    out(this->request.role, run[kPeak] + log(run[kSum]));
  }

 private:
  CKPY_INLINE bool is_wide() const { return kSame<T, f64> || this->largest_run < 0; }
};

}  // namespace ckpy

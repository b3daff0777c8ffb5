// What every reduction comes down to, batchnorm's statistics included.
//
// A combiner takes values in short *runs*, which are cheap per value and too short to lose
// accuracy, and folds each run into a *state*, which may be costly and merges with others. A run is
// over V, a scalar or a SIMD vector, so one combiner serves every target. Beside these defaults:
//
//   add(run, x, slots)             `slots` says where in the run each lane's value lies
//   close(run, count, index_of)    a scalar run as a state; index_of(slot) is a reduction index
//   finish(args, at, state)        writes one channel's results
//   write(args, out, run)          the same by out(role, values), where a run is a whole channel
//
// A combiner that `kMayFail` can leave the range of its run. Where a run no longer `holds`, the
// pass goes over its values again, and merges the state that each makes `alone`.
#pragma once

#include "common/math.hpp"

namespace ckpy {

// Which of its ops a combiner is to do.
struct Request {
  int reduction;
  bool omit_nan;
  int role;

  CKPY_INLINE static Request of(const Args& args) {
    return {args.option[CKPY_REDUCTION], args.option[CKPY_OMIT_NAN] != 0, CKPY_Y};
  }
};

// The largest run that holds. A double keeps clear of the top, so that states can add up.
template <class T>
inline constexpr double kLargestRun = kSame<T, f64> ? 0x1p900 : kSame<T, f32> * 0x1.fffffep127;

template <class Self, class T, class OwnState, int kFieldCount>
struct CombinerOf {
  using Value = T;
  using State = OwnState;
  static constexpr int kFields = kFieldCount;
  template <class V>
  using Run = Fields<V, kFields>;
  // A bit for each field that is a plain sum, which a pass may add up in parts.
  static constexpr uint32_t kSummed = (1 << kFields) - 1;
  // Whether the anchor must lie near the mean. Otherwise it is the run's first value.
  static constexpr bool kCenters = false;
  static constexpr bool kNeedsRisingSlots = false;
  static constexpr bool kMayFail = false;
  // Whether `add_four` is so much shorter that a GPU fills up its fours with `kNeutral`.
  static constexpr bool kWantsFours = false;
  static constexpr T kNeutral = 0;
  // The most values that a CPU gives one lane of a run. It adds up the `kSummed` fields in parts.
  static constexpr int kLongestRun = 2048;
  const Request request;
  // No run of floats holds where the result is a double.
  const T largest_run;

  CKPY_INLINE explicit CombinerOf(const Args& args) : CombinerOf(args, Request::of(args)) {}
  CKPY_INLINE CombinerOf(const Args& args, Request request)
      : request(request),
        largest_run(kSame<T, f32> && args.dtype[request.role] == CKPY_F64 ? -1
                                                                          : T(kLargestRun<T>)) {}

  CKPY_INLINE State empty() const { return {}; }
  CKPY_INLINE State merge(State a, State b) const { return a + b; }
  template <class V>
  CKPY_INLINE Run<V> open(V /*anchor*/) const {
    return {};
  }
  // Values whose slots lie `step` apart. Four may take fewer instructions than each on its own,
  // and wait less for the run. They were widened from `Source`.
  template <class Source, class V, class Slots>
  CKPY_INLINE void add_four(Run<V>& run, Fields<V, 4> values, Slots slots, int step) const {
    CKPY_UNROLL
    for (int k = 0; k < 4; ++k) self().add(run, values[k], slots + k * step);
  }
  // Lane by lane, for runs that were opened alike.
  template <class V>
  CKPY_INLINE Run<V> join(const Run<V>& a, const Run<V>& b) const {
    return a + b;
  }
  template <class V>
  CKPY_INLINE auto holds(const Run<V>&) const {
    return V{} == V{};
  }
  // Whether the state is NaN for good, so that no run is worth a second look.
  CKPY_INLINE bool is_lost(const State&) const { return false; }
  CKPY_INLINE bool suffices(const State& state, const Run<T>& run) const {
    return self().holds(run) || self().is_lost(state);
  }
  CKPY_INLINE State alone(T x) const {
    Run<T> run = self().open(x);
    self().add(run, x, 0);
    return self().close(run, 1, NoIndex{});
  }

  // For a state that has `seen` that many values, and takes its runs in rising order of index.
  CKPY_INLINE T anchor(const State&, T first, int /*seen*/) const { return first; }
  template <class IndexOf>
  CKPY_INLINE void absorb(State& state, const Run<T>& run, int /*seen*/, int added,
                          IndexOf index_of) const {
    state = self().merge(state, self().close(run, added, index_of));
  }

 protected:
  CKPY_INLINE bool is(int reduction) const { return request.reduction == reduction; }

  template <class V>
  CKPY_INLINE V omitting(V x, T stand_in) const {
    if (kIsInteger<T> || !request.omit_nan) return x;
    return x == x ? x : broadcast<V>(stand_in);
  }

  // The same in half the instructions, where no value lies below the stand-in.
  template <class V>
  CKPY_INLINE V omitting_as_lowest(V x, T lowest) const {
#if defined(__CUDA_ARCH__)
    if constexpr (kSame<V, f32>) return fmaxf(x, request.omit_nan ? lowest : not_a_number<T>());
#endif
    return omitting(x, lowest);
  }

  template <class V>
  CKPY_INLINE void omit_all(Fields<V, 4>& values, T stand_in) const {
    if (kIsInteger<T> || !CKPY_SELDOM(request.omit_nan)) return;
    CKPY_UNROLL
    for (int k = 0; k < 4; ++k) values[k] = omitting(values[k], stand_in);
  }

  CKPY_INLINE void write_result(const Args& args, const Offsets& at, double result) const {
    result *= args.scalar[CKPY_ALPHA];
    const double beta = args.scalar[CKPY_BETA];
    const Channel<double> channel{args, at};
    if (beta != 0) result += beta * channel.read(request.role);
    channel.write(request.role, result);
  }
  CKPY_INLINE void write_result(const Args& args, const Offsets& at, int64_t result) const {
    store_integer(args.data[request.role] + at.of[request.role], args.dtype[request.role], result);
  }

 private:
  struct NoIndex {
    CKPY_INLINE int64_t operator()(int) const { return 0; }
  };
  CKPY_INLINE const Self& self() const { return static_cast<const Self&>(*this); }
};

// `write` leaves out alpha and beta.
CKPY_INLINE bool results_are_plain(const Args& args) {
  return args.scalar[CKPY_ALPHA] == 1 && args.scalar[CKPY_BETA] == 0;
}

// Runs of bytes are kept as integers.
template <class V>
CKPY_INLINE auto as_real(V values) {
  return converted<Either<kIsInteger<Lane<V>>, f64, Lane<V>>>(values);
}

template <class V>
CKPY_INLINE V sum_of(const Fields<V, 4>& values) {
  return (values[0] + values[1]) + (values[2] + values[3]);
}

// NaN may pass through it, or not.
template <class V>
CKPY_INLINE V largest_of(const Fields<V, 4>& values) {
  return at_least(at_least(values[0], values[1]), at_least(values[2], values[3]));
}

template <class V>
CKPY_INLINE auto has_nan(const Fields<V, 4>& values) {
  return either_is_nan(values[0], values[1]) | either_is_nan(values[2], values[3]);
}

template <class V>
CKPY_INLINE V wrapping_abs(V x) {
  return x < 0 ? bit_cast<V>(-bit_cast<Bits<V>>(x)) : x;
}

// What a reduction takes in for an element of x, which has been widened.
template <class X, class Function>
struct Term {
  const Function function;
  const int largest_byte;  // any byte but 0 is true

  CKPY_INLINE explicit Term(const Args& args)
      : function(args), largest_byte(args.dtype[CKPY_X] == CKPY_BOOL ? 1 : 255) {}

  template <class V>
  CKPY_INLINE V operator()(V x) const {
    if constexpr (kSame<X, u8>) {
      const V largest = broadcast<V>(Lane<V>(largest_byte));
      x = x < largest ? x : largest;
    }
    return function(x);
  }
};

}  // namespace ckpy

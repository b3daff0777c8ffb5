// The runs of common/combiners.hpp, a vector at a time. States, merges and results stay theirs.
//
//   Run open(of_state, anchor)           anchor: a value of each lane's channel; see `kCenters`
//   void add(Run&, V x, slots)           slots: where each lane's value lies within the run
//   Run join(Run, Run)                   lane by lane, for runs opened alike
//   State close(Run, lane, count, index_of)
//   void write(args, channel, Run, n)    the results of n whole channels, where `can_write`
#pragma once

#include "common/combiners.hpp"
#include "cpu/access.hpp"

namespace ckpy::cpu {

template <class SharedCombiner, class Number, int kWidth, int kFields>
struct RunsOf {
  using Combiner = SharedCombiner;
  using State = typename Combiner::State;
  using V = Register<Number, kWidth>;
  using Run = Fields<V, kFields>;
  // Whether the anchor must lie near the mean. Otherwise it is the run's first value.
  static constexpr bool kCenters = false;
  static constexpr bool kOpensFromState = false;
  // Whether `add` needs rising slots.
  static constexpr bool kTakesRowsInOrder = false;
  // Where a run is constants and then plain sums, the field of the first sum.
  static constexpr int kFirstSum = kFields;
  static constexpr bool kWritesVectors = false;
  Combiner combiner;

  explicit RunsOf(const Args& args) : combiner(args) {}
  CKPY_INLINE State start(const Args&, const Offsets&) const { return combiner.empty(); }
  CKPY_INLINE State merge(State a, State b) const { return combiner.merge(a, b); }
  template <class OfState>
  CKPY_INLINE Run open(OfState, V) const {
    return {};
  }
  CKPY_INLINE Run join(const Run& a, const Run& b) const {
    return Run::from([&](int k) CKPY_LAMBDA { return a[k] + b[k]; });
  }
};

template <class T>
inline constexpr int kDtype = kSame<T, f16>    ? CKPY_F16
                              : kSame<T, bf16> ? CKPY_BF16
                              : kSame<T, f32>  ? CKPY_F32
                              : kSame<T, f64>  ? CKPY_F64
                              : kSame<T, i64>  ? CKPY_I64
                                               : 0;

// Whether a result is a plain array of T, so that it can be written a vector at a time.
template <class T>
CKPY_INLINE bool is_array_of(const Args& args, int role) {
  return args.has(role) && args.dtype[role] == kDtype<T> && args.channel_stride[role] == sizeof(T);
}

template <class T>
CKPY_INLINE bool takes_plain_result(const Args& args) {
  return is_array_of<T>(args, CKPY_Y) && args.scalar[CKPY_ALPHA] == 1 &&
         args.scalar[CKPY_BETA] == 0;
}

template <class T, class V>
CKPY_INLINE void write_array(const Args& args, int role, int64_t channel, V values, int count) {
  char* address = args.data[role] + channel * int64_t(sizeof(T));
  prefetch(address, kLeadBytes / 4);
  count == kLanes<V> ? store<T>(address, values) : store<T>(address, values, count);
}

// The bits that an element keeps: all, or all but the sign.
template <class V>
CKPY_INLINE Integers<V> kept_bits(bool absolute) {
  return absolute ? ~sign_bits<V>() : ~Integers<V>{};
}

// Each takes x's element type, and the type that the shared combiner computes in.
template <class X, class T, int kWidth>
struct SumRuns : RunsOf<Sum<T>, T, kWidth, 1> {
  using V = Register<T, kWidth>;
  using Run = Fields<V, 1>;
  using Result = std::conditional_t<kIsInteger<X>, f64, X>;
  static constexpr int kFirstSum = 0;
  static constexpr bool kWritesVectors = true;
  Integers<V> kept = kept_bits<V>(this->combiner.absolute);

  using SumRuns::RunsOf::RunsOf;
  CKPY_INLINE void add(Run& run, V x, Integers<V>) const { run[0] += with_bits(x, kept); }
  template <class IndexOf>
  CKPY_INLINE double close(const Run& run, int lane, int64_t, IndexOf) const {
    return run[0][lane];
  }
  CKPY_INLINE bool can_write(const Args& args) const { return takes_plain_result<Result>(args); }
  CKPY_INLINE void write(const Args& args, int64_t channel, const Run& run, int count) const {
    const bool averages = args.option[CKPY_REDUCTION] == CKPY_AVERAGE;
    write_array<Result>(args, CKPY_Y, channel, averages ? run[0] / T(args.count) : run[0], count);
  }
};

template <class X, class T, int kWidth>
struct NanSumRuns : RunsOf<NanSum<T>, T, kWidth, 2> {
  using V = Register<T, kWidth>;
  using Run = Fields<V, 2>;
  static constexpr int kFirstSum = 0;
  Integers<V> kept = kept_bits<V>(this->combiner.absolute);

  using NanSumRuns::RunsOf::RunsOf;
  CKPY_INLINE void add(Run& run, V x, Integers<V>) const {
    run[0] = x == x ? run[0] + with_bits(x, kept) : run[0];
    run[1] = x == x ? run[1] + 1 : run[1];
  }
  template <class IndexOf>
  CKPY_INLINE CountedSum close(const Run& run, int lane, int64_t, IndexOf) const {
    return {run[0][lane], int64_t(run[1][lane])};
  }
};

template <class X, class T, int kWidth>
struct ProductRuns : RunsOf<Product<T>, f64, kWidth, 1> {
  using V = Register<f64, kWidth>;
  using Run = Fields<V, 1>;

  using ProductRuns::RunsOf::RunsOf;
  template <class OfState>
  CKPY_INLINE Run open(OfState, V) const {
    return {broadcast<V>(1)};
  }
  CKPY_INLINE void add(Run& run, V x, Integers<V>) const {
    if (this->combiner.omit_nan) x = x == x ? x : broadcast<V>(1);
    run[0] *= x;
  }
  CKPY_INLINE Run join(const Run& a, const Run& b) const { return {a[0] * b[0]}; }
  template <class IndexOf>
  CKPY_INLINE double close(const Run& run, int lane, int64_t, IndexOf) const {
    return run[0][lane];
  }
};

template <class X, class T, int kWidth>
struct SquaresRuns : RunsOf<Squares<T>, f64, kWidth, kSame<X, f64> ? 3 : 1> {
  using V = Register<f64, kWidth>;
  using Run = Fields<V, kSame<X, f64> ? 3 : 1>;
  enum { kMiddle, kTiny, kHuge };

  using SquaresRuns::RunsOf::RunsOf;
  CKPY_INLINE void add(Run& run, V x, Integers<V>) const {
    if (!kIsInteger<X> && this->combiner.omit_nan) x = x == x ? x : V{};
    if constexpr (kSame<X, f64>) {
      constexpr double kLimit = Squares<T>::kLimit, kRescale = Squares<T>::kRescale;
      const V size = with_bits(x, kept_bits<V>(true));
      // Selected before they are scaled, since a product that underflows is slow.
      const V huge = size > kLimit ? size : V{}, tiny = size < 1 / kLimit ? size : V{};
      run[kHuge] += (huge * (1 / kRescale)) * (huge * (1 / kRescale));
      run[kTiny] += (tiny * kRescale) * (tiny * kRescale);
      x = size > kLimit ? V{} : size - tiny;
    }
    run[kMiddle] += x * x;
  }
  template <class IndexOf>
  CKPY_INLINE RangedSquares close(const Run& run, int lane, int64_t, IndexOf) const {
    if constexpr (kSame<X, f64>) return {run[kTiny][lane], run[kMiddle][lane], run[kHuge][lane]};
    return {0, run[kMiddle][lane], 0};
  }
};

template <class V>
CKPY_INLINE V wrapping_abs_lanes(V x) {
  return x < 0 ? V(-Like<std::make_unsigned_t<Lane<V>>, V>(x)) : x;
}

template <class X, class T, int kWidth>
struct WrappingRuns : RunsOf<Wrapping<T>, i64, kWidth, 1> {
  using V = Register<i64, kWidth>;
  using Unsigned = Like<uint64_t, V>;
  using Run = Fields<V, 1>;

  using WrappingRuns::RunsOf::RunsOf;
  template <class OfState>
  CKPY_INLINE Run open(OfState, V) const {
    return {broadcast<V>(i64(this->combiner.empty()))};
  }
  CKPY_INLINE void add(Run& run, V x, Integers<V>) const {
    const int reduction = this->combiner.reduction;
    if (__builtin_expect(reduction != CKPY_SUM, false)) {
      if (reduction == CKPY_NORM1) x = wrapping_abs_lanes(x);
      if (reduction == CKPY_SUM_SQUARES) x = V(Unsigned(x) * Unsigned(x));
    }
    run = join(run, {x});
  }
  CKPY_INLINE Run join(const Run& a, const Run& b) const {
    const Unsigned left = Unsigned(a[0]), right = Unsigned(b[0]);
    if (__builtin_expect(this->combiner.reduction == CKPY_PROD, false)) return {V(left * right)};
    return {V(left + right)};
  }
  template <class IndexOf>
  CKPY_INLINE uint64_t close(const Run& run, int lane, int64_t, IndexOf) const {
    return uint64_t(run[0][lane]);
  }
};

// Ordering<T>, on vectors.
template <class V>
struct Keys {
  static constexpr bool kExact = kIsInteger<Lane<V>>;
  bool absolute;
  Integers<V> kept{}, flipped{};

  template <class T>
  CKPY_INLINE explicit Keys(Ordering<T> order) : absolute(order.absolute) {
    if constexpr (kExact) {
      if (order.reversed) flipped = ~flipped;
    } else {
      kept = kept_bits<V>(absolute);
      if (order.reversed) flipped = sign_bits<V>();
    }
  }
  CKPY_INLINE V key(V x) const {
    if constexpr (kExact) {
      return absolute ? wrapping_abs_lanes(x) : value(x);
    } else {
      return with_bits(x, kept, flipped);
    }
  }
  CKPY_INLINE V value(V key) const { return V(Integers<V>(key) ^ flipped); }
};

template <class X, class T, int kWidth>
struct ExtremeRuns : RunsOf<Extreme<T>, T, kWidth, 1> {
  using V = Register<T, kWidth>;
  using Run = Fields<V, 1>;
  static constexpr bool kWritesVectors = true;
  Keys<V> keys{this->combiner.order};

  using ExtremeRuns::RunsOf::RunsOf;
  template <class OfState>
  CKPY_INLINE Run open(OfState, V first) const {
    return {keys.key(first)};
  }
  CKPY_INLINE void add(Run& run, V x, Integers<V>) const { run = join(run, {keys.key(x)}); }
  CKPY_INLINE Run join(const Run& a, const Run& b) const {
    return {b[0] == b[0] ? larger_lanes(b[0], a[0]) : b[0]};
  }
  template <class IndexOf>
  CKPY_INLINE T close(const Run& run, int lane, int64_t, IndexOf) const {
    return run[0][lane];
  }
  CKPY_INLINE bool can_write(const Args& args) const { return takes_plain_result<X>(args); }
  CKPY_INLINE void write(const Args& args, int64_t channel, const Run& run, int count) const {
    write_array<X>(args, CKPY_Y, channel, keys.value(run[0]), count);
  }
};

// Bytes are compared as i32, which gives them twice the lanes.
template <class X, class T>
using IndexedKey = std::conditional_t<sizeof(X) == 1, i32, T>;

template <class X, class T, int kWidth>
struct IndexedRuns : RunsOf<Indexed<T>, IndexedKey<X, T>, kWidth, 2> {
  using V = Register<IndexedKey<X, T>, kWidth>;
  using Run = Fields<V, 2>;
  using Slots = Integers<V>;
  enum { kKey, kSlot };
  static constexpr bool kTakesRowsInOrder = true;
  static constexpr bool kWritesVectors = !kIsInteger<X>;
  Keys<V> keys{this->combiner.order};

  using IndexedRuns::RunsOf::RunsOf;
  template <class OfState>
  CKPY_INLINE Run open(OfState, V first) const {
    return {keys.key(first), V{}};
  }
  // `yes` where the challenger beats the holder, as in Indexed::beats.
  CKPY_INLINE Run if_beats(V challenger, V holder, const Run& yes, const Run& no) const {
    const V must_be_number = this->combiner.omit_nan ? challenger : holder;
    const auto wins = beating_lanes(challenger, holder, must_be_number);
    return {choose(wins, yes[kKey], no[kKey]), choose(wins, yes[kSlot], no[kSlot])};
  }
  CKPY_INLINE void add(Run& run, V x, Slots slots) const {
    const V key = keys.key(x);
    run = if_beats(key, run[kKey], {key, V(slots)}, run);
  }
  CKPY_INLINE Run join(const Run& a, const Run& b) const {
    const Slots in_a = Slots(a[kSlot]), in_b = Slots(b[kSlot]);
    const Run tie = {in_a < in_b ? a[kKey] : b[kKey], V(in_a < in_b ? in_a : in_b)};
    return if_beats(a[kKey], b[kKey], a, if_beats(b[kKey], a[kKey], b, tie));
  }
  template <class IndexOf>
  CKPY_INLINE typename Indexed<T>::State close(const Run& run, int lane, int64_t,
                                               IndexOf index_of) const {
    return {run[kKey][lane], index_of(Slots(run[kSlot])[lane])};
  }
  CKPY_INLINE bool can_write(const Args& args) const {
    return takes_plain_result<X>(args) &&
           (!args.has(CKPY_INDICES) || is_array_of<i64>(args, CKPY_INDICES));
  }
  CKPY_INLINE void write(const Args& args, int64_t channel, const Run& run, int count) const {
    write_array<X>(args, CKPY_Y, channel, keys.value(run[kKey]), count);
    if (!args.has(CKPY_INDICES)) return;
    Slots slots = Slots(run[kSlot]);
    if (this->combiner.omit_nan) slots = run[kKey] == run[kKey] ? slots : ~Slots{};
    // An index may be wider than a lane, so they go a register at a time.
    using Wide = Register<i64, kLanes<V>>;
    const Lane<Slots>* lanes = reinterpret_cast<const Lane<Slots>*>(&slots);
    CKPY_UNROLL
    for (int done = 0; done < kLanes<V>; done += kLanes<Wide>) {
      if (done >= count) break;
      write_array<i64>(args, CKPY_INDICES, channel + done, load<Lane<Slots>, Wide>(lanes + done),
                       smaller(count - done, kLanes<Wide>));
    }
  }
};

template <class X, class T, int kWidth>
struct MomentsRuns : RunsOf<Moments<f64>, T, kWidth, 3> {
  using V = Register<T, kWidth>;
  using Run = Fields<V, 3>;
  enum { kShift, kSum, kSquares };
  static constexpr int kFirstSum = kSum;
  static constexpr bool kCenters = true;
  static constexpr bool kWritesVectors = true;

  using MomentsRuns::RunsOf::RunsOf;
  template <class OfState>
  CKPY_INLINE Run open(OfState, V center) const {
    return {center, V{}, V{}};
  }
  CKPY_INLINE void add(Run& run, V x, Integers<V>) const {
    const V distance = x - run[kShift];
    run[kSum] += distance;
    run[kSquares] = multiply_add(distance, distance, run[kSquares]);
  }
  CKPY_INLINE Run join(const Run& a, const Run& b) const {
    return {a[kShift], a[kSum] + b[kSum], a[kSquares] + b[kSquares]};
  }
  template <class IndexOf>
  CKPY_INLINE MomentState<f64> close(const Run& run, int lane, int64_t count, IndexOf) const {
    const f64 sum = run[kSum][lane], step = sum * (1 / f64(count));
    return {f64(count), run[kShift][lane] + step, run[kSquares][lane] - sum * step};
  }
  CKPY_INLINE bool can_write(const Args& args) const {
    return is_array_of<T>(args, CKPY_MEAN) && is_array_of<T>(args, CKPY_VAR);
  }
  CKPY_INLINE void write(const Args& args, int64_t channel, const Run& run, int count) const {
    const V step = run[kSum] / T(args.count), squares = run[kSquares] - run[kSum] * step;
    const T divisor = T(args.count - args.option[CKPY_UNBIASED]);
    write_array<T>(args, CKPY_MEAN, channel, run[kShift] + step, count);
    write_array<T>(args, CKPY_VAR, channel, (squares < 0 ? V{} : squares) / divisor, count);
  }
};

}  // namespace ckpy::cpu

// The combiners that every reduction comes down to, batchnorm's statistics included.
//
// A combiner takes values in short *runs*, which are cheap per value and too short to lose
// accuracy, and folds each run into a *state*, which may be costly and merges with others:
//
//   Run run = combiner.open(state, first_value, seen);  // `seen` values are in the state
//   combiner.add(run, value, slot);                     // for each value, the first included
//   combiner.close(state, run, seen, added, index_of);  // index_of(slot): a reduction index
//
// `finish` then writes one channel's results from the merge of all its states.
#pragma once

#include "common/launch.hpp"

namespace ckpy {

template <class Real>
CKPY_INLINE void write_result(const Args& args, const Offsets& at, Real result) {
  result *= Real(args.scalar[CKPY_ALPHA]);
  const Real beta = Real(args.scalar[CKPY_BETA]);
  if (beta != 0) result += beta * args.read<Real>(CKPY_Y, at);
  args.write(CKPY_Y, at, result);
}

CKPY_INLINE void write_result(const Args& args, const Offsets& at, int64_t result) {
  store_integer(args.data[CKPY_Y] + at.of[CKPY_Y], args.dtype[CKPY_Y], result);
}

CKPY_INLINE int64_t wrapping_abs(int64_t x) { return x < 0 ? int64_t(0 - uint64_t(x)) : x; }

// For combiners whose run is no cheaper than their state.
template <class Combiner, class Value, class State>
struct RunIsState {
  using Run = State;
  template <class Count>
  CKPY_INLINE Run open(const State& state, Value, Count) const {
    return state;
  }
  template <class Count, class IndexOf>
  CKPY_INLINE void close(State& state, const Run& run, Count, Count, IndexOf) const {
    state = run;
  }
};

// sum, mean and norm1.
template <class T>
struct Sum {
  using Value = T;
  using State = double;
  using Run = T;
  bool absolute;

  CKPY_INLINE explicit Sum(const Args& args)
      : absolute(args.option[CKPY_REDUCTION] == CKPY_NORM1) {}
  CKPY_INLINE static State empty() { return 0; }
  CKPY_INLINE State merge(State a, State b) const { return a + b; }
  template <class Count>
  CKPY_INLINE Run open(State, T, Count) const {
    return 0;
  }
  CKPY_INLINE void add(Run& run, T x, int) const { run += absolute ? fabs(x) : x; }
  template <class Count, class IndexOf>
  CKPY_INLINE void close(State& state, Run run, Count, Count, IndexOf) const {
    state += run;
  }
  CKPY_INLINE void finish(const Args& args, const Offsets& at, State sum) const {
    if (args.option[CKPY_REDUCTION] == CKPY_AVERAGE) sum /= double(args.count);
    write_result(args, at, sum);
  }
};

struct CountedSum {
  double sum;
  int64_t count;
};

// sum, mean and norm1 that omit NaN.
template <class T>
struct NanSum : RunIsState<NanSum<T>, T, CountedSum> {
  using Value = T;
  using State = CountedSum;
  bool absolute;

  CKPY_INLINE explicit NanSum(const Args& args)
      : absolute(args.option[CKPY_REDUCTION] == CKPY_NORM1) {}
  CKPY_INLINE static State empty() { return {0, 0}; }
  CKPY_INLINE State merge(State a, State b) const { return {a.sum + b.sum, a.count + b.count}; }
  CKPY_INLINE void add(State& run, T x, int) const {
    run.sum += x != x ? T(0) : absolute ? fabs(x) : x;
    run.count += x == x;
  }
  CKPY_INLINE void finish(const Args& args, const Offsets& at, State state) const {
    if (args.option[CKPY_REDUCTION] == CKPY_AVERAGE) state.sum /= double(state.count);
    write_result(args, at, state.sum);
  }
};

template <class T>
struct Product : RunIsState<Product<T>, T, double> {
  using Value = T;
  using State = double;
  bool omit_nan;

  CKPY_INLINE explicit Product(const Args& args) : omit_nan(args.option[CKPY_OMIT_NAN]) {}
  CKPY_INLINE static State empty() { return 1; }
  CKPY_INLINE State merge(State a, State b) const { return a * b; }
  CKPY_INLINE void add(State& run, T x, int) const { run *= omit_nan && x != x ? T(1) : x; }
  CKPY_INLINE void finish(const Args& args, const Offsets& at, State product) const {
    write_result(args, at, product);
  }
};

// A double holds the square of any narrower type. The squares of doubles need three ranges.
struct RangedSquares {
  double tiny, middle, huge;
};

// norm2 and sum_squares.
template <class T>
struct Squares : RunIsState<Squares<T>, T, RangedSquares> {
  using Value = T;
  using State = RangedSquares;
  static constexpr double kLimit = 0x1p480, kRescale = 0x1p600;
  bool omit_nan;

  CKPY_INLINE explicit Squares(const Args& args) : omit_nan(args.option[CKPY_OMIT_NAN]) {}
  CKPY_INLINE static State empty() { return {0, 0, 0}; }
  CKPY_INLINE State merge(State a, State b) const {
    return {a.tiny + b.tiny, a.middle + b.middle, a.huge + b.huge};
  }
  CKPY_INLINE void add(State& run, T x, int) const {
    const double size = omit_nan && x != x ? T(0) : fabs(x);
    const bool is_huge = kSame<T, double> && size > kLimit;
    const bool is_tiny = kSame<T, double> && size < 1 / kLimit;
    const double scaled = size * (is_huge ? 1 / kRescale : is_tiny ? kRescale : 1.0);
    const double square = scaled * scaled;
    if constexpr (kSame<T, double>) {
      run.huge += is_huge ? square : 0.0;
      run.tiny += is_tiny ? square : 0.0;
    }
    run.middle += is_huge || is_tiny ? 0.0 : square;
  }
  CKPY_INLINE void finish(const Args& args, const Offsets& at, State state) const {
    double sum = state.tiny, unit = 1 / kRescale;
    if (state.huge != 0) {
      sum = state.huge + state.middle / kRescale / kRescale, unit = kRescale;
    } else if (state.middle != 0) {
      sum = state.middle + state.tiny / kRescale / kRescale, unit = 1;
    }
    const bool root = args.option[CKPY_REDUCTION] == CKPY_NORM2;
    write_result(args, at, root ? sqrt(sum) * unit : sum * unit * unit);
  }
};

// Integer sum, norm1, sum_squares and prod, modulo 2^64.
template <class T>
struct Wrapping : RunIsState<Wrapping<T>, T, uint64_t> {
  using Value = T;
  using State = uint64_t;
  int reduction;

  CKPY_INLINE explicit Wrapping(const Args& args) : reduction(args.option[CKPY_REDUCTION]) {}
  CKPY_INLINE State empty() const { return reduction == CKPY_PROD; }
  CKPY_INLINE State merge(State a, State b) const { return reduction == CKPY_PROD ? a * b : a + b; }
  CKPY_INLINE void add(State& run, T x, int) const {
    const State term = State(reduction == CKPY_NORM1 ? wrapping_abs(x) : x);
    run = merge(run, reduction == CKPY_SUM_SQUARES ? term * term : term);
  }
  CKPY_INLINE void finish(const Args& args, const Offsets& at, State state) const {
    write_result(args, at, int64_t(state));
  }
};

// Turns min and absmax into a max over keys.
template <class T>
struct Ordering {
  bool absolute, reversed;

  CKPY_INLINE explicit Ordering(const Args& args)
      : absolute(args.option[CKPY_REDUCTION] == CKPY_ABSMAX),
        reversed(args.option[CKPY_REDUCTION] == CKPY_MIN) {}

  CKPY_INLINE T key(T x) const {
    if constexpr (kSame<T, float>) {  // one logic instruction
      const uint32_t kept_bits = absolute ? 0x7fffffffu : ~0u, flipped = uint32_t(reversed) << 31;
      return bit_cast<float>((bit_cast<uint32_t>(x) & kept_bits) ^ flipped);
    } else if constexpr (kIsInteger<T>) {
      return absolute ? wrapping_abs(x) : value(x);
    } else {
      return absolute ? fabs(x) : value(x);
    }
  }

  CKPY_INLINE T value(T key) const {
    if constexpr (kIsInteger<T>) {
      return reversed ? ~key : key;
    } else {
      return reversed ? -key : key;
    }
  }

  // The result of an empty reduction.
  CKPY_INLINE T identity(int dtype) const {
    if (absolute) return 0;
    if constexpr (kIsInteger<T>) {
      if (dtype == CKPY_BOOL) return reversed;
      if (dtype == CKPY_U8) return reversed ? 255 : 0;
      return value(dtype == CKPY_I8 ? INT8_MIN : dtype == CKPY_I32 ? INT32_MIN : INT64_MIN);
    } else {
      return value(-infinity<T>());
    }
  }
};

template <class T>
CKPY_INLINE T max_or_nan(T a, T b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (kSame<T, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return b > a || b != b ? b : a;
}

// min, max and absmax of floats that propagate NaN.
template <class T>
struct Extreme : RunIsState<Extreme<T>, T, T> {
  using Value = T;
  using State = T;
  Ordering<T> order;

  CKPY_INLINE explicit Extreme(const Args& args) : order(args) {}
  CKPY_INLINE State empty() const { return order.absolute ? T(0) : -infinity<T>(); }
  CKPY_INLINE State merge(State a, State b) const { return max_or_nan(a, b); }
  CKPY_INLINE void add(State& run, T x, int) const { run = max_or_nan(run, order.key(x)); }
  CKPY_INLINE void finish(const Args& args, const Offsets& at, State key) const {
    write_result(args, at, double(order.value(key)));
  }
};

// min, max and absmax with the first index. It also serves integers, and omitting NaN.
template <class T>
struct Indexed {
  using Value = T;
  struct State {
    T key;
    int64_t index;  // negative while empty
  };
  struct Run {
    T key;
    int slot;
  };
  Ordering<T> order;
  bool omit_nan;

  CKPY_INLINE explicit Indexed(const Args& args)
      : order(args), omit_nan(args.option[CKPY_OMIT_NAN]) {}
  CKPY_INLINE static State empty() { return {0, -1}; }

  // NaN ranks above every number when it propagates, and below when it is omitted.
  CKPY_INLINE bool beats(T challenger, T holder) const {
    const T must_be_number = omit_nan ? challenger : holder;
    return !(challenger <= holder) & (must_be_number == must_be_number);
  }
  CKPY_INLINE State merge(State a, State b) const {
    const bool wins = b.index < a.index ? !beats(a.key, b.key) : beats(b.key, a.key);
    const bool take = a.index < 0 || (b.index >= 0 && wins);
    return {take ? b.key : a.key, take ? b.index : a.index};
  }
  template <class Count>
  CKPY_INLINE Run open(const State&, T first, Count) const {
    return {order.key(first), 0};
  }
  CKPY_INLINE void add(Run& run, T x, int slot) const {
    const T key = order.key(x);
    const bool take = beats(key, run.key);
    run = {take ? key : run.key, take ? slot : run.slot};
  }
  // A state takes its runs in rising order of index.
  template <class Count, class IndexOf>
  CKPY_INLINE void close(State& state, Run run, Count seen, Count, IndexOf index_of) const {
    if (seen == 0 || beats(run.key, state.key)) state = {run.key, index_of(run.slot)};
  }
  CKPY_INLINE void finish(const Args& args, const Offsets& at, State state) const {
    const T result = state.index < 0 ? order.identity(args.dtype[CKPY_X]) : order.value(state.key);
    if constexpr (kIsInteger<T>) {
      write_result(args, at, result);
    } else {
      write_result(args, at, double(result));
    }
    if (!args.has(CKPY_INDICES)) return;
    const int64_t index = omit_nan && result != result ? -1 : state.index;
    store_element(args.data[CKPY_INDICES] + at.of[CKPY_INDICES], index);
  }
};

template <class T>
struct MomentState {
  T count, mean, squares;  // `squares` sums the squared distances from the mean

  CKPY_INLINE T variance(T divisor) const { return (squares < 0 ? T(0) : squares) / divisor; }
};

// Mean and variance. A run sums about the mean so far, or about its own first value, so nothing
// large is ever subtracted from something large, and a constant channel comes out exact.
template <class T>
struct Moments {
  using Value = T;
  using State = MomentState<T>;
  struct Run {
    T shift, sum, squares;
  };

  CKPY_INLINE explicit Moments(const Args&) {}
  CKPY_INLINE static State empty() { return {0, 0, 0}; }

  // Chan's formula.
  CKPY_INLINE static State merge(State a, State b) {
    const T count = a.count + b.count;
    const bool both = a.count != 0 && b.count != 0;
    const T distance = both ? b.mean - a.mean : T(0);
    const T step = distance * (b.count * quick_reciprocal(both ? count : T(1)));
    return {count, (a.count != 0 ? a.mean : b.mean) + step,
            a.squares + b.squares + distance * step * a.count};
  }
  template <class Count>
  CKPY_INLINE static Run open(const State& state, T first, Count seen) {
    return {seen == 0 ? first : state.mean, 0, 0};
  }
  CKPY_INLINE static void add(Run& run, T x, int) {
    const T distance = x - run.shift;
    run.sum += distance;
    run.squares += distance * distance;
  }
  template <class Count, class IndexOf>
  CKPY_INLINE static void close(State& state, Run run, Count seen, Count added, IndexOf) {
    const T count = T(seen + added), step = run.sum * quick_reciprocal(count);
    state = {count, run.shift + step, state.squares + (run.squares - run.sum * step)};
  }
  CKPY_INLINE static void finish(const Args& args, const Offsets& at, State state) {
    const T divisor = T(larger<int64_t>(args.count - args.option[CKPY_UNBIASED], 0));
    args.write(CKPY_MEAN, at, args.count == 0 ? not_a_number<T>() : state.mean);
    args.write(CKPY_VAR, at, state.variance(divisor));
  }
};

}  // namespace ckpy

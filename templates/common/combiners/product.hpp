// The product of floats. Its exponent is kept apart, so no order of the factors can overflow.
#pragma once

#include "common/combiners/combiner.hpp"

namespace ckpy {

// The mantissa is 0, infinite, NaN, or else from 2 to 4 in size.
struct ScaledProduct {
  double mantissa;
  int64_t exponent;
};

template <class T>
struct Product : CombinerOf<Product<T>, T, ScaledProduct, 2> {
  static_assert(kSame<T, f64>);
  using Base = typename Product::CombinerOf;
  using Base::Base;
  using State = ScaledProduct;
  template <class V>
  using Run = Fields<V, 2>;
  enum { kMantissa, kExponent };
  static constexpr uint32_t kSummed = 0;
  static constexpr bool kMayFail = true, kWantsFours = true;
  static constexpr T kNeutral = 1;

  CKPY_INLINE State empty() const { return {2, -1}; }
  CKPY_INLINE State merge(State a, State b) const {
    const double product = a.mantissa * b.mantissa;
    const bool carries = fabs(product) >= 8;
    return {product * (carries ? 0.25 : 0.5), a.exponent + b.exponent + 1 + carries};
  }
  template <class V>
  CKPY_INLINE Run<V> open(V) const {
    return {broadcast<V>(2), bit_cast<V>(~Integers<V>{})};
  }
  template <class V, class Slots>
  CKPY_INLINE void add(Run<V>& run, V x, Slots) const {
    run = normalized(run[kMantissa] * this->omitting(x, 1), exponent_of(run));
  }
  // No product of a few floats leaves the range of a double.
  template <class Source, class V, class Slots>
  CKPY_INLINE void add_four(Run<V>& run, Fields<V, 4> values, Slots slots, int step) const {
    if constexpr (sizeof(Source) <= 4) {
      this->omit_all(values, 1);
      const V product = (values[0] * values[1]) * (values[2] * values[3]);
      run = normalized(run[kMantissa] * product, exponent_of(run));
    } else {
      Base::template add_four<Source>(run, values, slots, step);
    }
  }
  template <class V>
  CKPY_INLINE Run<V> join(const Run<V>& a, const Run<V>& b) const {
    return normalized(a[kMantissa] * b[kMantissa], exponent_of(a) + exponent_of(b));
  }
  template <class V>
  CKPY_INLINE auto holds(const Run<V>& run) const {
    return fabs(run[kMantissa]) < 4;
  }
  CKPY_INLINE bool is_lost(const State& state) const { return state.mantissa != state.mantissa; }
  template <class IndexOf>
  CKPY_INLINE State close(const Run<T>& run, int64_t, IndexOf) const {
    return {run[kMantissa], exponent_of(run)};
  }
  CKPY_INLINE State alone(T x) const {
    x = this->omitting(x, 1);
    if (!(fabs(x) < infinity<T>())) return {x, 0};
    const bool is_small = fabs(x) < 1;  // perhaps subnormal
    return close(normalized(is_small ? x * 0x1p64 : x, is_small ? -64 : 0), 1, nullptr);
  }
  CKPY_INLINE void finish(const Args& args, const Offsets& at, State state) const {
    this->write_result(args, at, scaled(state.mantissa, state.exponent));
  }
  template <class Out, class V>
  CKPY_INLINE void write(const Args&, Out out, const Run<V>& run) const {
    out(this->request.role, scaled(run[kMantissa], exponent_of(run)));
  }

 private:
  static constexpr int64_t kExponentBits = int64_t(0x7ff) << 52;

  template <class V>
  CKPY_INLINE static Integers<V> exponent_of(const Run<V>& run) {
    return bit_cast<Integers<V>>(run[kExponent]);
  }

  // A subnormal or infinite product comes out infinite or NaN, and then the run does not hold.
  template <class V>
  CKPY_INLINE static Run<V> normalized(V product, Integers<V> exponent) {
    const Integers<V> bits = bit_cast<Integers<V>>(product) & kExponentBits;
    const V mantissa = product * bit_cast<V>(bits ^ kExponentBits);
    exponent += bit_cast<Integers<V>>(bit_cast<Bits<V>>(bits) >> 52) - 1024;
    return {product == 0 ? product : mantissa, bit_cast<V>(exponent)};
  }

  // In two steps, since one power of two cannot span the range.
  template <class V>
  CKPY_INLINE static V scaled(V mantissa, Integers<V> exponent) {
    const Integers<V> most = broadcast<Integers<V>>(2000);
    exponent = exponent > most ? most : exponent < -most ? -most : exponent;
    const Bits<V> both = bit_cast<Bits<V>>(exponent + 2 * 1023), half = both >> 1;
    return mantissa * bit_cast<V>(half << 52) * bit_cast<V>((both - half) << 52);
  }
};

}  // namespace ckpy

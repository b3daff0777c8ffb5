// The activations of common/activations.hpp, a vector at a time. A mode with no case here goes
// through the shared definition, lane by lane.
#pragma once

#include "common/activations.hpp"
#include "cpu/simd.hpp"

namespace ckpy::cpu {

template <class V>
CKPY_INLINE V sign_of_lanes(V x) {
  return x > 0 ? broadcast<V>(1) : x < 0 ? broadcast<V>(-1) : x == 0 ? V{} : x;
}

// e^x as 2^power * (1 + fraction), for x of at most 0. NaN passes through.
template <class V>
struct Exponential {
  using T = Lane<V>;
  using Bits = Like<std::make_unsigned_t<Lane<Integers<V>>>, V>;
  static constexpr bool kSingle = kSame<T, f32>;
  static constexpr int kMantissaBits = kSingle ? 23 : 52, kExponentBias = kSingle ? 127 : 1023;
  // The power is lifted by this while it is a number of its own, so that it is never subnormal.
  static constexpr int kLift = 64;
  V lifted_power, fraction;

  CKPY_INLINE explicit Exponential(V x) {
    constexpr T kUnderflows = kSingle ? -105 : -746;
    constexpr T kRounds = T(1.5) * T(1ull << kMantissaBits);  // leaves an integer in the low bits
    // ln 2 in two parts, of which the first times any such integer is exact.
    constexpr T kHigh = kSingle ? 0x1.62ep-1 : 0x1.62e42feep-1;
    constexpr T kLow = kSingle ? 0x1.0bfbe8p-15 : 0x1.a39ef35793c76p-33;
    x = larger_lanes(broadcast<V>(kUnderflows), x);
    const V rounded = multiply_add(x, broadcast<V>(T(1.4426950408889634)), broadcast<V>(kRounds));
    const V whole = rounded - kRounds;
    const V rest =
        multiply_add(whole, broadcast<V>(-kLow), multiply_add(whole, broadcast<V>(-kHigh), x));
    lifted_power = V((Bits(rounded) + (kExponentBias + kLift)) << kMantissaBits);

    constexpr int kDegree = kSingle ? 7 : 13;  // of Taylor's series, for |rest| <= ln 2 / 2
    double coefficient = 1 / (kSingle ? 5040.0 : 6227020800.0);
    V series = broadcast<V>(T(coefficient));
    CKPY_UNROLL
    for (int degree = kDegree; degree > 1; --degree) {
      series = multiply_add(series, rest, broadcast<V>(T(coefficient *= degree)));
    }
    fraction = series * rest;
  }

  CKPY_INLINE V value() const {
    return multiply_add(lifted_power, fraction, lifted_power) * T(0x1p-64);
  }

  CKPY_INLINE V minus_one() const {
    const V power = lifted_power * T(0x1p-64);
    return multiply_add(power, fraction, power - 1);
  }
};

template <class V>
CKPY_INLINE V minus_abs(V x) {
  return V(Integers<V>(x) | sign_bits<V>());
}

// ln(1 + x) for x from 0 to 1, as 2 atanh(x / (2 + x)).
template <class V>
CKPY_INLINE V log1p_of_fraction(V x) {
  const V ratio = x / (2 + x), square = ratio * ratio;
  V series{};
  CKPY_UNROLL
  for (int odd = kSame<Lane<V>, f32> ? 13 : 33; odd > 0; odd -= 2) {
    series = multiply_add(series, square, broadcast<V>(Lane<V>(2.0 / odd)));
  }
  return series * ratio;
}

template <class V>
CKPY_INLINE V sigmoid_of_lanes(V x) {
  const V small = Exponential<V>(minus_abs(x)).value();
  return (x < 0 ? small : broadcast<V>(1)) / (1 + small);
}

template <class V>
CKPY_INLINE V tanh_of_lanes(V x) {
  const V less = Exponential<V>(2 * minus_abs(x)).minus_one();
  return with_bits(less / (less + 2), ~sign_bits<V>(), Integers<V>(x) & sign_bits<V>());
}

template <class V>
CKPY_OUT_OF_LINE V activate(const Activation<Lane<V>>& activation, V x) {
  const V alpha = broadcast<V>(activation.alpha), beta = broadcast<V>(activation.beta);
  switch (activation.mode) {
    case CKPY_CLIPPED_RELU: return x > alpha ? alpha : relu(x);
    case CKPY_CLAMP: return x < alpha ? alpha : x > beta ? beta : x;
    case CKPY_LEAKY_RELU: return x > 0 ? x : alpha * x;
    case CKPY_ELU: return x > 0 ? x : alpha * Exponential<V>(minus_abs(x)).minus_one();
    case CKPY_SIGMOID: return sigmoid_of_lanes(x);
    case CKPY_TANH: return beta * tanh_of_lanes(alpha * x);
    case CKPY_SOFTPLUS: return relu(x) + log1p_of_fraction(Exponential<V>(minus_abs(x)).value());
    case CKPY_ABS: return -minus_abs(x);
    case CKPY_SILU: return x * sigmoid_of_lanes(x);
  }
  V y = x;
  CKPY_NO_UNROLL
  for (int lane = 0; lane < kLanes<V>; ++lane) y[lane] = activation(y[lane]);
  return y;
}

template <class V>
CKPY_OUT_OF_LINE V activation_gradient(const Activation<Lane<V>>& activation, V x, V dy) {
  const V alpha = broadcast<V>(activation.alpha), beta = broadcast<V>(activation.beta);
  switch (activation.mode) {
    case CKPY_CLIPPED_RELU: return x >= alpha ? V{} : relu_gradient(x, dy);
    case CKPY_CLAMP: return x < alpha ? V{} : x > beta ? V{} : dy;
    case CKPY_LEAKY_RELU: return x > 0 ? dy : alpha * dy;
    case CKPY_ELU: return x > 0 ? dy : alpha * Exponential<V>(minus_abs(x)).value() * dy;
    case CKPY_TANH: {
      const V y = tanh_of_lanes(alpha * x);
      return alpha * beta * (1 - y * y) * dy;
    }
    case CKPY_ABS: return sign_of_lanes(x) * dy;
    case CKPY_SIGMOID:
    case CKPY_SOFTPLUS:
    case CKPY_SILU: {
      const V y = sigmoid_of_lanes(x);
      if (activation.mode == CKPY_SOFTPLUS) return y * dy;
      return y * (activation.mode == CKPY_SILU ? 1 + x * (1 - y) : 1 - y) * dy;
    }
  }
  V inputs = x, results = dy;
  CKPY_NO_UNROLL
  for (int lane = 0; lane < kLanes<V>; ++lane) {
    results[lane] = activation.gradient(inputs[lane], results[lane]);
  }
  return results;
}

}  // namespace ckpy::cpu

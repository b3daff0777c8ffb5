// The arithmetic of layer and RMS norm, over scalars or SIMD vectors.
#pragma once

#include "common/combiners/moments.hpp"
#include "common/rows/geometry.hpp"

namespace ckpy::rows {

// Within two units in the last place. On a GPU each of a row's threads works it out.
template <class V>
CKPY_INLINE V inverse_root(V x) {
#if defined(__CUDA_ARCH__)
  if constexpr (kSame<V, float>) return rsqrtf(x);
#endif
  return 1 / sqrt(x);
}

// RMS norm is layer norm with a mean of 0, and so without an offset.
template <class V>
struct Statistics {
  V mean, inv_std;

  CKPY_INLINE static Statistics of(V mean, V variance, Lane<V> epsilon) {
    return {mean, inverse_root(at_least(variance, V{}) + epsilon)};
  }
  CKPY_INLINE V normalized(V x) const { return (x - mean) * inv_std; }
};

// Moments are first taken about 0, which serves ordinary rows in one pass. Where that cancels they
// are taken again, about the mean that was found; a constant row comes out exact by the third time.
constexpr int kMostAttempts = 3;

// Of the distances from some shift, their sum and the sum of their squares; `share` is 1 / count.
// Whether the variance keeps all but two bits.
template <class V>
CKPY_INLINE auto is_well_centered(V sum, V squares, Lane<V> share) {
  return (sum * share * sum <= squares * Lane<V>(0.75)) & (squares < infinity<Lane<V>>());
}

// The means over a row of w and of w * normalized, where w is scale times the gradient that
// reaches the activation's input.
template <class V>
struct Projection {
  V offset, slope;

  CKPY_INLINE V dx(V w, V normalized, V inv_std) const {
    return (w - multiply_add(normalized, slope, offset)) * inv_std;
  }
};

}  // namespace ckpy::rows

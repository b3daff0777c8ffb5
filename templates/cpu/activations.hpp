// The activations of common/activations.hpp, a vector at a time.
#pragma once

#include "common/activations.hpp"
#include "cpu/simd.hpp"

namespace ckpy::cpu {

template <class V>
CKPY_INLINE V sign_of_lanes(V x) {
  return x > 0 ? broadcast<V>(1) : x < 0 ? broadcast<V>(-1) : x == 0 ? V{} : x;
}

template <class V>
CKPY_OUT_OF_LINE V activate(const Activation<Lane<V>>& activation, V x) {
  CKPY_NO_UNROLL
  for (int lane = 0; lane < kLanes<V>; ++lane) x[lane] = activation(x[lane]);
  return x;
}

template <class V>
CKPY_OUT_OF_LINE V activation_gradient(const Activation<Lane<V>>& activation, V x, V dy) {
  CKPY_NO_UNROLL
  for (int lane = 0; lane < kLanes<V>; ++lane) dy[lane] = activation.gradient(x[lane], dy[lane]);
  return dy;
}

}  // namespace ckpy::cpu

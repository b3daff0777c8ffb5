// Activations and their derivatives. NaN passes through each, and kinks follow PyTorch.
#pragma once

#include "common/launch.hpp"

namespace ckpy {

// These two also take SIMD vectors.
template <class T>
CKPY_INLINE T relu(T x) {
  return x <= 0 ? T{} : x;
}

template <class T>
CKPY_INLINE T relu_gradient(T x, T dy) {
  return x <= 0 ? T{} : dy;
}

// Keeps 0 and NaN.
template <class T>
CKPY_INLINE T sign(T x) {
  return x > 0 ? T(1) : x < 0 ? T(-1) : x == 0 ? T(0) : x;
}

template <class T>
CKPY_INLINE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

// Any activation, chosen at run time.
template <class T>
struct Activation {
  int mode;
  T alpha, beta, gamma;

  CKPY_INLINE explicit Activation(const Args& args)
      : mode(args.option[CKPY_ACTIVATION]),
        alpha(T(args.scalar[CKPY_ACTIVATION_ALPHA])),
        beta(T(args.scalar[CKPY_ACTIVATION_BETA])),
        gamma(T(args.scalar[CKPY_ACTIVATION_GAMMA])) {}

  CKPY_INLINE T operator()(T x) const {
    switch (mode) {
      case CKPY_RELU: return relu(x);
      case CKPY_CLIPPED_RELU: return x > alpha ? alpha : relu(x);
      case CKPY_CLAMP: return x < alpha ? alpha : x > beta ? beta : x;
      case CKPY_LEAKY_RELU: return x > 0 ? x : alpha * x;
      case CKPY_ELU: return x > 0 ? x : alpha * expm1(x);
      case CKPY_SIGMOID: return sigmoid(x);
      case CKPY_TANH: return beta * tanh(alpha * x);
      case CKPY_SOFTPLUS: return relu(x) + log1p(exp(-fabs(x)));
      case CKPY_ABS: return fabs(x);
      case CKPY_POWER: return x != x ? x : pow(fma(beta, x, alpha), gamma);
      case CKPY_SILU: return x * sigmoid(x);
      default: return x;
    }
  }

  CKPY_INLINE T gradient(T x, T dy) const {
    switch (mode) {
      case CKPY_RELU: return relu_gradient(x, dy);
      case CKPY_CLIPPED_RELU: return x >= alpha ? T(0) : relu_gradient(x, dy);
      case CKPY_CLAMP: return x < alpha || x > beta ? T(0) : dy;
      case CKPY_LEAKY_RELU: return x > 0 ? dy : alpha * dy;
      case CKPY_ELU: return x > 0 ? dy : alpha * exp(x) * dy;
      case CKPY_SIGMOID: {
        const T y = sigmoid(x);
        return y * (1 - y) * dy;
      }
      case CKPY_TANH: {
        const T y = tanh(alpha * x);
        return alpha * beta * (1 - y * y) * dy;
      }
      case CKPY_SOFTPLUS: return sigmoid(x) * dy;
      case CKPY_ABS: return sign(x) * dy;
      case CKPY_POWER:
        return gamma == 0 ? T(0) : gamma * beta * pow(fma(beta, x, alpha), gamma - 1) * dy;
      case CKPY_SILU: {
        const T y = sigmoid(x);
        return y * (1 + x * (1 - y)) * dy;
      }
      default: return dy;
    }
  }
};

}  // namespace ckpy

// Batchnorm's inference pass on an NHWC tensor, from estimated statistics.
#include "example.hpp"

using namespace example;

int main() {
  const auto x = uniform(rows * channels, -2, 2);
  const auto mean = uniform(channels, -1, 1), var = uniform(channels, 0.5, 2);
  const auto scale = uniform(channels, 0.5, 1.5), bias = uniform(channels, -1, 1);
  const Buffer x_in(x), mean_in(mean), var_in(var), scale_in(scale), bias_in(bias);
  const Buffer y(x_in.bytes());

  Call call(CKPY_BATCHNORM_INFER);
  call.set_axis(-1);
  call.bind(CKPY_X, CKPY_F32, nhwc, x_in);
  call.bind(CKPY_MEAN, CKPY_F32, {channels}, mean_in);
  call.bind(CKPY_VAR, CKPY_F32, {channels}, var_in);
  call.bind(CKPY_SCALE, CKPY_F32, {channels}, scale_in);
  call.bind(CKPY_BIAS, CKPY_F32, {channels}, bias_in);
  call.bind(CKPY_Y, CKPY_F32, nhwc, y);
  check(ckpy_problem_set_scalar(call.problem(), CKPY_EPSILON, epsilon));

  call.run(call.fastest_instance());

  const bool correct = verify("y", y, [&](size_t i) {
    const size_t c = i % channels;
    return (double(x[i]) - mean[c]) / std::sqrt(var[c] + epsilon) * scale[c] + bias[c];
  });
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
}

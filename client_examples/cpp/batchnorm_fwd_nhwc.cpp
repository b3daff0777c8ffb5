// Batchnorm's training pass on an NHWC tensor, with saved and running statistics.
#include "example.hpp"

using namespace example;

int main() {
  constexpr double momentum = 0.1;
  const auto x = uniform(rows * channels, -1, 3);
  const auto scale = uniform(channels, 0.5, 1.5), bias = uniform(channels, -1, 1);
  const auto old_mean = uniform(channels, -1, 1), old_var = uniform(channels, 0.5, 2);

  const Buffer x_in(x), scale_in(scale), bias_in(bias), mean_in(old_mean), var_in(old_var);
  const size_t per_channel = channels * sizeof(float);
  const Buffer y(x_in.bytes()), mean(per_channel), inv_std(per_channel);
  const Buffer next_mean(per_channel), next_var(per_channel);

  Call call(CKPY_BATCHNORM_FORWARD);
  call.set_axis(-1);
  call.bind(CKPY_X, CKPY_F32, nhwc, x_in);
  call.bind(CKPY_SCALE, CKPY_F32, {channels}, scale_in);
  call.bind(CKPY_BIAS, CKPY_F32, {channels}, bias_in);
  call.bind(CKPY_Y, CKPY_F32, nhwc, y);
  call.bind(CKPY_MEAN, CKPY_F32, {channels}, mean);
  call.bind(CKPY_INV_STD, CKPY_F32, {channels}, inv_std);
  // The next statistics may be the previous ones. Apart, repeated runs leave the inputs alone.
  call.bind(CKPY_RUNNING_MEAN, CKPY_F32, {channels}, mean_in);
  call.bind(CKPY_RUNNING_VAR, CKPY_F32, {channels}, var_in);
  call.bind(CKPY_NEXT_RUNNING_MEAN, CKPY_F32, {channels}, next_mean);
  call.bind(CKPY_NEXT_RUNNING_VAR, CKPY_F32, {channels}, next_var);
  check(ckpy_problem_set_scalar(call.problem(), CKPY_EPSILON, epsilon));
  check(ckpy_problem_set_scalar(call.problem(), CKPY_MOMENTUM, momentum));

  call.run(call.fastest_instance());

  const Statistics batch = statistics_of(x);
  bool correct = verify("y", y, [&](size_t i) {
    const size_t c = i % channels;
    return (x[i] - batch.mean[c]) * batch.inv_std[c] * scale[c] + bias[c];
  });
  correct &= verify("mean", mean, [&](size_t c) { return batch.mean[c]; });
  correct &= verify("inv_std", inv_std, [&](size_t c) { return batch.inv_std[c]; });
  correct &= verify("running_mean", next_mean, [&](size_t c) {
    return (1 - momentum) * old_mean[c] + momentum * batch.mean[c];
  });
  correct &= verify("running_var", next_var, [&](size_t c) {
    return (1 - momentum) * old_var[c] + momentum * batch.var[c] * rows / (rows - 1);
  });
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
}

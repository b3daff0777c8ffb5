// Batchnorm's gradients on an NHWC tensor, with x in f16 and dy and dx in f32.
#include "example.hpp"

using namespace example;

// The bits of a half-precision number. Exact for the multiples of 1/256 from 1 to 8.
static uint16_t half_bits(float value) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return static_cast<uint16_t>((exponent + 14) << 10 | (static_cast<int>(fraction * 2048) - 1024));
}

int main() {
  auto x = uniform(rows * channels, 1, 5);
  std::vector<uint16_t> x_bits;
  for (float& value : x) {
    value = std::round(value * 256) / 256;
    x_bits.push_back(half_bits(value));
  }
  auto dy = uniform(x.size(), -1, 1);
  for (size_t i = 0; i < x.size(); ++i) dy[i] += x[i] / 4;  // so that neither sum is near 0
  const auto scale = uniform(channels, 0.5, 1.5);
  const Statistics batch = statistics_of(x);

  const Buffer x_in(x_bits), dy_in(dy), scale_in(scale);
  const Buffer mean(std::vector<float>(batch.mean.begin(), batch.mean.end()));
  const Buffer inv_std(std::vector<float>(batch.inv_std.begin(), batch.inv_std.end()));
  const Buffer dx(dy_in.bytes()), dscale(scale_in.bytes()), dbias(scale_in.bytes());

  Call call(CKPY_BATCHNORM_BACKWARD);
  call.set_axis(-1);
  call.bind(CKPY_X, CKPY_F16, nhwc, x_in);
  call.bind(CKPY_DY, CKPY_F32, nhwc, dy_in);
  call.bind(CKPY_SCALE, CKPY_F32, {channels}, scale_in);
  // What forward saved. Without these two, backward computes them again.
  call.bind(CKPY_MEAN, CKPY_F32, {channels}, mean);
  call.bind(CKPY_INV_STD, CKPY_F32, {channels}, inv_std);
  call.bind(CKPY_DX, CKPY_F32, nhwc, dx);
  call.bind(CKPY_DSCALE, CKPY_F32, {channels}, dscale);
  call.bind(CKPY_DBIAS, CKPY_F32, {channels}, dbias);

  call.run(call.fastest_instance());

  const auto normalised = [&](size_t i) {
    return (x[i] - batch.mean[i % channels]) * batch.inv_std[i % channels];
  };
  std::vector<double> sum_dy(channels), sum_dy_x(channels);
  for (size_t i = 0; i < x.size(); ++i) {
    sum_dy[i % channels] += dy[i];
    sum_dy_x[i % channels] += dy[i] * normalised(i);
  }
  bool correct = verify("dx", dx, [&](size_t i) {
    const size_t c = i % channels;
    return scale[c] * batch.inv_std[c] * (dy[i] - (sum_dy[c] + normalised(i) * sum_dy_x[c]) / rows);
  });
  correct &= verify("dscale", dscale, [&](size_t c) { return sum_dy_x[c]; });
  correct &= verify("dbias", dbias, [&](size_t c) { return sum_dy[c]; });
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
}

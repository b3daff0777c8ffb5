// Sums an NHWC tensor over its channels: y = alpha * sum(x) + beta * y.
#include <numeric>

#include "example.hpp"

using namespace example;

int main() {
  constexpr double alpha = 0.5, beta = 2;
  const auto x = uniform(rows * channels, -1, 2), old_y = uniform(rows, -1, 1);
  const Buffer x_in(x);
  Buffer y(old_y);

  Call call(CKPY_REDUCE);
  call.set_axis(-1);
  call.bind(CKPY_X, CKPY_F32, nhwc, x_in);
  call.bind(CKPY_Y, CKPY_F32, {nhwc[0], nhwc[1], nhwc[2]}, y);
  check(ckpy_problem_set_option(call.problem(), CKPY_REDUCTION, CKPY_SUM));
  check(ckpy_problem_set_scalar(call.problem(), CKPY_ALPHA, alpha));
  check(ckpy_problem_set_scalar(call.problem(), CKPY_BETA, beta));

  const std::string fastest = call.fastest_instance();
  y.write(old_y);  // every timed run added to it
  call.run(fastest);

  const bool correct = verify("y", y, [&](size_t row) {
    const float* first = &x[row * channels];
    return alpha * std::accumulate(first, first + channels, 0.0) + beta * old_y[row];
  });
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
}

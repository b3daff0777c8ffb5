// Searches once and saves the fastest instance's name in a file. Later runs go straight to it.
#include <algorithm>
#include <fstream>

#include "example.hpp"

using namespace example;

int main(int argc, char** argv) {
  const char* path = argc > 1 ? argv[1] : "instance.txt";
  const auto x = uniform(rows * channels, -1, 1);
  const Buffer x_in(x), y(rows * sizeof(float));

  Call call(CKPY_REDUCE);
  call.set_axis(1);
  call.bind(CKPY_X, CKPY_F32, {rows, channels}, x_in);
  call.bind(CKPY_Y, CKPY_F32, {rows}, y);
  check(ckpy_problem_set_option(call.problem(), CKPY_REDUCTION, CKPY_MAX));

  std::string name;
  if (std::ifstream saved(path); saved >> name) {
    std::printf("Read the name from %s\n", path);
  } else {
    name = call.fastest_instance();
    if (!(std::ofstream(path) << name << std::endl)) {
      std::perror(path);
      return EXIT_FAILURE;
    }
    std::printf("Saved the name in %s\n", path);
  }
  call.run(name);

  const bool correct = verify("y", y, [&](size_t row) {
    const float* first = &x[row * channels];
    return *std::max_element(first, first + channels);
  });
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
}

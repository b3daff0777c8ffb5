// Usage: driver refusals|random|threads COUNT MODULE...
#include <string>
#include <thread>

#include "driver.hpp"

// Threads share one plan, make plans of their own, and each keep their own last error.
static void work_beside_others(const ckpy_plan* shared, int thread, int count) {
  ColumnMoments moments;
  const uint16_t two_to_the_thread = 0x3c00 + (thread << 10);
  moments.x.assign(moments.x.size(), two_to_the_thread);
  std::vector<char> workspace(ckpy_plan_workspace_size(shared));
  for (int turn = 0; turn < count; ++turn) {
    const int unknown = 1000 + thread;
    ckpy_problem* problem = nullptr;
    CHECK(ckpy_problem_create(unknown, &problem) == CKPY_INVALID_ARGUMENT);
    if (turn % 4 == 0) {
      moments.mean.assign(moments.kColumns, -1);
      CHECK_OK(ckpy_plan_run(shared, moments.buffers, moments.kBufferCount, workspace.data(),
                             workspace.size(), nullptr));
      for (float mean : moments.mean) CHECK(mean == float(1 << thread));
      ++counts.ran;
    }
    CHECK(strstr(ckpy_last_error(), std::to_string(unknown).c_str()));
    try_random_problem(1'000'000 * (thread + 1) + turn);
  }
}

static void try_threads(int count) {
  ckpy_problem* problem = ColumnMoments::problem();
  ckpy_plan* shared = nullptr;
  CHECK_OK(ckpy_plan_create(problem, nullptr, &shared));
  ckpy_problem_destroy(problem);
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back(work_beside_others, shared, thread, count);
  }
  for (std::thread& thread : threads) thread.join();
  ckpy_plan_destroy(shared);
}

int main(int argc, char** argv) {
  CHECK(argc >= 3);
  for (int index = 3; index < argc; ++index) CHECK_OK(ckpy_load_module(argv[index]));
  const std::string scenario = argv[1];
  const int count = atoi(argv[2]);
  if (scenario == "refusals") try_refusals();
  if (scenario == "threads") try_threads(count);
  for (int seed = 0; scenario == "random" && seed < count; ++seed) try_random_problem(seed);
  printf("refused: %d\nranked: %d\nran: %d\n", +counts.refused, +counts.ranked, +counts.ran);
}

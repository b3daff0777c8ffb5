// What the examples share: device buffers, the search for the fastest instance, and verification.
#pragma once

#include <ckpy/ckpy.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <string>
#include <vector>

namespace example {

inline void check(ckpy_status status) {
  if (status != CKPY_SUCCESS) {
    std::fprintf(stderr, "%s: %s\n", ckpy_status_name(status), ckpy_last_error());
    std::exit(EXIT_FAILURE);
  }
}

// Memory on the library's device, which is the host's for the cpu target.
class Buffer {
 public:
  explicit Buffer(size_t bytes) : bytes_(bytes) {
    if (bytes) check(ckpy_allocate(CKPY_CURRENT_DEVICE, bytes, &address_));
  }
  template <class T>
  explicit Buffer(const std::vector<T>& values) : Buffer(values.size() * sizeof(T)) {
    write(values);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    if (address_) ckpy_free(CKPY_CURRENT_DEVICE, address_);
  }

  ckpy_address address() const { return address_; }
  size_t bytes() const { return bytes_; }

  template <class T>
  void write(const std::vector<T>& values) {
    check(ckpy_copy(CKPY_CURRENT_DEVICE, address_, values.data(), bytes_, nullptr));
  }
  template <class T>
  std::vector<T> read() const {
    std::vector<T> values(bytes_ / sizeof(T));
    check(ckpy_copy(CKPY_CURRENT_DEVICE, values.data(), address_, bytes_, nullptr));
    return values;
  }

 private:
  ckpy_address address_ = nullptr;
  size_t bytes_;
};

// A problem, together with the buffers to run it on.
class Call {
 public:
  explicit Call(ckpy_operation operation) { check(ckpy_problem_create(operation, &problem_)); }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { ckpy_problem_destroy(problem_); }

  ckpy_problem* problem() { return problem_; }

  // A row-major tensor.
  void bind(ckpy_role role, ckpy_dtype dtype, std::vector<int64_t> shape, const Buffer& buffer) {
    const auto rank = static_cast<int32_t>(shape.size());
    check(ckpy_problem_set_tensor(problem_, role, dtype, rank, shape.data(), nullptr));
    buffers_[role] = buffer.address();
  }
  void set_axis(int64_t axis) { check(ckpy_problem_set_axes(problem_, 1, &axis)); }

  // Lists the instances, skips those that refuse the problem, and times the rest.
  std::string fastest_instance() const {
    ckpy_ranking* ranking = nullptr;
    check(ckpy_ranking_create(problem_, nullptr, &ranking));
    std::printf("%d instances on %s\n", ckpy_ranking_size(ranking), ckpy_target());
    std::string fastest;
    double least_seconds = INFINITY;
    for (int32_t index = 0; index < ckpy_ranking_size(ranking); ++index) {
      const ckpy_candidate* candidate = ckpy_ranking_at(ranking, index);
      if (candidate->refusal) {
        std::printf("%28s  %s: %s\n", "skipped", candidate->name, candidate->refusal);
        continue;
      }
      const Plan plan = make_plan(candidate->name);
      const Buffer workspace(ckpy_plan_workspace_size(plan.get()));
      double seconds = 0;
      check(ckpy_plan_time(plan.get(), buffers_, CKPY_ROLE_COUNT, workspace.address(),
                           workspace.bytes(), nullptr, /*repeats=*/10, &seconds));
      std::printf("%10.4f ms %9.1f GB/s  %s%s\n", seconds * 1e3,
                  ckpy_plan_bytes_moved(plan.get()) / seconds / 1e9, candidate->name,
                  candidate->is_default ? " (the heuristic's pick)" : "");
      if (seconds < least_seconds) {
        least_seconds = seconds;
        fastest = candidate->name;
      }
    }
    ckpy_ranking_destroy(ranking);
    return fastest;
  }

  void run(const std::string& instance) const {
    const Plan plan = make_plan(instance.c_str());
    const Buffer workspace(ckpy_plan_workspace_size(plan.get()));
    std::printf("Running %s\n", ckpy_plan_instance(plan.get()));
    check(ckpy_plan_run(plan.get(), buffers_, CKPY_ROLE_COUNT, workspace.address(),
                        workspace.bytes(), nullptr));
    check(ckpy_synchronize(CKPY_CURRENT_DEVICE, nullptr));
  }

 private:
  using Plan = std::unique_ptr<ckpy_plan, decltype(&ckpy_plan_destroy)>;

  Plan make_plan(const char* instance) const {
    ckpy_plan* plan = nullptr;
    check(ckpy_plan_create(problem_, instance, &plan));
    return {plan, ckpy_plan_destroy};
  }

  ckpy_problem* problem_ = nullptr;
  ckpy_address buffers_[CKPY_ROLE_COUNT] = {};
};

// Composable Kernel's example shape, as N, H, W and C.
inline const std::vector<int64_t> nhwc = {16, 8, 128, 256};
constexpr int64_t rows = 16 * 8 * 128;
constexpr int64_t channels = 256;
constexpr double epsilon = 1e-5;

inline std::mt19937 generator;

inline std::vector<float> uniform(size_t count, float low, float high) {
  std::vector<float> values(count);
  for (float& value : values) value = low + (high - low) * (generator() / 0x1p32f);
  return values;
}

struct Statistics {
  std::vector<double> mean, var, inv_std;
};

// Of each channel of an NHWC tensor, in double precision.
inline Statistics statistics_of(const std::vector<float>& x) {
  const std::vector<double> zeros(channels);
  Statistics result{zeros, zeros, zeros};
  for (size_t i = 0; i < x.size(); ++i) result.mean[i % channels] += double(x[i]) / rows;
  for (size_t i = 0; i < x.size(); ++i) {
    const double deviation = x[i] - result.mean[i % channels];
    result.var[i % channels] += deviation * deviation / rows;
  }
  for (int64_t c = 0; c < channels; ++c) result.inv_std[c] = 1 / std::sqrt(result.var[c] + epsilon);
  return result;
}

// Compares an f32 buffer with expected(index), and says how it went.
template <class Expected>
bool verify(const char* name, const Buffer& buffer, Expected expected) {
  const std::vector<float> values = buffer.read<float>();
  for (size_t i = 0; i < values.size(); ++i) {
    const double right = expected(i);
    if (!(std::abs(values[i] - right) <= 1e-4 * (1 + std::abs(right)))) {
      std::printf("%s is WRONG: element %zu is %g, not %g\n", name, i, values[i], right);
      return false;
    }
  }
  std::printf("%s is correct\n", name);
  return true;
}

}  // namespace example

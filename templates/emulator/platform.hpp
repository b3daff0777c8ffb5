// The platform layer for the emulator, which runs each GPU thread as a fiber of the calling thread.
#pragma once

#define CKPY_DEVICE inline
#define CKPY_KERNEL(block, per_unit) void
#define CKPY_PARAMS(Type) const Type&

namespace ckpy {

int thread_index();
int block_index();
int block_size();
int block_count();
char* shared_memory();
inline void await_earlier_kernels() {}
void block_sync();
void grid_sync();
void arrive_and_wait(uint32_t* counter, uint32_t arrivals);
void commit_copies();

namespace emulator {
constexpr int kMaxShuffleBytes = 192;
void shuffle_down(void* value, int bytes, int distance);
// A copy lands only when it is waited for, so a missing wait shows.
void queue_copy(void* to, const void* from, int bytes);
void land_copies(int pending_groups);
Failure run(const Grid& grid, void (*body)(const void*), const void* context);
}  // namespace emulator

template <class Params>
CKPY_DEVICE const Params& in_place(const Params& params) {
  return params;
}

template <class T>
T shuffle_down(T value, int distance) {
  static_assert(sizeof(T) <= emulator::kMaxShuffleBytes);
  emulator::shuffle_down(&value, sizeof(T), distance);
  return value;
}

template <class T>
T shuffle_from_first(T value, int width) {
  return shuffle_down(value, -(thread_index() % width));
}

template <int kCount>
Words<kCount> load_last(const Words<kCount>* address) {
  return *address;
}

template <int kCount>
void store_streaming(Words<kCount>* address, Words<kCount> words) {
  *address = words;
}

// It reads, so that the sanitizers check the address.
inline void prefetch(const volatile char* address) { [[maybe_unused]] const char byte = *address; }

// Each wave size tests one way.
constexpr bool kCopiesAreAsync = kWave == 32;

struct CopyPolicy {
  explicit CopyPolicy(bool) {}
};

template <int kCount>
void copy_async(Words<kCount>* shared, const Words<kCount>* global, CopyPolicy) {
  emulator::queue_copy(shared, global, sizeof(*global));
}

template <int kPending>
void wait_for_copies() {
  emulator::land_copies(kPending);
}

template <class Params>
Failure allow_shared_memory(void (*)(const Params&)) {
  return nullptr;
}

template <class Params>
Failure launch_kernel(void (*kernel)(const Params&), const Grid& grid, const Params& params) {
  const auto body = [&] { kernel(params); };
  return emulator::run(
      grid, [](const void* context) { (*static_cast<decltype(body)*>(context))(); }, &body);
}

}  // namespace ckpy

// Runs a grid on the calling thread. Fibers take turns at barriers, so the emulator finds wrong
// indices, missing waits and deadlocks, but says nothing about memory ordering.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "emulator/context.hpp"
#include "emulator/device.hpp"
#include "gpu/platform.hpp"

namespace ckpy::emulator {
namespace {

// Not a multiple of the page size, so that the stacks' tops fall in different cache sets.
constexpr size_t kStackBytes = 128 * 1024 + 320;
constexpr unsigned kMaxCopies = 256, kMaxGroups = 64;

struct Barrier {
  int arrived;
  uint32_t generation;
};

struct Wave {
  Barrier barrier;
  char lanes[2][kWave][kMaxShuffleBytes];  // a lane may post again before the last has read
};

struct Block {
  int index;
  char* shared;
  Barrier barrier;
  Wave waves[1024 / kWave];
};

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct CopyQueue {
  unsigned group_ends[kMaxGroups];
  Copy copies[kMaxCopies];
};

struct Fiber {
  Context context;
  Block* block;
  int thread;
  bool finished;
  // It sleeps until *awaited reaches `threshold`.
  const uint32_t* awaited;
  uint32_t threshold;
  unsigned queued, landed, groups;
  CopyQueue* queue;
};

struct Machine {
  const Grid* grid;
  void (*body)(const void*);
  const void* context;
  Context scheduler;
  Fiber* current;
  Barrier barrier;
  Failure fault;
};

thread_local Machine machine;

void sleep_until(const uint32_t* value, uint32_t threshold) {
  Fiber& fiber = *machine.current;
  fiber.awaited = value;
  fiber.threshold = threshold;
  emulator_switch(&fiber.context, &machine.scheduler);
}

// The last to arrive sleeps too, so that it gets no head start that could hide a race.
void meet(Barrier& barrier, int parties) {
  const uint32_t next = barrier.generation + 1;
  if (++barrier.arrived == parties) barrier = {0, next};
  sleep_until(&barrier.generation, next);
}

void fiber_main() {
  machine.body(machine.context);
  machine.current->finished = true;
  sleep_until(nullptr, 0);
}

// Memory that is only paid for where it is touched. It outlives a launch, since the page faults
// would take longer than a small kernel does.
template <class T>
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena() { release(); }

  // Null if the host has no memory.
  T* reserve(size_t count) {
    if (count * sizeof(T) > bytes_) {
      release();
      const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
      base_ = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, flags, -1, 0);
      if (base_ == MAP_FAILED) return nullptr;
      bytes_ = count * sizeof(T);
    }
    return static_cast<T*>(base_);
  }

 private:
  void release() {
    if (bytes_ > 0) munmap(base_, bytes_);
    bytes_ = 0;
  }

  void* base_ = nullptr;
  size_t bytes_ = 0;
};

template <class T>
T* reserve(size_t count) {
  thread_local Arena<T> arena;
  return arena.reserve(count);
}

void run_fibers(Fiber* fibers, int count) {
  for (int running = count; running > 0 && !machine.fault;) {
    bool progressed = false;
    for (Fiber* fiber = fibers; fiber < fibers + count; ++fiber) {
      if (fiber->finished || (fiber->awaited && *fiber->awaited < fiber->threshold)) continue;
      machine.current = fiber;
      emulator_switch(&machine.scheduler, &fiber->context);
      running -= fiber->finished;
      progressed = true;
    }
    if (!progressed) machine.fault = "deadlock: some threads wait at a barrier that others miss";
  }
}

Failure check(const Grid& grid) {
  if (grid.blocks < 1 || grid.threads % kWave != 0 || grid.threads > 1024) return "invalid grid";
  if (grid.shared_bytes > kSharedBytesPerBlock) return "too much shared memory";
  const int per_unit = ceil_div(grid.blocks, kUnits);
  if (grid.cooperative && (per_unit > kThreadsPerUnit / grid.threads ||
                           per_unit * grid.shared_bytes > kSharedBytesPerUnit)) {
    return "too many blocks for a cooperative launch";
  }
  return nullptr;
}

}  // namespace

Failure run(const Grid& grid, void (*body)(const void*), const void* context) {
  if (Failure failure = check(grid)) return failure;
  const int resident = grid.cooperative ? grid.blocks : 1, count = resident * grid.threads;
  char* stacks = reserve<char>(count * kStackBytes);
  CopyQueue* queues = reserve<CopyQueue>(count);
  Fiber* fibers = reserve<Fiber>(count);
  Block* blocks = reserve<Block>(resident);
  if (!stacks || !queues || !fibers || !blocks) return "the host is out of memory";
  memset(blocks, 0, resident * sizeof(Block));

  machine = {&grid, body, context, {}, nullptr, {}, nullptr};
  // From the heap and of the exact size, so that a sanitizer sees an overrun.
  for (Block* block = blocks; block < blocks + resident; ++block) {
    block->shared = static_cast<char*>(malloc(larger(grid.shared_bytes, 1)));
    if (!block->shared) machine.fault = "the host is out of memory";
  }
  for (int first = 0; first < grid.blocks && !machine.fault; first += resident) {
    for (int index = 0; index < resident; ++index) {
      blocks[index].index = first + index;
      memset(blocks[index].shared, 0xff, grid.shared_bytes);
    }
    for (int index = 0; index < count; ++index) {
      Fiber& fiber = fibers[index] = {};
      fiber.block = blocks + index / grid.threads;
      fiber.thread = index % grid.threads;
      fiber.queue = queues + index;
      fiber.context.start(stacks + index * kStackBytes, kStackBytes, fiber_main);
    }
    run_fibers(fibers, count);
  }
  for (Block* block = blocks; block < blocks + resident; ++block) free(block->shared);
  return machine.fault;
}

void shuffle_down(void* value, int bytes, int distance) {
  const Fiber& fiber = *machine.current;
  Wave& wave = fiber.block->waves[fiber.thread / kWave];
  auto& lanes = wave.lanes[wave.barrier.generation % 2];
  const int lane = fiber.thread % kWave;
  memcpy(lanes[lane], value, bytes);
  meet(wave.barrier, kWave);
  // Past the wave's end the platforms differ, so a kernel must not use what it gets.
  if (lane + distance < kWave) {
    memcpy(value, lanes[lane + distance], bytes);
  } else {
    memset(value, 0x7f, bytes);
  }
}

void queue_copy(void* to, const void* from, int bytes) {
  Fiber& fiber = *machine.current;
  if ((uintptr_t(to) | uintptr_t(from)) % bytes != 0) machine.fault = "a misaligned copy";
  if (fiber.queued - fiber.landed == kMaxCopies) machine.fault = "too many copies in flight";
  fiber.queue->copies[fiber.queued++ % kMaxCopies] = {to, from, bytes};
}

void land_copies(int pending_groups) {
  Fiber& fiber = *machine.current;
  if (fiber.groups <= unsigned(pending_groups)) return;
  const unsigned end = fiber.queue->group_ends[(fiber.groups - pending_groups - 1) % kMaxGroups];
  for (; fiber.landed < end; ++fiber.landed) {
    const Copy& copy = fiber.queue->copies[fiber.landed % kMaxCopies];
    memcpy(copy.to, copy.from, copy.bytes);
  }
  if (fiber.landed == fiber.queued) fiber.landed = fiber.queued = fiber.groups = 0;
}

}  // namespace ckpy::emulator

namespace ckpy {

using emulator::machine;

int thread_index() { return machine.current->thread; }
int block_index() { return machine.current->block->index; }
int block_size() { return machine.grid->threads; }
int block_count() { return machine.grid->blocks; }
char* shared_memory() { return machine.current->block->shared; }
void block_sync() { emulator::meet(machine.current->block->barrier, machine.grid->threads); }

void grid_sync() {
  if (!machine.grid->cooperative) machine.fault = "a grid barrier outside a cooperative launch";
  emulator::meet(machine.barrier, machine.grid->blocks * machine.grid->threads);
}

void arrive_and_wait(uint32_t* counter, uint32_t arrivals) {
  ++*counter;
  emulator::sleep_until(counter, arrivals);
}

void commit_copies() {
  emulator::Fiber& fiber = *machine.current;
  fiber.queue->group_ends[fiber.groups++ % emulator::kMaxGroups] = fiber.queued;
}

}  // namespace ckpy

// All that differs between AMD, NVIDIA and the emulator. Each defines, in namespace ckpy:
//
//   CKPY_DEVICE, CKPY_KERNEL(block, blocks_per_unit), CKPY_PARAMS(Type), in_place(parameter)
//   thread_index(), block_index(), block_size(), block_count(), shared_memory()
//   await_earlier_kernels(): before a kernel first touches memory
//   block_sync(), grid_sync(), arrive_and_wait(counter, arrivals)
//   shuffle_down(value, distance), shuffle_from_first(value, width): the whole wave calls them
//   load_last(address), store_streaming(address, words): for data that is not read again soon
//   prefetch(address): to the second cache, where there is a way
//   CopyPolicy, copy_async(shared, global, policy), commit_copies(), wait_for_copies<pending>()
//   kCopiesAreAsync: whether several copies in a row are in flight together
//   allow_shared_memory(kernel), launch_kernel(kernel, grid, params)
#pragma once

#include "common/launch.hpp"

namespace ckpy {

constexpr int kWave = CKPY_WAVE_SIZE;

template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t word[kCount];
};

struct Grid {
  int blocks, threads, shared_bytes;
  void* stream;
  bool cooperative = false;  // all blocks are resident at once, and may wait for one another
};

}  // namespace ckpy

#if defined(__CUDACC__)
#include "gpu/platform_nvidia.hpp"
#elif defined(__HIP__)
#include "gpu/platform_amd.hpp"
#else
#include "emulator/platform.hpp"
#endif

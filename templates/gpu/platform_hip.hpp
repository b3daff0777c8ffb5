// What AMD and NVIDIA have in common.
#pragma once

#include "gpu/hip_api.hpp"

#define CKPY_DEVICE __device__ __forceinline__

namespace ckpy {

CKPY_DEVICE int thread_index() { return threadIdx.x; }
CKPY_DEVICE int block_index() { return blockIdx.x; }
CKPY_DEVICE int block_count() { return gridDim.x; }

CKPY_DEVICE char* shared_memory() {
  extern __shared__ Words<4> dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

CKPY_DEVICE uint32_t shuffle_word_down(uint32_t word, int distance);

template <class T>
CKPY_DEVICE T shuffle_down(const T& value, int distance) {
  struct Parts {
    uint32_t word[sizeof(T) / 4];
  };
  Parts parts = bit_cast<Parts>(value);
  CKPY_UNROLL
  for (uint32_t& word : parts.word) word = shuffle_word_down(word, distance);
  return bit_cast<T>(parts);
}

inline Failure check_cooperative_launch(hipStream_t stream);

template <class Params>
Failure launch_kernel(void (*kernel)(Params), const Grid& grid, const Params& params) {
  void* arguments[] = {const_cast<Params*>(&params)};
  const void* entry = reinterpret_cast<const void*>(kernel);
  const dim3 blocks(grid.blocks), threads(grid.threads);
  const hipStream_t stream = static_cast<hipStream_t>(grid.stream);
  if (!grid.cooperative) {
    return failure_of(hipLaunchKernel(entry, blocks, threads, arguments, grid.shared_bytes, stream));
  }
  if (Failure failure = check_cooperative_launch(stream)) return failure;
  return failure_of(
      hipLaunchCooperativeKernel(entry, blocks, threads, arguments, grid.shared_bytes, stream));
}

}  // namespace ckpy

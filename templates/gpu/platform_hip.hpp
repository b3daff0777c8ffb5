// What AMD and NVIDIA have in common.
#pragma once

#include "gpu/hip_api.hpp"

#define CKPY_DEVICE __device__ __forceinline__

namespace ckpy {

CKPY_DEVICE int thread_index() { return threadIdx.x; }
CKPY_DEVICE int block_index() { return blockIdx.x; }
CKPY_DEVICE int block_size() { return blockDim.x; }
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

}  // namespace ckpy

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
CKPY_DEVICE uint32_t shuffle_word_from_first(uint32_t word, int width);

template <class T, class Shuffle>
CKPY_DEVICE T word_by_word(const T& value, Shuffle shuffle) {
  struct Parts {
    uint32_t word[sizeof(T) / 4];
  };
  Parts parts = bit_cast<Parts>(value);
  CKPY_UNROLL
  for (uint32_t& word : parts.word) word = shuffle(word);
  return bit_cast<T>(parts);
}

template <class T>
CKPY_DEVICE T shuffle_down(const T& value, int distance) {
  return word_by_word(value, [=](uint32_t word) { return shuffle_word_down(word, distance); });
}

template <class T>
CKPY_DEVICE T shuffle_from_first(const T& value, int width) {
  return word_by_word(value, [=](uint32_t word) { return shuffle_word_from_first(word, width); });
}

}  // namespace ckpy

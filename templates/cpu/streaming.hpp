// When the second pass writes past the caches, which saves reading each line before it is written.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <initializer_list>

#include "cpu/simd.hpp"

namespace ckpy::cpu {

#if defined(__AVX2__)
inline constexpr bool kCanStream = true;
#else
inline constexpr bool kCanStream = false;
#endif

CKPY_INLINE bool is_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// What a streaming store writes at once, and so the alignment that it needs. NumPy gives no more.
inline constexpr int kStreamedBytes = 16;

template <class Raw>
CKPY_INLINE void stream_raw(char* address, Raw raw) {
#if defined(__AVX2__)
  if constexpr (sizeof(Raw) % kStreamedBytes == 0) {
    using Pieces = Fields<Vector<long long, 2>, sizeof(Raw) / kStreamedBytes>;
    return bit_cast<Pieces>(raw).for_each([&](auto piece, int k) CKPY_LAMBDA {
      _mm_stream_si128(reinterpret_cast<__m128i*>(address) + k, piece);
    });
  }
#endif
  __builtin_memcpy(address, &raw, sizeof(Raw));
}

// Other threads may not see streaming stores before this.
CKPY_INLINE void publish_streamed() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

inline bool is_resident(const char* address) {
  const uintptr_t page = uintptr_t(address) & -uintptr_t(getpagesize());
  unsigned char state = 0;
  return mincore(reinterpret_cast<void*>(page), 1, &state) == 0 && (state & 1) != 0;
}

// For dense tensors. It nearly doubles the speed of AMD's cores, and gains nothing on Intel's.
inline bool streaming_pays(const Launch& launch, const Tensor* tensors) {
  if (!kCanStream || !is_amd() || !launch.cpu.outgrows_cache || !launch.applies) return false;
  const Args& args = launch.args;
  const char* output = args.data[tensors[kOutput].role];
  // Lines that were just read are in the cache already, and so are those of a page just zeroed.
  for (Slot input : {kInput, kSecondInput}) {
    if (tensors[input].item_bytes != 0 && args.data[tensors[input].role] == output) return false;
  }
  return is_resident(output + args.channels * args.count / 2 * tensors[kOutput].item_bytes);
}

}  // namespace ckpy::cpu

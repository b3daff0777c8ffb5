// The platform layer for AMD. It uses compiler builtins where HIP's wrappers differ by release.
#pragma once

#include <type_traits>

#include "gpu/platform_hip.hpp"

// AMD counts waves per SIMD: a compute unit has four of wave 64, or two of wave 32.
#define CKPY_KERNEL(block, per_unit) \
  __global__ void __launch_bounds__(block, ::ckpy::waves_per_simd(block* per_unit))
#define CKPY_PARAMS(Type) const Type

extern "C" __device__ __attribute__((convergent)) void __ockl_grid_sync();

namespace ckpy {

// Capped, so that a thread keeps at least 128 registers and nothing spills.
constexpr int waves_per_simd(int threads) { return smaller(ceil_div(threads, 256), 2); }

// Where the launch put a kernel's parameter. Older compilers would copy it to scratch memory.
template <class Params>
CKPY_DEVICE const Params& in_place(const Params&) {
  return *(const Params*)__builtin_amdgcn_kernarg_segment_ptr();
}

template <int kCount>
using NativeWords = uint32_t __attribute__((ext_vector_type(kCount)));

// Hides where a value came from. The compiler would otherwise move its first use up into the branch
// that loads it, and wait there, before the next load has started. What is loaded as a vector stays
// one, or its words would be moved apart there.
template <class T>
CKPY_DEVICE T opaque(const T& value) {
  using Piece = std::conditional_t<alignof(T) == 4, uint32_t, NativeWords<alignof(T) / 4>>;
  struct Parts {
    Piece pieces[sizeof(T) / sizeof(Piece)];
  };
  Parts parts = bit_cast<Parts>(value);
  CKPY_UNROLL
  for (Piece& piece : parts.pieces) asm("" : "+v"(piece));
  return bit_cast<T>(parts);
}

CKPY_DEVICE void await_earlier_kernels() {}

// gfx9 counts loads and stores together. If a load under a condition may still be on its way, the
// compiler waits for all of them before each use, and so for every store in between. One wait that
// it can see spares those.
CKPY_DEVICE void wait_for_loads() {
  constexpr int kOnlyMemory = 0x0f70;  // vmcnt(0)
  if constexpr (kWave == 64) __builtin_amdgcn_s_waitcnt(kOnlyMemory);
}

// Copies values that are being loaded, and waits for them no sooner than here. Carried round a loop
// as they are, they would be moved to other registers, and so waited for, right after each load.
template <class T, int kCount>
CKPY_DEVICE void take_on_arrival(T (&taken)[kCount], const T (&loading)[kCount]) {
  if constexpr (!__is_empty(T)) {
    __builtin_amdgcn_sched_barrier(0);
    wait_for_loads();
    CKPY_UNROLL
    for (int index = 0; index < kCount; ++index) taken[index] = opaque(loading[index]);
  }
}

CKPY_DEVICE void block_sync() {
  wait_for_loads();
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

CKPY_DEVICE void grid_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  __ockl_grid_sync();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
}

CKPY_DEVICE void arrive_and_wait(uint32_t* counter, uint32_t arrivals) {
  __hip_atomic_fetch_add(counter, 1u, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT);
  while (__hip_atomic_load(counter, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT) < arrivals) {
    __builtin_amdgcn_s_sleep(1);
  }
}

CKPY_DEVICE uint32_t shuffle_word_down(uint32_t word, int distance) {
  return __builtin_amdgcn_ds_bpermute((thread_index() + distance) % kWave * 4, word);
}

CKPY_DEVICE uint32_t shuffle_word_from_first(uint32_t word, int width) {
  return __builtin_amdgcn_ds_bpermute((thread_index() % kWave & -width) * 4, word);
}

template <int kCount>
CKPY_DEVICE Words<kCount> load_last(const Words<kCount>* address) {
  const auto* native = reinterpret_cast<const NativeWords<kCount>*>(in_global_memory(address));
  return bit_cast<Words<kCount>>(__builtin_nontemporal_load(native));
}

template <int kCount>
CKPY_DEVICE void store_streaming(Words<kCount>* address, Words<kCount> words) {
  auto* native = reinterpret_cast<NativeWords<kCount>*>(address);
  __builtin_nontemporal_store(bit_cast<NativeWords<kCount>>(words), native);
}

CKPY_DEVICE void prefetch(const char*) {}

// Copies go through registers, and are done when they return.
constexpr bool kCopiesAreAsync = false;

struct CopyPolicy {
  CKPY_DEVICE explicit CopyPolicy(bool) {}
};

template <int kCount>
CKPY_DEVICE void copy_async(Words<kCount>* shared, const Words<kCount>* global, CopyPolicy) {
  *shared = *in_global_memory(global);
}

CKPY_DEVICE void commit_copies() {}

template <int kPending>
CKPY_DEVICE void wait_for_copies() {}

template <class Params>
Failure launch_kernel(void (*kernel)(Params), const Grid& grid, const Params& params) {
  void* arguments[] = {const_cast<Params*>(&params)};
  const void* entry = reinterpret_cast<const void*>(kernel);
  const dim3 blocks(grid.blocks), threads(grid.threads);
  const hipStream_t stream = static_cast<hipStream_t>(grid.stream);
  if (!grid.cooperative) {
    return failure_of(
        hipLaunchKernel(entry, blocks, threads, arguments, grid.shared_bytes, stream));
  }
#if HIP_VERSION < 60400000
  hipStreamCaptureStatus capture = hipStreamCaptureStatusNone;
  if (stream && hipStreamIsCapturing(stream, &capture) == hipSuccess &&
      capture != hipStreamCaptureStatusNone) {
    return "HIP before 6.4 cannot capture a grid barrier in a graph; use a stream instance";
  }
#endif
  return failure_of(
      hipLaunchCooperativeKernel(entry, blocks, threads, arguments, grid.shared_bytes, stream));
}

template <class Params>
Failure allow_shared_memory(void (*)(Params)) {
  return nullptr;
}

}  // namespace ckpy

// The platform layer for NVIDIA.
#pragma once

// Without this the header brings in the CUDA standard library, at four seconds a file.
#define _CG_LIMIT_INCLUDED_DEPENDENCIES
#include <cooperative_groups.h>

#include "gpu/platform_hip.hpp"

// Consumer chips keep 1536 threads resident, and Turing 1024.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 800 && __CUDA_ARCH__ != 900 && __CUDA_ARCH__ != 1000
#define CKPY_UNIT_THREADS (__CUDA_ARCH__ < 800 ? 1024 : 1536)
#else
#define CKPY_UNIT_THREADS 2048
#endif
#define CKPY_KERNEL(block, per_unit) \
  __global__ void __launch_bounds__( \
      block, block* per_unit > CKPY_UNIT_THREADS ? CKPY_UNIT_THREADS / block : per_unit)
#define CKPY_PARAMS(Type) const __grid_constant__ Type

namespace ckpy {

template <class Params>
CKPY_DEVICE const Params& in_place(const Params& params) {
  return params;
}

// From Hopper on, a kernel may start early, which hides its launch.
CKPY_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  // Any sooner, and a queue of waiting kernels would crowd each one's blocks onto a few units.
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

CKPY_DEVICE void block_sync() { __syncthreads(); }
CKPY_DEVICE void grid_sync() { cooperative_groups::this_grid().sync(); }

CKPY_DEVICE void arrive_and_wait(uint32_t* counter, uint32_t arrivals) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
  uint32_t seen;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < arrivals);
}

CKPY_DEVICE uint32_t shuffle_word_down(uint32_t word, int distance) {
  return __shfl_down_sync(~0u, word, distance);
}

CKPY_DEVICE uint32_t shuffle_word_from_first(uint32_t word, int width) {
  return __shfl_sync(~0u, word, 0, width);
}

template <int kCount>
struct NativeWords;
template <>
struct NativeWords<1> {
  using Type = uint32_t;
};
template <>
struct NativeWords<2> {
  using Type = uint2;
};
template <>
struct NativeWords<4> {
  using Type = uint4;
};

template <int kCount>
CKPY_DEVICE Words<kCount> load_last(const Words<kCount>* address) {
  using Native = typename NativeWords<kCount>::Type;
  return bit_cast<Words<kCount>>(__ldcs(reinterpret_cast<const Native*>(address)));
}

template <int kCount>
CKPY_DEVICE void store_streaming(Words<kCount>* address, Words<kCount> words) {
  using Native = typename NativeWords<kCount>::Type;
  __stcs(reinterpret_cast<Native*>(address), bit_cast<Native>(words));
}

CKPY_DEVICE void prefetch(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Before Ampere, copies go through registers.
#if __CUDA_ARCH__ >= 800
constexpr bool kCopiesAreAsync = true;
#else
constexpr bool kCopiesAreAsync = false;
#endif

// Whether a copy's source should stay in the cache.
struct CopyPolicy {
  uint64_t bits = 0;

  CKPY_DEVICE explicit CopyPolicy(bool keep) {
#if __CUDA_ARCH__ >= 800
    uint64_t kept, dropped;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(kept));
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(dropped));
    bits = keep ? kept : dropped;
#endif
  }
};

template <int kCount>
CKPY_DEVICE void copy_async(Words<kCount>* shared, const Words<kCount>* global, CopyPolicy policy) {
#if __CUDA_ARCH__ >= 800
  // The mask changes nothing, but keeps ptxas from splitting the address into a register and a
  // uniform offset: together with a cache hint, CUDA 13.0 encodes that as an illegal instruction.
  const uint32_t to = uint32_t(__cvta_generic_to_shared(shared)) & 0x7fffffffu;
  if constexpr (kCount == 4) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to),
                 "l"(global), "l"(policy.bits)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::cache_hint [%0], [%1], %2, %3;" ::"r"(to),
                 "l"(global), "n"(4 * kCount), "l"(policy.bits)
                 : "memory");
  }
#else
  *shared = *global;
#endif
}

CKPY_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int kPending>
CKPY_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

template <class Params>
Failure launch_kernel(void (*kernel)(Params), const Grid& grid, const Params& params) {
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeCooperative},
                                       {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.cooperative = grid.cooperative;
  attributes[1].val.programmaticStreamSerializationAllowed = params.geometry.can_start_early;
  const cudaLaunchConfig_t config{dim3(grid.blocks),
                                  dim3(grid.threads),
                                  size_t(grid.shared_bytes),
                                  static_cast<cudaStream_t>(grid.stream),
                                  attributes,
                                  2};
  void* arguments[] = {const_cast<Params*>(&params)};
  return failure_of(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments));
}

// Lifts the limit of 48 KB. It also loads the kernel, which could otherwise wait for the device.
template <class Params>
Failure allow_shared_memory(void (*kernel)(Params)) {
  int device = 0, bytes = 0;
  cudaError_t error = cudaGetDevice(&device);
  if (!error)
    error = cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (!error)
    error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  return failure_of(error);
}

}  // namespace ckpy

// The HIP runtime, or CUDA's under HIP's names.
#pragma once

#include "common/launch.hpp"

#if defined(__CUDACC__)
#include <cuda_runtime.h>
#define hipDeviceAttributeCooperativeLaunch cudaDevAttrCooperativeLaunch
#define hipDeviceAttributeMemoryBusWidth cudaDevAttrGlobalMemoryBusWidth
#define hipDeviceAttributeMemoryClockRate cudaDevAttrMemoryClockRate
#define hipDeviceGetAttribute cudaDeviceGetAttribute
#define hipDeviceProp_t cudaDeviceProp
#define hipError_t cudaError_t
#define hipErrorInsufficientDriver cudaErrorInsufficientDriver
#define hipErrorNoDevice cudaErrorNoDevice
#define hipEvent_t cudaEvent_t
#define hipEventCreate cudaEventCreate
#define hipEventDestroy cudaEventDestroy
#define hipEventElapsedTime cudaEventElapsedTime
#define hipEventRecord cudaEventRecord
#define hipEventSynchronize cudaEventSynchronize
#define hipFree cudaFree
#define hipGetDevice cudaGetDevice
#define hipGetDeviceCount cudaGetDeviceCount
#define hipGetDeviceProperties cudaGetDeviceProperties
#define hipGetErrorString cudaGetErrorString
#define hipLaunchKernel cudaLaunchKernel
#define hipMalloc cudaMalloc
#define hipMemcpyAsync cudaMemcpyAsync
#define hipMemcpyDefault cudaMemcpyDefault
#define hipSetDevice cudaSetDevice
#define hipStream_t cudaStream_t
#define hipStreamSynchronize cudaStreamSynchronize
#define hipSuccess cudaSuccess
#else
#include <hip/hip_runtime.h>
#endif

namespace ckpy {

// Each call's own result is checked: the runtime's "last error" may be someone else's.
inline Failure failure_of(hipError_t error) {
  return error == hipSuccess ? nullptr : hipGetErrorString(error);
}

}  // namespace ckpy

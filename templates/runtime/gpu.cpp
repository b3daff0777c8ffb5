// The device calls of the HIP and CUDA targets.
#include <stdio.h>
#include <string.h>

#include <atomic>

#include "gpu/hip_api.hpp"

namespace ckpy::runtime {
namespace {

Failure device_count(int32_t* count) {
  *count = 0;
  const hipError_t error = hipGetDeviceCount(count);
  if (error != hipErrorNoDevice && error != hipErrorInsufficientDriver) return failure_of(error);
  *count = 0;
  return nullptr;
}

Failure read_properties(int32_t index, ckpy_device* device) {
  hipDeviceProp_t properties;
  int cooperative = 0, kilohertz = 0, bus_bits = 0;
  hipError_t error = hipGetDeviceProperties(&properties, index);
  if (!error)
    error = hipDeviceGetAttribute(&cooperative, hipDeviceAttributeCooperativeLaunch, index);
  if (!error) error = hipDeviceGetAttribute(&kilohertz, hipDeviceAttributeMemoryClockRate, index);
  if (!error) error = hipDeviceGetAttribute(&bus_bits, hipDeviceAttributeMemoryBusWidth, index);
  if (error) return failure_of(error);
  if (properties.warpSize != CKPY_WAVE_SIZE) return "the library is built for another wave size";

  snprintf(device->name, sizeof(device->name), "%.127s", properties.name);
#if defined(__CUDACC__)
  snprintf(device->architecture, sizeof(device->architecture), "sm_%d%d", properties.major,
           properties.minor);
  device->shared_bytes_per_unit = properties.sharedMemPerMultiprocessor;
  device->shared_bytes_per_block = properties.sharedMemPerBlockOptin;
#else
  snprintf(device->architecture, sizeof(device->architecture), "%.*s",
           int(strcspn(properties.gcnArchName, ":")), properties.gcnArchName);
  device->shared_bytes_per_unit = device->shared_bytes_per_block = properties.sharedMemPerBlock;
#endif
  device->units = properties.multiProcessorCount;
  device->threads_per_unit = properties.maxThreadsPerMultiProcessor;
  device->wave_size = properties.warpSize;
  device->grid_barrier = cooperative;
  device->cache_bytes = properties.l2CacheSize;
  // Two transfers a clock. Some integrated chips report nothing.
  device->bytes_per_second = larger(2e3 * kilohertz * bus_bits / 8, 50e9);
  return nullptr;
}

// Reading the properties takes far longer than making a plan, so the first answer is kept.
Failure query(int32_t index, ckpy_device* device) {
  constexpr int kRemembered = 64;
  static std::atomic<const ckpy_device*> known[kRemembered];
  if (index < kRemembered && known[index]) return *device = *known[index], nullptr;
  if (Failure failure = read_properties(index, device)) return failure;
  if (index < kRemembered) known[index] = new ckpy_device(*device);
  return nullptr;
}

Failure synchronize(void* stream) {
  return failure_of(hipStreamSynchronize(static_cast<hipStream_t>(stream)));
}

Failure copy(void* to, const void* from, size_t bytes, void* stream) {
  const hipError_t error =
      hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, static_cast<hipStream_t>(stream));
  return error ? failure_of(error) : synchronize(stream);
}

// Holds the stream while the host queues the work, so that the host's pace is not what is timed.
__global__ void delay(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {
  }
}

Failure time(void (*enqueue)(void*), void* context, void* handle, double* seconds) {
  const hipStream_t stream = static_cast<hipStream_t>(handle);
  hipEvent_t start = nullptr, stop = nullptr;
  long long cycles = 600000;
  void* arguments[] = {&cycles};
  float milliseconds = 0;
  hipError_t error = hipEventCreate(&start);
  if (!error) error = hipEventCreate(&stop);
  if (!error) {
    error = hipLaunchKernel(reinterpret_cast<const void*>(delay), 1, 1, arguments, 0, stream);
  }
  if (!error) error = hipEventRecord(start, stream);
  if (!error) enqueue(context);
  if (!error) error = hipEventRecord(stop, stream);
  if (!error) error = hipEventSynchronize(stop);
  if (!error) error = hipEventElapsedTime(&milliseconds, start, stop);
  if (start) (void)hipEventDestroy(start);
  if (stop) (void)hipEventDestroy(stop);
  *seconds = milliseconds * 1e-3;
  return failure_of(error);
}

}  // namespace

const Module* describe() {
  static const Runtime calls = {
      device_count,
      [](int32_t* device) { return failure_of(hipGetDevice(device)); },
      [](int32_t device) { return failure_of(hipSetDevice(device)); },
      query,
      [](size_t bytes, void** memory) { return failure_of(hipMalloc(memory, bytes)); },
      [](void* memory) { return failure_of(hipFree(memory)); },
      copy,
      synchronize,
      time};
  static const Module module = {CKPY_TARGET_NAME, nullptr, 0, &calls};
  return &module;
}

}  // namespace ckpy::runtime

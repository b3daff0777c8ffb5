// The runtime of the targets whose memory is the host's. They differ only in their properties.
#pragma once

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/launch.hpp"

namespace ckpy::runtime {

inline double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return double(time.tv_sec) + double(time.tv_nsec) * 1e-9;
}

inline Runtime host_runtime(Failure (*query)(int32_t, ckpy_device*)) {
  Runtime calls;
  calls.query = query;
  calls.device_count = [](int32_t* count) -> Failure { return *count = 1, nullptr; };
  calls.get_device = [](int32_t* device) -> Failure { return *device = 0, nullptr; };
  calls.set_device = [](int32_t) -> Failure { return nullptr; };
  calls.allocate = [](size_t bytes, void** memory) -> Failure {
    return posix_memalign(memory, 256, bytes) == 0 ? nullptr : "the host is out of memory";
  };
  calls.release = [](void* memory) -> Failure { return free(memory), nullptr; };
  calls.copy = [](void* to, const void* from, size_t bytes, void*) -> Failure {
    return memmove(to, from, bytes), nullptr;
  };
  calls.synchronize = [](void*) -> Failure { return nullptr; };
  calls.time = [](void (*enqueue)(void*), void* context, void*, double* seconds) -> Failure {
    const double start = now();
    enqueue(context);
    *seconds = now() - start;
    return nullptr;
  };
  return calls;
}

}  // namespace ckpy::runtime

#include <stdio.h>

#include "emulator/device.hpp"
#include "runtime/host.hpp"

namespace ckpy::runtime {

// Its speeds are a large GPU's, scaled to its few units, so that it is offered the same choices.
static Failure query(int32_t, ckpy_device* device) {
  snprintf(device->name, sizeof(device->name), "ck_py emulator");
  snprintf(device->architecture, sizeof(device->architecture), "wave%d", CKPY_WAVE_SIZE);
  device->units = emulator::kUnits;
  device->threads_per_unit = emulator::kThreadsPerUnit;
  device->wave_size = CKPY_WAVE_SIZE;
  device->grid_barrier = 1;
  device->shared_bytes_per_unit = emulator::kSharedBytesPerUnit;
  device->shared_bytes_per_block = emulator::kSharedBytesPerBlock;
  device->cache_bytes = emulator::kUnits * 384 * 1024;
  device->bytes_per_second = emulator::kUnits * 25e9;
  return nullptr;
}

const Module* describe() {
  static const Runtime calls = host_runtime(query);
  static const Module module = {CKPY_TARGET_NAME, nullptr, 0, &calls};
  return &module;
}

}  // namespace ckpy::runtime

// The runtime of the cpu target: the machine's properties, and threads that survive a fork.
#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/utsname.h>

#include "runtime/host.hpp"

namespace ckpy::runtime {
namespace {

// What one thread streams from memory, and what a socket's threads share, on a typical machine.
constexpr double kThreadBytesPerSecond = 11e9, kSocketBytesPerSecond = 150e9;

// Copies what follows `prefix` on the first line that begins with it.
bool read_line(const char* path, const char* prefix, char* text, size_t size) {
  FILE* file = fopen(path, "re");
  if (file == nullptr) return false;
  bool found = false;
  for (char line[256]; !found && fgets(line, sizeof(line), file) != nullptr;) {
    found = strncmp(line, prefix, strlen(prefix)) == 0;
    if (!found) continue;
    const char* value = line + strlen(prefix);
    value += strspn(value, " \t:");
    snprintf(text, size, "%.*s", int(strcspn(value, "\n")), value);
  }
  fclose(file);
  return found;
}

long cache_property(int index, const char* name) {
  char path[96], text[32];
  snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu0/cache/index%d/%s", index, name);
  return read_line(path, "", text, sizeof(text)) ? strtol(text, nullptr, 10) : 0;
}

ckpy_device describe_machine() {
  ckpy_device machine{};
  machine.struct_size = sizeof(machine);
  utsname system{};
  uname(&system);
  snprintf(machine.architecture, sizeof(machine.architecture), "%.31s", system.machine);
  if (!read_line("/proc/cpuinfo", "model name", machine.name, sizeof(machine.name))) {
    snprintf(machine.name, sizeof(machine.name), "%s CPU", machine.architecture);
  }
  machine.threads_per_unit = machine.wave_size = 1;
  machine.unit_cache_bytes = machine.cache_bytes = 512 << 10;  // where a container hides /sys
  for (int index = 0; const long level = cache_property(index, "level"); ++index) {
    const int64_t bytes = int64_t(cache_property(index, "size")) << 10;
    if (level == 2 && bytes > 0) machine.unit_cache_bytes = bytes;
    machine.cache_bytes = larger(machine.cache_bytes, bytes);
  }
  return machine;
}

Failure query(int32_t, ckpy_device* properties) {
  static const ckpy_device machine = describe_machine();
  *properties = machine;
  properties->units = omp_get_max_threads();
  properties->bytes_per_second =
      smaller(properties->units * kThreadBytesPerSecond, kSocketBytesPerSecond);
  return nullptr;
}

// A child inherits libgomp's record of its threads, but not the threads, and would wait for them
// for ever. So the parent ends them before it forks; its next parallel region starts them again.
// LLVM's library looks after itself, and a libgomp before version 9 lacks the call.
void survive_forks() {
  if (dlsym(RTLD_DEFAULT, "__kmpc_fork_call") != nullptr) return;
  static const auto pause =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (pause == nullptr) return;
  pthread_atfork([] { pause(/*omp_pause_soft*/ 1); }, nullptr, nullptr);
}

}  // namespace

const Module* describe() {
  static const Runtime calls = (survive_forks(), host_runtime(query));
  static const Module module = {CKPY_TARGET_NAME, nullptr, 0, &calls};
  return &module;
}

}  // namespace ckpy::runtime

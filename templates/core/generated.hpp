// What the generated registry defines.
#pragma once

#include "common/launch.hpp"

namespace ckpy {

enum class Platform { kCpu, kEmulator, kHip, kCuda };

enum class Use { kUnused, kOptional, kRequired };

struct ActivationSpec {
  const char* name;
  struct {
    Use use;
    double preset;
  } parameters[3];
};

extern const char kTarget[];
extern const Platform kPlatform;
extern const int kWaveSize;
extern const InstanceSpec kCatalog[];
extern const int kCatalogSize;
extern const ActivationSpec kActivations[];
extern const int kActivationCount;

// Ends with a null.
const Module* const* linked_modules();

inline bool on_host() { return kPlatform == Platform::kCpu || kPlatform == Platform::kEmulator; }

}  // namespace ckpy

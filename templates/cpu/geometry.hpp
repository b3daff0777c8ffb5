// How a CPU instance divides one problem. The core works it out once, for the plan.
#pragma once

#include <stdint.h>

namespace ckpy {

struct CpuGeometry {
  int64_t parts;
};

}  // namespace ckpy

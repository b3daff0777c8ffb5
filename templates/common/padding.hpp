// Batchnorm over padded batches. A *position* is a reduction index: a place in x, less its channel.
// A call first copies CKPY_VALID into the workspace, as a byte for each position.
#pragma once

#include <ckpy/ckpy.h>

#include "common/numeric.hpp"

namespace ckpy {

// Past the last position. A CPU reads whole vectors there.
constexpr int64_t kSparePositions = 64;

// Where a GPU folds rows into whole vectors, a second table follows. It has a byte for the vector
// that begins in each position and ends in a later one.
CKPY_INLINE int64_t straddlers_at(int64_t positions) { return (positions + 7) & ~int64_t(7); }

// CKPY_VALID as the caller has it: loops over the positions, outermost first. Strides count bytes.
struct ValidLoops {
  int32_t rank;
  int64_t size[CKPY_MAX_RANK], stride[CKPY_MAX_RANK];

  CKPY_INLINE int64_t offset_of(int64_t position) const {
    int64_t offset = 0;
    CKPY_NO_UNROLL
    for (int depth = rank - 1; depth > 0; --depth) {
      const int64_t rest = divide(position, size[depth]);
      offset += (position - rest * size[depth]) * stride[depth];
      position = rest;
    }
    return offset + position * stride[0];
  }
};

}  // namespace ckpy

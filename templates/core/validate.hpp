// Every rule that a problem's description must keep.
#pragma once

#include "core/problem.hpp"

namespace ckpy {

// Refuses a bad problem, and gives a good one its activation's default parameters.
ckpy_problem validated(const ckpy_problem& problem);

// Scalars may be given anew for each run.
void validate_scalars(const ckpy_problem& problem, const double* scalars);

}  // namespace ckpy

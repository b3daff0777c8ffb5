#include "core/validate.hpp"

#include <initializer_list>

#include "core/generated.hpp"
#include "core/overlap.hpp"

namespace ckpy {
namespace {

const char* const kParameterNames[] = {"alpha", "beta", "gamma"};

const char* name_in(const ckpy_problem& problem, ckpy_role role) {
  return problem.operation == CKPY_L1_NORM_BACKWARD && role == CKPY_DY ? "dout" : role_name(role);
}

void require_dtype(const ckpy_problem& problem, ckpy_role role,
                   std::initializer_list<ckpy_dtype> allowed) {
  if (!problem.has(role)) return;
  const ckpy_dtype dtype = problem.tensors[role].dtype;
  Text choices;
  uint32_t named = 0;
  for (ckpy_dtype choice : allowed) {
    if (choice == dtype) return;
    if (!(named >> choice & 1)) choices.add(named ? " or %s" : "%s", dtype_name(choice));
    named |= 1u << choice;
  }
  fail(CKPY_INVALID_ARGUMENT, "%s has dtype %s; it must be %s", name_in(problem, role),
       dtype_name(dtype), choices.c_str());
}

void require_float(const ckpy_problem& problem, ckpy_role role) {
  require_dtype(problem, role, {CKPY_F16, CKPY_BF16, CKPY_F32, CKPY_F64});
}

void require_together(const ckpy_problem& problem, std::initializer_list<ckpy_role> roles) {
  for (ckpy_role given : roles) {
    for (ckpy_role other : roles) {
      CKPY_REQUIRE(!problem.has(given) || problem.has(other), "%s is given without %s; give both",
                   role_name(given), role_name(other));
    }
  }
}

bool same_shape(const Tensor& a, const Tensor& b) {
  return a.rank == b.rank && memcmp(a.shape, b.shape, sizeof(a.shape)) == 0;
}

void require_contiguous(const ckpy_problem& problem, ckpy_role role, ckpy_dtype dtype,
                        std::initializer_list<int64_t> shape) {
  if (!problem.has(role)) return;
  require_dtype(problem, role, {dtype});
  const Tensor& given = problem.tensors[role];
  const Tensor wanted =
      Tensor::describe(role, dtype, int32_t(shape.size()), shape.begin(), nullptr, false);
  CKPY_REQUIRE(same_shape(given, wanted), "%s has shape %s; it must be %s", role_name(role),
               given.shape_text().c_str(), wanted.shape_text().c_str());
  CKPY_REQUIRE(memcmp(given.strides, wanted.strides, sizeof(given.strides)) == 0,
               "%s is strided; it must be contiguous", role_name(role));
}

void validate_roles(const ckpy_problem& problem) {
  for (ckpy_role role = 0; role < CKPY_ROLE_COUNT; ++role) {
    const RoleUse use = problem.use(role);
    CKPY_REQUIRE(problem.has(role) || !use.is_required, "%s needs the tensor %s",
                 operation_name(problem.operation), role_name(role));
    CKPY_REQUIRE(!problem.has(role) || use.shape != RoleUse::kUnused, "%s takes no tensor %s",
                 operation_name(problem.operation), role_name(role));
  }
}

void validate_shapes(const ckpy_problem& problem) {
  const uint32_t kept = problem.kept_axes();
  const Tensor channels = problem.channel_tensor();
  Tensor padded = problem.x();
  for (int axis = 0; axis < padded.rank; ++axis) {
    if (!(kept >> axis & 1)) padded.shape[axis] = 1;
  }
  for (ckpy_role role = 0; role < CKPY_ROLE_COUNT; ++role) {
    if (!problem.has(role)) continue;
    const Tensor& tensor = problem.tensors[role];
    const RoleUse use = problem.use(role);
    const char* name = name_in(problem, role);
    CKPY_REQUIRE(use.shape != RoleUse::kLikeX || same_shape(tensor, problem.x()),
                 "%s has shape %s; it must have x's, %s", name, tensor.shape_text().c_str(),
                 problem.x().shape_text().c_str());
    CKPY_REQUIRE(use.shape != RoleUse::kPerChannel || same_shape(tensor, channels) ||
                     same_shape(tensor, padded),
                 "%s has shape %s; it must be %s or %s", name, tensor.shape_text().c_str(),
                 channels.shape_text().c_str(), padded.shape_text().c_str());
    CKPY_REQUIRE(use.shape != RoleUse::kSingle || tensor.elements() == 1,
                 "%s has shape %s; it must have one element", name, tensor.shape_text().c_str());
    CKPY_REQUIRE(!use.is_output || !overlaps_itself(tensor),
                 "the elements of %s overlap one another; an output cannot be broadcast", name);
    for (int axis = 0; axis < tensor.rank && !on_host(); ++axis) {
      CKPY_REQUIRE(tensor.strides[axis] % tensor.item_bytes() == 0,
                   "%s has a stride of %ld bytes; a GPU needs whole elements", name,
                   tensor.strides[axis]);
    }
  }
}

void validate_given_statistics(const ckpy_problem& problem) {
  const int spreads = problem.has(CKPY_VAR) + problem.has(CKPY_INV_STD);
  CKPY_REQUIRE(spreads < 2, "both var and inv_std are given; give exactly one");
  CKPY_REQUIRE(spreads == 1 || !problem.has(CKPY_MEAN),
               "mean is given without var or inv_std; give exactly one of them");
  CKPY_REQUIRE(spreads == 0 || problem.has(CKPY_MEAN), "%s is given without mean; give both",
               problem.has(CKPY_VAR) ? "var" : "inv_std");
}

void validate_forward(const ckpy_problem& problem) {
  require_together(problem, {CKPY_MEAN, CKPY_INV_STD});
  require_together(problem, {CKPY_RUNNING_MEAN, CKPY_RUNNING_VAR});
  if (problem.options[CKPY_USE_GLOBAL_STATS]) {
    CKPY_REQUIRE(problem.has(CKPY_RUNNING_MEAN),
                 "use_global_stats needs running_mean and running_var");
    for (ckpy_role role : {CKPY_NEXT_RUNNING_MEAN, CKPY_NEXT_RUNNING_VAR, CKPY_PARTIALS}) {
      CKPY_REQUIRE(!problem.has(role), "use_global_stats takes no %s", role_name(role));
    }
  } else {
    require_together(problem, {CKPY_RUNNING_MEAN, CKPY_NEXT_RUNNING_MEAN, CKPY_NEXT_RUNNING_VAR});
  }
  CKPY_REQUIRE(!problem.has(CKPY_TOTAL_COUNT) || problem.has(CKPY_PARTIALS),
               "total_count is given without partials");
  const int64_t ranks = larger<int64_t>(problem.tensors[CKPY_PARTIALS].shape[0], 1);
  require_contiguous(problem, CKPY_PARTIALS, problem.sum_dtype(),
                     {ranks, 2 * problem.channel_tensor().elements() + 1});
}

void validate_backward(const ckpy_problem& problem) {
  validate_given_statistics(problem);
  require_dtype(problem, CKPY_DY, {problem.x().dtype, CKPY_F32});
  require_dtype(problem, CKPY_DX, {problem.tensors[CKPY_DY].dtype});
  require_dtype(problem, CKPY_DRESIDUAL, {problem.tensors[CKPY_DY].dtype});
  require_together(problem, {CKPY_TOTAL_DSCALE, CKPY_TOTAL_DBIAS, CKPY_TOTAL_COUNT});
  CKPY_REQUIRE(problem.has(CKPY_MEAN) || !problem.options[CKPY_USE_GLOBAL_STATS],
               "use_global_stats needs statistics: mean with var or inv_std");
  CKPY_REQUIRE(problem.has(CKPY_MEAN) || !problem.has(CKPY_TOTAL_COUNT),
               "totals need the statistics of all ranks: mean with var or inv_std");
  CKPY_REQUIRE(problem.has(CKPY_DX) || problem.has(CKPY_DSCALE) || problem.has(CKPY_DBIAS),
               "batchnorm_backward has no output; give dx, dscale or dbias");
  CKPY_REQUIRE(!problem.has(CKPY_DRESIDUAL) || (problem.has(CKPY_MASK) && problem.has(CKPY_DX)),
               "dresidual needs mask and dx");
}

void validate_batchnorm(const ckpy_problem& problem) {
  const ckpy_dtype dtype = problem.x().dtype;
  for (ckpy_role role = 0; role < CKPY_ROLE_COUNT; ++role) {
    if (problem.use(role).shape == RoleUse::kPerChannel) {
      require_dtype(problem, role, {problem.sum_dtype(), dtype});
    }
  }
  require_dtype(problem, CKPY_Y, {dtype});
  require_dtype(problem, CKPY_RESIDUAL, {dtype});
  require_dtype(problem, CKPY_TOTAL_COUNT, {problem.sum_dtype()});
  require_contiguous(problem, CKPY_MASK, CKPY_U8, {ceil_div<int64_t>(problem.x().elements(), 8)});

  const int activation = problem.options[CKPY_ACTIVATION];
  CKPY_REQUIRE(activation <= CKPY_RELU || !(problem.has(CKPY_RESIDUAL) || problem.has(CKPY_MASK)),
               "activation is %s; with a %s it must be relu or none", kActivations[activation].name,
               problem.has(CKPY_RESIDUAL) ? "residual" : "mask");
  if (problem.operation == CKPY_BATCHNORM_BACKWARD) return validate_backward(problem);
  CKPY_REQUIRE(!problem.has(CKPY_MASK) || (problem.has(CKPY_RESIDUAL) && activation == CKPY_RELU),
               "mask needs a residual and the activation relu");
  if (problem.operation == CKPY_BATCHNORM_FORWARD) return validate_forward(problem);
  validate_given_statistics(problem);
}

void validate_reduce(const ckpy_problem& problem) {
  const ckpy_dtype dtype = problem.x().dtype;
  const int reduction = problem.options[CKPY_REDUCTION];
  if (is_float(dtype)) {
    require_dtype(problem, CKPY_Y, {dtype, problem.sum_dtype(), CKPY_F64});
  } else if (reduction == CKPY_MIN || reduction == CKPY_MAX) {
    require_dtype(problem, CKPY_Y, {dtype, CKPY_I64});
  } else {
    const bool real = reduction == CKPY_AVERAGE || reduction == CKPY_NORM2;
    require_dtype(problem, CKPY_Y, {real ? CKPY_F64 : CKPY_I64});
  }
  if (!problem.has(CKPY_INDICES)) return;
  require_dtype(problem, CKPY_INDICES, {CKPY_I64});
  static const char* const names[] = {"sum",    "prod",  "mean",  "min",        "max",
                                      "absmax", "norm1", "norm2", "sum_squares"};
  CKPY_REQUIRE(reduction >= CKPY_MIN && reduction <= CKPY_ABSMAX,
               "op is %s, which has no indices; it must be min, max or absmax", names[reduction]);
  const uint32_t kept = problem.kept_axes();
  for (int axis = 0; axis < problem.x().rank; ++axis) {
    CKPY_REQUIRE(kept >> axis & 1 || problem.x().shape[axis] > 0,
                 "axis %d of x is empty, and an empty reduction has no index", axis);
  }
}

void settle_activation(ckpy_problem& problem) {
  CKPY_REQUIRE(problem.is_batchnorm() || problem.options[CKPY_ACTIVATION] == CKPY_IDENTITY,
               "%s takes no activation", operation_name(problem.operation));
  const ActivationSpec& activation = kActivations[problem.options[CKPY_ACTIVATION]];
  for (int index = 0; index < 3; ++index) {
    const auto [use, preset] = activation.parameters[index];
    const bool is_set = problem.scalar_is_set[CKPY_ACTIVATION_ALPHA + index];
    CKPY_REQUIRE(is_set || use != Use::kRequired, "the activation %s needs %s", activation.name,
                 kParameterNames[index]);
    CKPY_REQUIRE(!is_set || use != Use::kUnused, "the activation %s takes no %s", activation.name,
                 kParameterNames[index]);
    if (!is_set) problem.scalars[CKPY_ACTIVATION_ALPHA + index] = preset;
  }
}

void validate_batchnorm_scalars(const ckpy_problem& problem, const double* scalars) {
  const double epsilon = scalars[CKPY_EPSILON], momentum = scalars[CKPY_MOMENTUM];
  CKPY_REQUIRE(epsilon >= 0 && epsilon < infinity<double>(),
               "epsilon is %g; it must be finite and not negative", epsilon);
  CKPY_REQUIRE(problem.operation != CKPY_BATCHNORM_FORWARD || (momentum >= 0 && momentum <= 1),
               "momentum is %g; it must be from 0 to 1", momentum);
  const int mode = problem.options[CKPY_ACTIVATION];
  const double* values = scalars + CKPY_ACTIVATION_ALPHA;
  for (int index = 0; index < 3; ++index) {
    CKPY_REQUIRE(
        kActivations[mode].parameters[index].use == Use::kUnused || values[index] == values[index],
        "the activation's %s is NaN; it must be a number", kParameterNames[index]);
  }
  CKPY_REQUIRE(mode != CKPY_CLIPPED_RELU || values[0] >= 0,
               "clipped_relu's alpha is %g; it must not be negative", values[0]);
  CKPY_REQUIRE(mode != CKPY_CLAMP || values[0] <= values[1],
               "clamp's alpha is %g; it must not be above beta, %g", values[0], values[1]);
}

}  // namespace

void validate_scalars(const ckpy_problem& problem, const double* scalars) {
  if (problem.is_batchnorm()) {
    validate_batchnorm_scalars(problem, scalars);
  } else if (problem.operation == CKPY_REDUCE) {
    CKPY_REQUIRE(is_float(problem.tensors[CKPY_Y].dtype) ||
                     (scalars[CKPY_ALPHA] == 1 && scalars[CKPY_BETA] == 0),
                 "alpha is %g and beta is %g, but an integer result takes neither",
                 scalars[CKPY_ALPHA], scalars[CKPY_BETA]);
  } else if (problem.operation == CKPY_CHECKSUM) {
    const double word = scalars[CKPY_START_WORD];
    CKPY_REQUIRE(word >= 0 && word < 0x1p53 && word == double(int64_t(word)),
                 "start_word is %g; it must be a whole number from 0 to 2^53", word);
  }
}

ckpy_problem validated(const ckpy_problem& given) {
  ckpy_problem problem = given;
  validate_roles(problem);
  if (problem.is_batchnorm()) {
    require_float(problem, CKPY_X);
    CKPY_REQUIRE(problem.x().rank >= 2, "x has rank %d; batchnorm needs from 2 to %d",
                 problem.x().rank, CKPY_MAX_RANK);
  }
  validate_shapes(problem);
  settle_activation(problem);
  switch (problem.operation) {
    case CKPY_REDUCE: validate_reduce(problem); break;
    case CKPY_MOMENTS:
      CKPY_REQUIRE(!problem.options[CKPY_OMIT_NAN], "moments cannot omit NaN");
      require_dtype(problem, CKPY_MEAN, {problem.sum_dtype()});
      require_dtype(problem, CKPY_VAR, {problem.sum_dtype()});
      break;
    case CKPY_L1_NORM_BACKWARD:
      require_float(problem, CKPY_X);
      require_float(problem, CKPY_DY);
      require_dtype(problem, CKPY_DX, {problem.x().dtype});
      break;
    case CKPY_CHECKSUM:
      require_contiguous(problem, CKPY_X, CKPY_U8, {problem.x().elements()});
      require_contiguous(problem, CKPY_Y, CKPY_I32, {2});
      problem.alignment = 1;
      break;
    default: validate_batchnorm(problem);
  }
  validate_scalars(problem, problem.scalars);
  return problem;
}

}  // namespace ckpy

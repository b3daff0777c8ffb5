#include "core/problem.hpp"

#include <initializer_list>

namespace ckpy {

const char* role_name(ckpy_role role) {
  static const char* const names[CKPY_ROLE_COUNT] = {"x",
                                                     "out",
                                                     "scale",
                                                     "bias",
                                                     "mean",
                                                     "inv_std",
                                                     "var",
                                                     "running_mean",
                                                     "running_var",
                                                     "next_running_mean",
                                                     "next_running_var",
                                                     "residual",
                                                     "mask",
                                                     "dy",
                                                     "dx",
                                                     "dscale",
                                                     "dbias",
                                                     "dresidual",
                                                     "indices",
                                                     "partials",
                                                     "total_dscale",
                                                     "total_dbias",
                                                     "total_count"};
  return names[role];
}

const char* dtype_name(ckpy_dtype dtype) {
  static const char* const names[] = {"f16", "bf16", "f32", "f64", "bool",
                                      "i8",  "u8",   "i32", "i64"};
  return names[dtype - CKPY_F16];
}

const char* operation_name(ckpy_operation operation) {
  static const char* const names[] = {
      "batchnorm_forward", "batchnorm_backward", "batchnorm_infer", "reduce",
      "moments",           "l1_norm_backward",   "checksum"};
  return names[operation - CKPY_BATCHNORM_FORWARD];
}

Tensor Tensor::describe(ckpy_role role, ckpy_dtype dtype, int32_t rank, const int64_t* shape,
                        const int64_t* strides, bool strides_in_bytes) {
  const char* name = role_name(role);
  CKPY_REQUIRE(dtype >= CKPY_F16 && dtype <= CKPY_I64, "%s has the unknown dtype %d", name, dtype);
  CKPY_REQUIRE(rank >= 0 && rank <= CKPY_MAX_RANK, "%s has rank %d; it must be from 0 to %d", name,
               rank, CKPY_MAX_RANK);
  CKPY_REQUIRE(rank == 0 || shape, "the shape of %s is a null pointer", name);

  Tensor tensor{dtype, rank};
  const int64_t unit = strides_in_bytes ? 1 : tensor.item_bytes();
  int64_t dense_stride = tensor.item_bytes(), span = 0;
  for (int axis = rank - 1; axis >= 0; --axis) {
    const int64_t size = tensor.shape[axis] = shape[axis];
    CKPY_REQUIRE(size >= 0, "%s has the negative size %ld on axis %d", name, size, axis);
    CKPY_REQUIRE(size <= kMaxBytes / dense_stride, "the size of %s overflows on axis %d", name,
                 axis);
    if (size <= 1) continue;  // such an axis may carry any stride
    const int64_t limit = (kMaxBytes - span) / (size - 1) / unit;
    CKPY_REQUIRE(!strides || (strides[axis] >= -limit && strides[axis] <= limit),
                 "the stride %ld of %s overflows on axis %d", strides[axis], name, axis);
    const int64_t stride = tensor.strides[axis] = strides ? strides[axis] * unit : dense_stride;
    span += larger(stride, -stride) * (size - 1);
    dense_stride *= size;
  }
  return tensor;
}

int64_t Tensor::item_bytes() const {
  static const int8_t bytes[] = {2, 2, 4, 8, 1, 1, 1, 4, 8};
  return bytes[dtype - CKPY_F16];
}

int64_t Tensor::elements() const {
  int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

Text Tensor::shape_text() const {
  Text text;
  text.add("(");
  for (int axis = 0; axis < rank; ++axis) text.add(axis ? ", %ld" : "%ld", shape[axis]);
  return text.add(rank == 1 ? ",)" : ")");
}

}  // namespace ckpy

ckpy::RoleUse ckpy_problem::use(ckpy_role role) const {
  using Use = ckpy::RoleUse;
  constexpr bool kIn = false, kOut = true, kRequired = true;
  const auto is = [role](std::initializer_list<ckpy_role> roles) {
    for (ckpy_role listed : roles) {
      if (listed == role) return true;
    }
    return false;
  };
  if (role == CKPY_X) return {Use::kLikeX, kIn, kRequired};
  if (is_batchnorm() && is({CKPY_SCALE, CKPY_BIAS})) return {Use::kPerChannel, kIn};
  if (operation == CKPY_BATCHNORM_FORWARD || operation == CKPY_BATCHNORM_INFER) {
    if (role == CKPY_Y) return {Use::kLikeX, kOut, kRequired};
    if (role == CKPY_RESIDUAL) return {Use::kLikeX, kIn};
    if (role == CKPY_MASK) return {Use::kOwn, kOut};
  }
  switch (operation) {
    case CKPY_BATCHNORM_FORWARD:
      if (is({CKPY_RUNNING_MEAN, CKPY_RUNNING_VAR})) return {Use::kPerChannel, kIn};
      if (is({CKPY_MEAN, CKPY_INV_STD, CKPY_NEXT_RUNNING_MEAN, CKPY_NEXT_RUNNING_VAR})) {
        return {Use::kPerChannel, kOut};
      }
      if (role == CKPY_PARTIALS) return {Use::kOwn, kIn};
      if (role == CKPY_TOTAL_COUNT) return {Use::kSingle, kOut};
      break;
    case CKPY_BATCHNORM_BACKWARD:
      if (role == CKPY_DY) return {Use::kLikeX, kIn, kRequired};
      if (is({CKPY_DX, CKPY_DRESIDUAL})) return {Use::kLikeX, kOut};
      if (is({CKPY_DSCALE, CKPY_DBIAS})) return {Use::kPerChannel, kOut};
      if (is({CKPY_MEAN, CKPY_INV_STD, CKPY_VAR, CKPY_TOTAL_DSCALE, CKPY_TOTAL_DBIAS})) {
        return {Use::kPerChannel, kIn};
      }
      if (role == CKPY_MASK) return {Use::kOwn, kIn};
      if (role == CKPY_TOTAL_COUNT) return {Use::kSingle, kIn};
      break;
    case CKPY_BATCHNORM_INFER:
      if (role == CKPY_MEAN) return {Use::kPerChannel, kIn, kRequired};
      if (is({CKPY_INV_STD, CKPY_VAR})) return {Use::kPerChannel, kIn};
      break;
    case CKPY_REDUCE:
      if (is({CKPY_Y, CKPY_INDICES})) return {Use::kPerChannel, kOut, role == CKPY_Y};
      break;
    case CKPY_MOMENTS:
      if (is({CKPY_MEAN, CKPY_VAR})) return {Use::kPerChannel, kOut, kRequired};
      break;
    case CKPY_L1_NORM_BACKWARD:
      if (role == CKPY_DX) return {Use::kLikeX, kOut, kRequired};
      if (role == CKPY_DY) return {Use::kSingle, kIn};
      break;
    case CKPY_CHECKSUM:
      if (role == CKPY_Y) return {Use::kOwn, kOut, kRequired};
      break;
  }
  return {};
}

uint32_t ckpy_problem::kept_axes() const {
  if (is_batchnorm()) {
    CKPY_REQUIRE(axis_count > 0,
                 "axis is missing; give the channel axis, -1 for NHWC or 1 for NCHW");
  } else if (!is_reduction()) {
    CKPY_REQUIRE(axis_count < 0, "%s takes no axis", ckpy::operation_name(operation));
  }
  const int rank = x().rank;
  uint32_t listed = 0;
  for (int index = 0; index < axis_count; ++index) {
    const int64_t axis = axes[index];
    CKPY_REQUIRE(rank > 0, "axis is %ld, but x has rank 0; give no axis", axis);
    CKPY_REQUIRE(axis >= -rank && axis < rank,
                 "axis %ld is out of range for x of rank %d; it must be from %d to %d", axis, rank,
                 -rank, rank - 1);
    const uint32_t bit = 1u << (axis < 0 ? axis + rank : axis);
    CKPY_REQUIRE(!(listed & bit), "axis %ld is repeated; give each axis once", axis);
    listed |= bit;
  }
  return is_batchnorm() || axis_count < 0 ? listed : ~listed & ((1u << rank) - 1);
}

ckpy::Tensor ckpy_problem::channel_tensor() const {
  const uint32_t kept = kept_axes();
  int64_t shape[CKPY_MAX_RANK];
  int32_t rank = 0;
  for (int axis = 0; axis < x().rank; ++axis) {
    if (kept >> axis & 1) shape[rank++] = x().shape[axis];
  }
  return ckpy::Tensor::describe(CKPY_MEAN, sum_dtype(), rank, shape, nullptr, false);
}

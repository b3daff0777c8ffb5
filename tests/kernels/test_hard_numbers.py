"""Values that defeat the obvious formulas, on every instance that takes them."""

import sys

import numpy as np
import pytest

from tests.support import data, reference
from tests.support.dtypes import BF16, F16, F32, F64, FLOATS
from tests.support.layer import Layer
from tests.support.tolerance import Expected, assert_identical, assert_matches

each_layout = pytest.mark.parametrize(
    "layout", [np.ascontiguousarray, data.channels_last], ids=["nchw", "nhwc"]
)


def _within(value, relative=0.0, absolute=0.0):
    return Expected(value, np.maximum(relative * np.abs(value), absolute))


@each_layout
@pytest.mark.parametrize("outlier", [False, True], ids=["plain", "first value 1e4"])
def test_cancellation(api, rng, layout, outlier):
    x = layout(rng.normal(1000, 0.1, (128, 8, 32, 32)).astype(F32))
    if outlier:
        x[0, :, 0, 0] = 1e4
    wide = x.astype(F64)
    mean, var = wide.mean((0, 2, 3), keepdims=True), wide.var((0, 2, 3), keepdims=True)
    y = _within((wide - mean) / np.sqrt(var + 1e-5), 3e-3, 3e-3)
    var = _within(var.ravel(), 1e-3)
    for forward in api.each_instance("batchnorm_forward", x, axis=1):
        assert_matches(forward.inv_std.astype(F64) ** -2 - 1e-5, var, "the variance")
        assert_matches(forward.y, y, "y")
    for moments in api.each_instance("moments", x, (0, 2, 3)):
        assert_matches(moments.var, var, "the variance")


@each_layout
@pytest.mark.parametrize(("dtype", "mean"), [(F32, 1e3), (F64, 1e12)], ids=["f32", "f64"])
def test_cancellation_in_the_other_passes(api, rng, layout, dtype, mean):
    layer = Layer(rng, (8, 8, 16, 16), dtype)
    layer.x, layer.dy = layout(layer.x / 10 + dtype.type(mean)), layout(layer.dy)
    layer.mean, layer.var = layer.mean / 10 + dtype.type(mean), layer.var / 100
    inputs = layer.x, layer.scale, layer.bias
    given = {"axis": 1, "mean": layer.mean, "var": layer.var}
    expected = layer.reference(mean=layer.mean, var=layer.var)
    for y in api.each_instance("batchnorm_infer", *inputs, **given):
        assert_matches(y, expected.y(), "y")
    gradients = expected.backward(layer.dy)
    for result in api.each_instance("batchnorm_backward", layer.dy, *inputs, **given):
        assert_matches(result.dscale, gradients.dscale, "dscale")
        assert_matches(result.dx, gradients.dx, "dx")
    layer.check_forward(api)
    layer.check_backward(api)


@pytest.mark.parametrize("dtype", FLOATS.values(), ids=list(FLOATS))
@pytest.mark.parametrize("value", [7.3, 1000.1])
@pytest.mark.parametrize("shape", [(64, 512, 1, 1), (7, 3, 40, 24), (4001, 8)], ids=str)
def test_a_constant_channel(api, rng, dtype, value, shape):
    layer = Layer(rng, shape, dtype)
    layer.x[...] = value
    bias = np.broadcast_to(layer.bias.astype(dtype), np.moveaxis(layer.x, 1, -1).shape)
    running = {"running_mean": layer.mean, "running_var": layer.var, "momentum": 1}
    inputs = layer.x, layer.scale, layer.bias
    for forward in api.each_instance("batchnorm_forward", *inputs, axis=1, **running):
        assert_identical(np.moveaxis(forward.y, 1, -1), bias, "y")
        assert not layer.var.any()
        layer.var[:] = 1
    for moments in api.each_instance("moments", layer.x, (0, *range(2, len(shape)))):
        assert (moments.mean == layer.x.flat[0]).all()
        assert not moments.var.any()


@pytest.mark.parametrize(("value", "relative"), [(1, 0), (0.1, 1e-4)])
def test_the_mean_of_forty_million_values(api, value, relative):
    x = np.full((10**7, 4, 2), value, F32)
    assert_matches(api.reduce(x, "mean", (0, 1)), _within(np.full(2, value), relative))


@pytest.mark.parametrize("shape", [(2**19, 2), (1, 2, 2**19)], ids=str)
def test_long_sums_on_every_instance(api, shape):
    # A flat f32 sum of this many tenths is off by half a percent.
    x, axes = np.full(shape, 0.1, F32), (0, *range(2, len(shape)))
    total = _within(np.full(2, 0.1 * 2**19), 1e-4)
    for result in api.each_instance("reduce", x, "sum", axes):
        assert_matches(result, total)
    for result in api.each_instance("reduce", x, "sum_squares", axes):
        assert_matches(result, total.scaled(0.1))
    given = {"axis": 1, "mean": np.zeros(2, F32), "inv_std": np.ones(2, F32)}
    for result in api.each_instance("batchnorm_backward", x, x, None, None, **given):
        assert_matches(result.dbias, total, "dbias")
        assert_matches(result.dscale, total.scaled(0.1), "dscale")


def test_the_variance_of_long_constant_columns(api):
    x = np.tile(np.array([100.1, -100.1], F32), (10**6, 1))
    for moments in api.each_instance("moments", x, 0):
        assert_matches(moments.var, _within(np.zeros(2), absolute=1e-6))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_halves_are_summed_in_a_wider_type(api, dtype):
    ones = np.ones(100_000, dtype)
    for nan in ("propagate", "omit"):
        for mean in api.each_instance("reduce", ones, "mean", nan=nan):
            assert mean == 1
    large = np.array([49152, -49152] * 8, dtype)
    assert api.moments(large).var == 49152**2
    assert api.reduce(large[:4] / dtype.type(2), "norm2") == 49152
    assert api.reduce(np.array([512, 512, 2**-10], dtype), "prod") == 256
    y = api.batchnorm_forward(large[:, None], axis=1).y
    assert y.ravel().tolist() == [1, -1] * 8


def test_backward_sums_past_the_largest_half(api, rng):
    x = rng.standard_normal((16, 224, 224, 3), F32).astype(F16)
    result = api.batchnorm_backward(np.ones_like(x), x, None, None, axis=-1)
    assert result.dbias.tolist() == [802816] * 3
    assert np.abs(result.dx.astype(F32)).max() <= 1e-3


@pytest.mark.parametrize(
    ("dtype", "exact", "rounded"),
    [
        (BF16, [3.14, 1 + 2**-8, 1 + 3 * 2**-8], [3.140625, 1, 1.015625]),
        (BF16, [-1 - 2**-8 - 2**-20, 3.4e38, np.nan], [-1 - 2**-7, np.inf, np.nan]),
        (F16, [1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520], [1, 1 + 2**-9, 65504, np.inf]),
        (F16, [2**-25, 3 * 2**-25, -(2**-15)], [0, 2**-23, -(2**-15)]),
    ],
)
def test_results_round_to_the_nearest_even(api, dtype, exact, rounded):
    bias = np.tile(np.array(exact, F32), 8)
    given = {"bias": bias, "axis": 1}
    statistics = {"mean": np.zeros_like(bias), "var": np.ones_like(bias)}
    for shape in ((16, len(bias), 1), (2, len(bias), 64)):
        x = np.zeros(shape, dtype)
        results = [
            *api.each_instance("batchnorm_infer", x, **statistics, **given),
            *(result.y for result in api.each_instance("batchnorm_forward", x, **given)),
        ]
        for y in results:
            expected = np.broadcast_to(np.tile(rounded, 8)[:, None], shape)
            np.testing.assert_array_equal(y.astype(F64), expected)
    for value, expected in zip(exact, rounded, strict=True):
        if np.isfinite(value):
            one = np.ones(1, dtype)
            assert float(api.reduce(one, "sum", alpha=value)) == expected
            assert float(api.l1_norm_backward(value, one)[0]) == expected


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_half_is_read_exactly(api, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 8)
    given = {"axis": 1, "mean": np.zeros(8, F32), "inv_std": np.ones(8, F32)}
    for y in api.each_instance("batchnorm_infer", x, **given):
        np.testing.assert_array_equal(y.astype(F32), x.astype(F32))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (F32, [1e20, 1, 1]),
        (F32, [1e-30]),
        (F32, [3e-44, 4e-44]),
        (F32, np.linspace(1e37, 2e37, 200)),
        (BF16, [1e30, 1e-30]),
        (F16, [6e-8] * 16),
        (F64, [1e200, 1, 1]),
        (F64, np.linspace(1e-200, 2e-200, 200)),
        (F64, [5e-324]),
        (F64, [1e145, 3e144, 1e-145, 3e-145]),
        (F64, [1e-144, 3e-145]),
    ],
)
def test_a_norm_has_the_range_of_its_type(api, dtype, values):
    rows = np.tile(np.array(values, dtype), (8, 1))
    for x, axis in ((rows, 1), (rows.T.copy(), 0)):
        expected = reference.reduce(x, "norm2", (axis,)).map(np.ravel)
        assert (expected.value > 0).all()
        for norm in api.each_instance("reduce", x, "norm2", axis):
            assert norm.all()
            assert_matches(norm, expected)


def test_the_floating_point_state_is_left_alone(api, rng):
    Layer(rng, (64, 16), F32).check_every_pass(api)
    api.reduce(np.ones(1000, F16), "sum")
    assert sys.float_info.min / 2 > 0
    assert api.reduce(np.full(64, sys.float_info.min / 64), "sum") == sys.float_info.min

"""Group norm through the Python interface. Its tiles are tried in test_instances.py."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ck_py as ck
from ck_py import plans
from tests.support import data
from tests.support.activations import BY_NAME, RELU
from tests.support.dtypes import BF16, F16, F32, F64, sum_dtype
from tests.support.groupnorm import GroupLayer, Groupnorm
from tests.support.tolerance import assert_identical, assert_matches

SILU = BY_NAME["silu"]
LAYOUTS = pytest.mark.parametrize("lay_out", [np.array, data.channels_last], ids=["first", "last"])


def test_the_reference_agrees_with_pytorch(rng):
    torch = pytest.importorskip("torch")
    layer = GroupLayer(rng, (3, 12, 5, 2), F64, groups=4, activation=SILU, residual=True)
    layer.bias = data.noise(rng, (3, 12), F64)
    inputs = [
        torch.tensor(one, requires_grad=True)
        for one in (layer.x, layer.scale, layer.bias, layer.residual)
    ]
    x, scale, bias, residual = inputs
    normalized = torch.nn.functional.group_norm(x, 4, scale)
    y = torch.nn.functional.silu(normalized + bias[..., None, None] + residual)
    gradients = torch.autograd.grad(y, inputs, torch.tensor(layer.dy))
    expected = layer.reference().backward(layer.dy, SILU)
    assert_matches(y.detach().numpy(), layer.reference().y(SILU))
    for name, gradient in zip(("dx", "dscale", "dbias", "dresidual"), gradients, strict=True):
        assert_matches(gradient.numpy(), getattr(expected, name), name)


@settings(max_examples=40)
@given(draws=st.data())
def test_any_shape_layout_and_fusion(api, draws):
    draw = draws.draw
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    groups, size = draw(st.integers(1, 5)), draw(st.sampled_from([1, 2, 3, 8, 10, 30]))
    shape = [draw(st.integers(1, 4)), *draw(st.lists(st.integers(1, 9), max_size=3))]
    axis = draw(st.integers(1, len(shape)))
    shape.insert(axis, groups * size)
    dtype = draw(st.sampled_from([F16, BF16, F32, F64]))
    activation = draw(st.sampled_from([None, RELU, SILU]))
    layer = GroupLayer(rng, shape, dtype, groups, axis, activation, draw(st.booleans()))
    for name in ("scale", "bias"):
        sizes = draw(st.sampled_from([None, shape[axis], (shape[0], shape[axis])]))
        kind = draw(st.sampled_from([dtype, sum_dtype(dtype)]))
        setattr(layer, name, sizes and data.noise(rng, sizes, kind))
    order = draw(st.permutations(range(len(shape))))
    steps = draw(
        st.lists(st.sampled_from([1, 1, 1, 1, 2]), min_size=len(shape), max_size=len(shape))
    )
    layer.x = data.laid_out(layer.x, order=order, steps=steps)
    if draw(st.booleans()):
        layer.dy = data.laid_out(layer.dy, order=order)
    layer.check_both_passes(api)
    if layer.residual is None:
        layer.check_backward(api)  # which recomputes the statistics


@pytest.mark.parametrize("samples", [512, 513, 16385])
def test_dscale_and_dbias_over_more_samples_than_one_launch_adds(api, rng, samples):
    layer = GroupLayer(rng, (samples, 3, 2), F32, groups=1)
    layer.check_both_passes(api)
    layer.scale = data.noise(rng, (samples, 3), F32)  # so that only dbias is a sum
    layer.check_both_passes(api)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@settings(max_examples=100)
@given(draws=st.data())
def test_many_small_samples(api, draws):
    draw = draws.draw
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    size = draw(st.sampled_from([1, 2, 3, 5, 8, 9, 15, 16, 17, 30, 64, 1000]))
    groups = draw(st.sampled_from([1, 2, 3, 7, 43] if size < 64 else [1, 3]))
    channels = groups * size
    places = draw(st.sampled_from([(), (), (2,), (3, 3), (36,)]))
    most = max(50, 150_000 // channels // math.prod(places))
    shape = (draw(st.integers(3, most)), *places, channels)
    dtype = draw(st.sampled_from([F16, BF16, F32, F64]))
    activation = draw(st.sampled_from([None, RELU, SILU]))
    layer = GroupLayer(rng, shape, dtype, groups, -1, activation, draw(st.booleans()))
    for name in ("scale", "bias"):
        sizes = draw(st.sampled_from([None, channels, channels, (shape[0], channels)]))
        kind = draw(st.sampled_from([dtype, sum_dtype(dtype)]))
        setattr(layer, name, sizes and data.noise(rng, sizes, kind))
    layer.check_both_passes(api)


@LAYOUTS
@pytest.mark.parametrize("shape", [(3, 24, 5, 7), (5, 9, 301, 7), (6, 64, 14, 14)])
def test_a_mask_needs_no_strided_tile(api, rng, lay_out, shape):
    layer = GroupLayer(rng, shape, F32, 3 if shape[1] % 3 == 0 else 32, 1, RELU, residual=True)
    layer.x, layer.dy, layer.residual = map(lay_out, (layer.x, layer.dy, layer.residual))
    forward, _ = layer.check_both_passes(api)
    if api.backend.target != "cpu" and shape[1] % 8:
        return  # a GPU's threads write whole bytes of it
    for name, arrays, more in (
        ("groupnorm_forward", (layer.x,), {"residual": layer.residual}),
        ("groupnorm_backward", (layer.dy, layer.x, None, None), {"mask": forward.mask}),
    ):
        offers = api.instances(name, *arrays, **layer.arguments | more)
        assert any(one.refusal is None and "strided" not in one.name for one in offers)


@LAYOUTS
def test_a_nan_stays_in_its_own_group_of_its_own_sample(api, rng, lay_out):
    x, dy = (lay_out(data.noise(rng, (3, 24, 4, 4), F16)) for _ in range(2))
    x[1, 4, 2, 3] = np.nan
    spoiled = np.zeros(x.shape, bool)
    spoiled[1, 3:6] = True
    arguments = {"groups": 8, "axis": 1, "activation": "silu"}
    for result in api.each_instance("groupnorm_forward", x, **arguments):
        assert np.array_equal(np.isnan(result.y), spoiled)
        assert np.argwhere(np.isnan(result.mean)).tolist() == [[1, 1]]
    arguments |= {"mean": result.mean, "inv_std": result.inv_std}
    for result in api.each_instance("groupnorm_backward", dy, x, None, None, **arguments):
        assert np.array_equal(np.isnan(result.dx), spoiled)
        assert np.flatnonzero(np.isnan(result.dscale)).tolist() == [3, 4, 5]


@LAYOUTS
@pytest.mark.parametrize("first", [1000, 1e4])
def test_a_large_mean_does_not_cancel(api, rng, lay_out, first):
    x = rng.normal(1000, 0.1, (2, 8, 64, 64)).astype(F32)
    x[:, :, 0, 0] = first
    wide = x.astype(F64).reshape(2, 2, -1)
    variance = wide.var(2)
    y = ((wide - wide.mean(2, keepdims=True)) / np.sqrt(variance + 1e-5)[..., None]).reshape(
        x.shape
    )
    for result in api.each_instance("groupnorm_forward", lay_out(x), groups=2, axis=1):
        np.testing.assert_allclose(result.inv_std**-2.0 - 1e-5, variance, rtol=1e-3)
        np.testing.assert_allclose(result.y, y, rtol=3e-3, atol=3e-3)


@LAYOUTS
@pytest.mark.parametrize("value", [7.3, 1000.1])
def test_a_constant_group_gives_the_bias(api, rng, lay_out, value):
    x, bias = lay_out(np.full((3, 40, 9, 8), value, F32)), data.noise(rng, 40, F32)
    for result in api.each_instance("groupnorm_forward", x, None, bias, groups=4, axis=1):
        assert (result.y == bias[:, None, None]).all()
        assert (result.mean == F32.type(value)).all()


def test_sums_of_halves_do_not_overflow(api, rng):
    x = data.noise(rng, (2, 256, 256, 3), F16)
    result = api.groupnorm_backward(np.ones_like(x), x, None, None, groups=1, axis=-1)
    assert result.dbias.tolist() == [2 * 256 * 256] * 3
    assert np.abs(result.dx).max() < 1e-3


def test_a_scale_of_zero_still_gets_its_share_of_dx(api, rng):
    layer = GroupLayer(rng, (2, 6, 10), F32, groups=2)
    layer.scale[1] = 0
    assert (layer.check_both_passes(api)[1].dx[:, 1] != 0).all()


def test_a_group_wider_than_any_tile(api, rng):
    for axis, shape in ((1, (2, 2500, 9)), (2, (2, 9, 2504))):
        GroupLayer(rng, shape, F32, 1, axis, SILU).check_both_passes(api)


def test_strides_and_alignment_change_nothing(api, rng):
    layer = GroupLayer(rng, (3, 12, 5, 4), F32, groups=3, activation=SILU)
    layer.x = data.laid_out(layer.x, steps=(-1, 1, 2, -1), offset=4)
    layer.dy = np.broadcast_to(layer.dy[:1, :, :1], layer.x.shape)
    layer.scale = data.laid_out(data.noise(rng, (3, 12), F32), order=(1, 0), steps=(2, -1))
    layer.bias = np.broadcast_to(layer.bias, (3, 12))
    layer.check_both_passes(api)
    layer.check_backward(api)


@LAYOUTS
def test_in_place(api, rng, lay_out):
    layer = GroupLayer(rng, (2, 16, 6, 8), F16, groups=4, activation=SILU)
    layer.x, layer.dy = lay_out(layer.x), lay_out(layer.dy)
    layer.check_backward(api, in_place=True)
    apart = layer.check_forward(api).y
    assert layer.check_forward(api, out=layer.x).y is layer.x
    assert_identical(layer.x, apart)


def test_big_endian_arrays(rng):
    x = data.noise(rng, (2, 4, 5), F32)
    swapped = ck.groupnorm_forward(x.astype(">f4"), groups=2, axis=1)
    assert_identical(swapped.y, ck.groupnorm_forward(x, groups=2, axis=1).y)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_without_elements_the_gradients_of_the_parameters_are_zero(api, shape):
    x = np.empty(shape, F32)
    forward = api.groupnorm_forward(x, groups=2, axis=1)
    assert forward.y.shape == shape
    assert forward.mean.shape == (shape[0], 2)
    assert np.isfinite(forward.inv_std).all()
    for saved in ({}, {"mean": forward.mean, "inv_std": forward.inv_std}):
        for result in api.each_instance(
            "groupnorm_backward", x, x, None, None, groups=2, axis=1, **saved
        ):
            assert result.dscale.tolist() == result.dbias.tolist() == [0] * 4


def _ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 4}, "6 channels on axis 1, which do not divide into 4 groups"),
        ({"groups": 12}, "do not divide into 12 groups"),
        ({"groups": 0}, "groups is 0"),
        ({"groups": -3}, "groups is -3"),
        ({"groups": 2**70}, "groups is 1180"),
        ({"groups": 3.0}, r"groups is 3\.0"),
        ({"groups": True}, "groups is True"),
        ({"groups": None}, "groups is None"),
        ({"axis": 0}, "that of the samples"),
        ({"axis": (1, 2)}, "one axis of channels"),
        ({"axis": 3}, "x has rank 3"),
        ({"scale": _ones(3)}, r"scale has shape \(3,\); it must be \(6,\), or \(2, 6\)"),
        ({"bias": _ones(3, 6)}, r"bias has shape \(3, 6\)"),
        ({"bias": _ones(6, 2)}, r"bias has shape \(6, 2\)"),
        ({"scale": _ones(2, 6, 5)}, r"scale has shape \(2, 6, 5\)"),
        ({"scale": _ones()}, r"scale has shape \(\)"),
        ({"scale": _ones(6, dtype=F64)}, "scale has dtype f64"),
        ({"residual": _ones(2, 6, 4)}, "residual has shape"),
        ({"epsilon": -1}, "epsilon is -1"),
        ({"mean": _ones(2, 3)}, "mean is given without"),
        ({"mean": _ones(2, 6), "inv_std": _ones(2, 6)}, r"must be \(2, 3\), samples by groups"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(change, message):
    x, out = _ones(2, 6, 5), np.full((2, 6, 5), 7, F32)
    good = {"scale": None, "bias": None, "groups": 3, "axis": 1, "out": out}
    ck.groupnorm_forward(x, groups=3, axis=1), ck.groupnorm_forward(x, groups=1, axis=1)
    calls = [
        (ck.groupnorm_backward, (x, x)),
        *[(ck.groupnorm_forward, (x,))] * ("mean" not in change),
    ]
    for function, arrays in calls:
        with pytest.raises(ck.ArgumentError, match=message):
            function(*arrays, **good | change)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (_ones(6), "rank 1; groupnorm needs from 2"),
        (_ones(*[1] * 7, 2), "rank 8; groupnorm needs from 2 to 7"),
        (_ones(2, 0), "x has 0 channels"),
        (_ones(2, 2, dtype=np.int32), "x has dtype i32"),
    ],
)
def test_an_x_that_has_no_groups_is_refused(x, message):
    with pytest.raises(ck.ArgumentError, match=message):
        ck.groupnorm_forward(x, groups=2, axis=-1)


def test_a_mask_is_refused_in_another_memory_order(rng):
    x = data.noise(rng, (2, 4, 3, 5), F32)
    arguments = {"groups": 2, "axis": 1, "activation": "relu"}
    mask = ck.groupnorm_forward(x, residual=x, **arguments).mask
    with pytest.raises(ck.ArgumentError, match="memory order"):
        ck.groupnorm_backward(x, data.channels_last(x), None, None, mask=mask, **arguments)


@pytest.mark.parametrize("axis", [1, -1])
def test_the_workspace_does_not_grow_with_the_data(api, axis):
    def most(side):
        x = np.empty((4, 64, side, 4096) if axis == 1 else (4, side, 4096, 64), F16)
        offers = api.instances("groupnorm_backward", x, x, None, None, groups=32, axis=axis)
        return max(offer.workspace_size for offer in offers)

    assert most(64) <= 2 * most(16) < 2**23


def test_plans(rng):
    layer = GroupLayer(rng, (2, 5, 6), F32, groups=3, axis=-1, activation=SILU)
    shapes = {"x": (2, 5, 6), "y": (2, 5, 6), "out": (2, 5, 6), "dy": (2, 5, 6), "dx": (2, 5, 6)}
    shapes |= dict.fromkeys(("scale", "bias", "dscale"), (1, 1, 6)) | {"dbias": (2, 6)}
    shapes |= dict.fromkeys(("mean", "inv_std", "var"), (2, 3))
    tensors = {
        name: plans.Tensor(uid, shape, "f32") for uid, (name, shape) in enumerate(shapes.items())
    }
    arrays = {name: np.full(shape, np.nan, F32) for name, shape in shapes.items()}
    for name in ("x", "dy", "scale", "bias"):
        arrays[name][...] = getattr(layer, name)

    def run(parameters, names, **more):
        given = {name: tensors[name] for name in ("x", "scale", "bias", "mean", "inv_std", *names)}
        plan = plans.Plan(parameters(groups=3, axis=-1, **given, **more), device="cpu")
        buffers = {tensors[name].uid: array for name, array in arrays.items()}
        plan.execute(buffers, np.empty(plan.workspace_size + 16, np.uint8))

    silu = plans.FusedActivation("silu", tensors["y"].uid, tensors["out"])
    run(plans.GroupnormForward, ("y", "var"), activation=silu)
    run(plans.GroupnormBackward, ("dy", "dx", "dscale", "dbias"), activation="silu")
    rows = np.tile(layer.bias, (2, 1))
    expected = Groupnorm(layer.x, arrays["scale"], rows, groups=3, axis=-1)
    assert_matches(arrays["out"], expected.y(SILU))
    assert_matches(arrays["var"], expected.var)
    for name in ("dx", "dscale", "dbias"):
        assert_matches(arrays[name], getattr(expected.backward(layer.dy, SILU), name), name)

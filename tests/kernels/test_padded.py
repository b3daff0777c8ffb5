"""Batchnorm over padded batches. Its tiles are tried in test_variants.py."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ck_py as ck
from ck_py import plans
from tests.support import backends, data
from tests.support.dtypes import BOOL, F32
from tests.support.guarded import Call
from tests.support.padded import Padded
from tests.support.tolerance import assert_matches

pytestmark = pytest.mark.usefixtures("on_demand")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        backends.parametrize_for_variants(metafunc)


def _sequences(rng, lengths, channels=5, longest=21):
    """As (N, C, T), with NaN in the padding."""
    valid = np.arange(longest) < np.array(lengths)[:, None, None]
    x, dy = (data.features(rng, (len(lengths), channels, longest), F32, (1,)) for _ in range(2))
    return np.where(valid, x, F32.type("nan")), np.where(valid, dy, F32.type("nan")), valid


def test_it_is_pytorchs_batchnorm_of_the_gathered_elements(api, rng):
    torch = pytest.importorskip("torch")
    x, dy, valid = _sequences(rng, [21, 0, 7, 1])
    scale, bias, mean = (data.noise(rng, 5, F32) for _ in range(3))
    running = {"running_mean": mean, "running_var": data.positive(rng, 5, F32)}

    def gathered(array):
        return torch.tensor(array.transpose(0, 2, 1)[valid[:, 0]], dtype=torch.float64)

    leaves = [gathered(x), *(torch.tensor(one, dtype=torch.float64) for one in (scale, bias))]
    rows, *parameters = (leaf.requires_grad_() for leaf in leaves)
    statistics = [torch.tensor(one, dtype=torch.float64) for one in running.values()]
    y = torch.nn.functional.batch_norm(rows, *statistics, *parameters, training=True)
    dx, dscale, dbias = torch.autograd.grad(y, leaves, gathered(dy))
    inferred = torch.nn.functional.batch_norm(rows, *statistics, *parameters)

    arguments = {"axis": 1, "valid": valid}
    forward = api.batchnorm_forward(x, scale, bias, **running, **arguments)
    backward = api.batchnorm_backward(dy, x, scale, bias, **arguments)
    ours = api.batchnorm_infer(x, scale, bias, mean=mean, var=running["running_var"], **arguments)
    for got, wanted in ((forward.y, y), (backward.dx, dx), (ours, inferred)):
        np.testing.assert_allclose(gathered(got), wanted.detach(), rtol=1e-5, atol=2e-6)
        assert (got[~np.broadcast_to(valid, x.shape)] == 0).all()
    small = (backward.dscale, backward.dbias, *running.values())
    for got, wanted in zip(small, (dscale, dbias, *statistics), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


@settings(max_examples=60)
@given(draws=st.data())
def test_any_shape_layout_and_broadcast(api, draws):
    draw = draws.draw
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8, 19, 40]), min_size=2, max_size=4))
    axis = draw(st.integers(0, len(shape) - 1))

    def scattered(values):
        steps = [draw(st.sampled_from([1, 1, 1, 1, 1, 2])) for _ in values.shape]
        return data.laid_out(values, order=draw(st.permutations(range(values.ndim))), steps=steps)

    sizes = [1 if one == axis or draw(st.integers(0, 3)) == 0 else n for one, n in enumerate(shape)]
    valid = rng.random(sizes) < draw(st.sampled_from([0.2, 0.8]))
    valid.reshape(-1)[-1] = True
    while valid.ndim > 1 and len(valid) == 1 and draw(st.booleans()):
        valid = valid[0]
    x = scattered(np.where(valid, data.features(rng, shape, F32, (axis,)), F32.type("inf")))
    scale, bias = (data.noise(rng, shape[axis], F32) for _ in range(2))
    arguments = {"axis": axis, "valid": scattered(valid)}
    forward = api.batchnorm_forward(x, scale, bias, **arguments)
    expected = Padded(x, scale, bias, **arguments)
    assert_matches(forward.y, expected.y(), "y")
    dy = np.empty_like(x)
    dy[...] = expected.off_the_kinks(data.noise(rng, shape, F32), None)
    saved = draw(st.sampled_from([{}, {"mean": forward.mean, "inv_std": forward.inv_std}]))
    backward = api.batchnorm_backward(dy, x, scale, bias, **arguments, **saved)
    gradients = Padded(x, scale, bias, **arguments, **saved).backward(dy)
    for name in ("dx", "dscale", "dbias"):
        assert_matches(getattr(backward, name), getattr(gradients, name), name)


@pytest.mark.parametrize("lengths", [[0, 0], []])
def test_with_nothing_valid_it_is_an_empty_batch(api, rng, lengths):
    x, dy, valid = _sequences(rng, lengths)
    mean, var = np.full(5, 3, F32), np.full(5, 2, F32)
    arguments = {"axis": 1, "valid": valid}
    for result in api.each_instance(
        "batchnorm_forward", x, running_mean=mean, running_var=var, **arguments
    ):
        assert (result.y == 0).all()
        assert np.isfinite([result.mean, result.inv_std]).all()
        assert (mean.tolist(), var.tolist()) == ([3] * 5, [2] * 5)
    for result in api.each_instance("batchnorm_backward", dy, x, None, None, **arguments):
        assert (result.dx == 0).all()
        assert result.dscale.tolist() == result.dbias.tolist() == [0] * 5


@pytest.mark.parametrize("lay_out", [np.array, data.channels_last], ids=["first", "last"])
@pytest.mark.parametrize("first", [1000, 1e4])
def test_a_large_mean_does_not_cancel_after_padding(api, rng, lay_out, first):
    x = rng.normal(1000, 0.1, (64, 8, 1024)).astype(F32)
    valid = rng.random((64, 1, 1024)) < 0.9
    valid[:20], valid[20, 0, 0], x[20, :, 0] = False, True, first
    x = lay_out(np.where(valid, x, F32.type(0)))
    variance = x.transpose(0, 2, 1)[valid[:, 0]].var(0, dtype=np.float64)
    for result in api.each_instance("batchnorm_forward", x, axis=1, valid=valid):
        np.testing.assert_allclose(result.inv_std**-2.0 - 1e-5, variance, rtol=1e-3)


@pytest.mark.parametrize("channels", [1, 2, 3, 7, 12, 16, 23])
@pytest.mark.parametrize("more", [0, 3])  # a GPU folds 704 rows into whole vectors, and not 701
def test_narrow_rows_that_are_read_several_at_a_time(api, rng, channels, more):
    shape = (3, (30_011 // channels if api.backend.target == "cpu" else 701) + more, channels)
    valid = rng.random((*shape[:2], 1)) < 0.7
    valid[0, :300] = False
    # Finite, so that no run could take it for its center unnoticed.
    x = np.where(valid, data.features(rng, shape, F32, (2,)), F32.type(1e30))
    scale, bias = (data.noise(rng, channels, F32) for _ in range(2))
    dy, arguments = data.noise(rng, shape, F32), {"axis": 2, "valid": valid}
    expected = Padded(x, scale, bias, **arguments)
    for result in api.each_instance("batchnorm_forward", x, scale, bias, **arguments):
        assert_matches(result.y, expected.y(), "y")
    gradients = expected.backward(dy)
    for result in api.each_instance("batchnorm_backward", dy, x, scale, bias, **arguments):
        for name in ("dx", "dscale", "dbias"):
            assert_matches(getattr(result, name), getattr(gradients, name), name)


def test_a_constant_channel_gives_the_bias(api, rng):
    valid = rng.random((9, 1, 64)) < 0.5
    x, bias = np.where(valid, F32.type(1000.1), np.zeros((8, 1), F32)), data.noise(rng, 8, F32)
    for result in api.each_instance("batchnorm_forward", x, None, bias, axis=1, valid=valid):
        assert np.array_equal(result.y, np.where(valid, bias[:, None], 0))


def test_ranks_with_one_that_is_all_padding_are_one_batch(backend, rng):
    x, dy, valid = _sequences(rng, [21, 4, 9, 0, 0, 13])
    ranks, whole = (slice(0, 3), slice(3, 5), slice(5, 6)), Padded(x, valid=valid, axis=1)
    channels, single = np.empty(5, F32), np.empty(1, F32)

    def on_each(operation, inputs, outputs, axes=(1,)):
        for rank in ranks:
            own = {"x": x[rank].copy(), "valid": valid[rank]} | inputs
            own |= {"dy": dy[rank].copy()} if "backward" in operation else {}
            wanted = {role: own["x"] if like is x else like for role, like in outputs.items()}
            call = Call(operation, own, wanted, axes)
            yield call.run(backend, call.plan(backend))

    local = on_each(
        "moments", {}, {"mean": channels, "var": channels, "total_count": single}, (0, 2)
    )
    partials = np.stack(
        [np.concatenate([one["mean"], one["var"], one["total_count"]]) for one in local]
    )
    assert partials[:, -1].tolist() == [34, 0, 13]
    outputs = {"y": x, "mean": channels, "inv_std": channels, "total_count": single}
    forward = list(on_each("batchnorm_forward", {"partials": partials}, outputs))
    assert_matches(np.concatenate([one["y"] for one in forward]), whole.y(), "y")

    saved = {role: forward[0][role].copy() for role in ("mean", "inv_std")}
    sums = list(on_each("batchnorm_backward", saved, {"dscale": channels, "dbias": channels}))
    totals = {f"total_{role}": sum(one[role] for one in sums) for role in ("dscale", "dbias")}
    totals["total_count"] = forward[0]["total_count"].copy()
    dx = np.concatenate(
        [one["dx"] for one in on_each("batchnorm_backward", saved | totals, {"dx": x})]
    )
    assert_matches(dx, Padded(x, valid=valid, axis=1, **saved).backward(dy).dx, "dx")


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        (np.ones((2, 1, 4), F32), "valid has dtype f32; it must be bool"),
        (np.ones((2, 1, 4), np.uint8), "valid has dtype u8; it must be bool"),
        (np.ones((2, 3, 4), BOOL), "size 1 on the channel axis"),
        (np.ones((3, 4), BOOL), "size 1 on the channel axis"),
        (np.ones((2, 4), BOOL), r"valid has shape \(2, 4\), which does not broadcast"),
        (np.ones((2, 1, 5), BOOL), "does not broadcast"),
        (np.ones((1, 2, 1, 4), BOOL), "does not broadcast"),
        ([True] * 4, "valid is a list"),
    ],
)
def test_a_wrong_valid_is_named_and_nothing_is_written(valid, message):
    x, out, mean, var = (np.full(shape, 7, F32) for shape in ((2, 3, 4), (2, 3, 4), 3, 3))
    arguments = {"axis": 1, "valid": valid, "out": out}
    for call in (
        lambda: ck.batchnorm_forward(x, running_mean=mean, running_var=var, **arguments),
        lambda: ck.batchnorm_backward(x, x, None, None, **arguments),
        lambda: ck.batchnorm_infer(x, mean=mean, var=var, **arguments),
    ):
        with pytest.raises(ck.ArgumentError, match=message):
            call()
    assert all((array == 7).all() for array in (out, mean, var))


def test_a_plan_reads_valid_at_each_execute(rng):
    x = data.noise(rng, (3, 5, 21), F32)
    tensors = plans.Tensor(1, x.shape, "f32"), plans.Tensor(2, x.shape, "f32")
    marks = plans.Tensor(3, (3, 1, 21), "bool")
    parameters = plans.BatchnormForward(x=tensors[0], y=tensors[1], valid=marks, axis=1)
    plan, y = plans.Plan(parameters, device="cpu"), np.empty_like(x)
    for _ in range(2):
        valid = rng.random(marks.shape) < 0.5
        plan.execute({1: x, 2: y, 3: valid}, np.empty(plan.workspace_size, np.uint8))
        assert_matches(y, Padded(x, valid=valid, axis=1).y())

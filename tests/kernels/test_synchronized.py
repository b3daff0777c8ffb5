"""The steps of synchronized batchnorm in the C interface give what one batch would."""

import numpy as np
import pytest

from generator import Instance, catalog
from tests.support.activations import RELU
from tests.support.dtypes import F16, F64, sum_dtype
from tests.support.guarded import Call, RefusedError
from tests.support.layer import Layer
from tests.support.tolerance import assert_matches

pytestmark = [
    pytest.mark.parametrize(
        ("dtype", "activation"), [(F16, RELU), (F64, None)], ids=["f16", "f64"]
    ),
    pytest.mark.parametrize("shape", [(400, 24), (4, 5, 136)], ids=str),
]


def _shards(array):
    """Three ranks: with three quarters of the batch, with the rest, and with nothing."""
    return [shard.copy() for shard in np.split(array, [len(array) * 3 // 4, len(array)])]


def _run(backend, call):
    return call.run(backend, call.plan(backend))


def _on_each_instance(backend, call):
    kernel = Instance.parse(call.plan(backend).instance).kernel
    for instance in catalog(backend.target):
        if instance.kernel == kernel:
            try:
                plan = call.plan(backend, instance.name)
            except RefusedError:
                continue
            print("on", instance.name)  # shown if the test fails
            yield call.run(backend, plan)


def _per_channel(layer, *roles):
    return {role: np.empty_like(layer.mean) for role in roles}


def test_forward(backend, rng, dtype, activation, shape):
    layer = Layer(rng, shape, dtype)
    expected = layer.reference()
    rows = []
    for x in _shards(layer.x):
        call = Call("moments", {"x": x}, _per_channel(layer, "mean", "var"), expected.axes)
        moments = _run(backend, call)
        rows.append([*moments["mean"], *moments["var"], x.size // shape[1]])
    inputs = {
        "scale": layer.scale,
        "bias": layer.bias,
        "running_mean": layer.mean,
        "running_var": layer.var,
        "partials": np.array(rows, sum_dtype(dtype)),
    }
    statistics = {
        "mean": expected.channels(expected.mean),
        "inv_std": expected.channels(expected.inv_std),
    }
    running = expected.running(layer.mean, layer.var)
    statistics |= zip(("next_running_mean", "next_running_var"), running, strict=True)
    outputs = _per_channel(layer, *statistics) | {"total_count": np.empty(1, sum_dtype(dtype))}

    for rank, x in enumerate(_shards(layer.x)):
        call = Call("batchnorm_forward", inputs | {"x": x}, outputs | {"y": x}, (1,))
        call.activation = activation
        y = expected.y(activation).map(lambda whole, rank=rank: _shards(whole)[rank])
        for results in _on_each_instance(backend, call):
            assert results["total_count"] == expected.count
            for role, value in (statistics | {"y": y}).items():
                assert_matches(results[role], value, f"rank {rank}'s {role}")


def test_backward(backend, rng, dtype, activation, shape):
    layer = Layer(rng, shape, dtype)
    expected = layer.reference(mean=layer.mean, inv_std=layer.var)
    dy = expected.off_the_kinks(layer.dy, activation)
    gradients = expected.backward(dy, activation)
    shared = {"scale": layer.scale, "bias": layer.bias, "mean": layer.mean, "inv_std": layer.var}
    ranks = [
        shared | {"x": x, "dy": dy} for x, dy in zip(_shards(layer.x), _shards(dy), strict=True)
    ]

    def step(inputs, outputs):
        return Call("batchnorm_backward", inputs, outputs, (1,), activation=activation)

    sums = [_run(backend, step(rank, _per_channel(layer, "dscale", "dbias"))) for rank in ranks]
    totals = {f"total_{role}": sum(rank[role] for rank in sums) for role in ("dscale", "dbias")}
    assert_matches(totals["total_dscale"], gradients.dscale, "dscale")
    assert_matches(totals["total_dbias"], gradients.dbias, "dbias")

    totals["total_count"] = np.array([expected.count], sum_dtype(dtype))
    for rank, inputs in enumerate(ranks):
        dx = gradients.dx.map(lambda whole, rank=rank: _shards(whole)[rank])
        for results in _on_each_instance(backend, step(inputs | totals, {"dx": inputs["dy"]})):
            assert_matches(results["dx"], dx, f"rank {rank}'s dx")

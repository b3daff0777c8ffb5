"""Plans in hipDNN's convention."""

import logging
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import ck_py as ck
from ck_py import plans
from ck_py.plans import FusedActivation, Plan, Scalar, Tensor

SHAPE, NHWC = (4, 8, 5, 5), (200, 1, 40, 8)
X, Y, Z = (Tensor(uid, SHAPE, "f32", NHWC) for uid in (1, 2, 3))
SCALE, BIAS, MEAN, INV_STD = (Tensor(uid, (1, 8, 1, 1), "f32") for uid in (4, 5, 6, 7))
OLD_MEAN, OLD_VAR, NEW_MEAN, NEW_VAR = (Tensor(uid, (8,), np.float32) for uid in (8, 9, 10, 11))
PLAIN = plans.BatchnormForward(x=X, y=Y, axis=1)
FULL = replace(
    PLAIN,
    scale=SCALE,
    bias=BIAS,
    mean=MEAN,
    inv_std=INV_STD,
    running_mean=OLD_MEAN,
    running_var=OLD_VAR,
    next_running_mean=NEW_MEAN,
    next_running_var=NEW_VAR,
)
# Recomputing the statistics takes a workspace on every target.
RECOMPUTING = plans.BatchnormBackward(x=X, dy=Y, dx=Z, scale=None, bias=None, axis=1)


@pytest.fixture
def buffers(rng):
    full = {uid: rng.normal(1, 2, (4, 5, 5, 8)).astype("f4") for uid in (1, 2, 3)}
    channels = {uid: rng.uniform(1, 2, 8).astype("f4") for uid in range(4, 12)}
    return {uid: array.transpose(0, 3, 1, 2) for uid, array in full.items()} | channels


def execute(backend, parameters, buffers, **options):
    """Runs on copies of `buffers` on the backend, and gives them back."""
    plan = Plan(parameters, device=str(backend.device), **options)
    given = {u: backend.put(b) if isinstance(b, np.ndarray) else b for u, b in buffers.items()}
    plan.execute(given, backend.put(np.full(plan.workspace_size + 1, 0xFF, np.uint8)))
    return {u: backend.get(given[u]) for u, b in buffers.items() if isinstance(b, np.ndarray)}


def normalised(buffers, epsilon=1e-5):
    x = buffers[1].astype("f8")
    mean, var = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
    return (x - mean) / np.sqrt(var + epsilon)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("late", [False, True], ids=["fixed", "at-run-time"])
def test_forward_with_everything(backend, buffers, late):
    scalars = {"epsilon": 0.5, "momentum": 0.25}
    if late:
        buffers |= {20: 0.5, 21: np.float32(0.25)}
        scalars = {"epsilon": Scalar(20), "momentum": Scalar(21)}
    after = execute(backend, replace(FULL, **scalars), buffers)
    x, (scale, bias) = buffers[1].astype("f8"), (buffers[uid][:, None, None] for uid in (4, 5))
    assert_close(after[2], normalised(buffers, 0.5) * scale + bias)
    assert_close(after[6], x.mean((0, 2, 3)))
    assert_close(after[7], (x.var((0, 2, 3)) + 0.5) ** -0.5)
    assert_close(after[10], 0.75 * buffers[8] + 0.25 * x.mean((0, 2, 3)))
    assert_close(after[11], 0.75 * buffers[9] + 0.25 * x.var((0, 2, 3), ddof=1))
    np.testing.assert_array_equal([after[8], after[9]], [buffers[8], buffers[9]])


@pytest.mark.parametrize("alias", ["by UID", "by buffer"])
def test_running_statistics_may_be_updated_in_place(buffers, alias):
    parameters = replace(FULL, next_running_mean=OLD_MEAN) if alias == "by UID" else FULL
    plan, expected = Plan(parameters, device="cpu"), buffers[8].copy()
    for _ in range(3):
        plan.execute(buffers | {10: buffers[8]}, bytearray(plan.workspace_size))
        expected = 0.9 * expected + 0.1 * buffers[1].mean((0, 2, 3), "f8")
    assert_close(buffers[8], expected)


def test_the_tensor_before_an_activation_needs_no_buffer(backend, buffers):
    fused = replace(PLAIN, activation=FusedActivation("relu", input_uid=Y.uid, output=Z))
    after = execute(backend, fused, {1: buffers[1], 3: buffers[3]})
    assert_close(after[3], np.maximum(normalised(buffers), 0))


def test_every_other_operation_matches_its_function(backend, api, buffers):
    x, dy, scale, mean, var = (buffers[uid] for uid in (1, 2, 4, 8, 9))
    axes = (0, 2, 3)

    backward = replace(RECOMPUTING, scale=SCALE, dscale=NEW_MEAN, dbias=NEW_VAR)
    after, expected = (
        execute(backend, backward, buffers),
        api.batchnorm_backward(dy, x, scale, None, axis=1),
    )
    assert_close(after[3], expected.dx)
    assert_close([after[10], after[11]], [expected.dscale, expected.dbias])

    infer = plans.BatchnormInfer(x=X, y=Y, axis=1, mean=OLD_MEAN, var=OLD_VAR, epsilon=1)
    expected = api.batchnorm_infer(x, axis=1, mean=mean, var=var, epsilon=1)
    assert_close(execute(backend, infer, buffers)[2], expected)

    blend = plans.Reduce(x=X, y=OLD_MEAN, op="mean", axis=axes, alpha=2, beta=Scalar(20))
    assert_close(execute(backend, blend, buffers | {20: 3})[8], 2 * x.mean(axes, "f8") + 3 * mean)

    indexed = plans.Reduce(x=X, y=Tensor(20, (), "f32"), indices=Tensor(21, (), "i64"), op="max")
    after = execute(backend, indexed, {1: x, 20: np.zeros((), "f4"), 21: np.zeros((), "i8")})
    assert (after[20], after[21]) == (x.max(), x.argmax())

    after = execute(backend, plans.Moments(x=X, mean=MEAN, var=NEW_VAR, axis=axes), buffers)
    assert_close([after[6], after[11]], [x.mean(axes, "f8"), x.var(axes, "f8")])

    for dout, given in ((3, 0), (Scalar(20), 3.0), (Tensor(20, (), "f32"), np.full((), 3, "f4"))):
        after = execute(backend, plans.L1NormBackward(x=X, dx=X, dout=dout), {1: x, 20: given})
        np.testing.assert_array_equal(after[1], 3 * np.sign(x))

    words = plans.Checksum(x=Tensor(1, (8,), "u8"), y=Tensor(2, (2,), "i32"), start_word=Scalar(3))
    given = {1: np.array([5, 7], "<u4").view("u1"), 2: np.zeros(2, "i4"), 3: 10}
    assert execute(backend, words, given)[2].tolist() == [5 * 11 + 7 * 12, 7]


def test_buffers_may_be_addresses(buffers):
    plan = Plan(RECOMPUTING, device="cpu")
    workspace = np.empty(plan.workspace_size, np.uint8)
    expected = ck.batchnorm_backward(buffers[2], buffers[1], None, None, axis=1).dx
    for kind in (int, np.uint64):
        buffers[3][...] = 0
        addresses = {u: kind(b.__array_interface__["data"][0]) for u, b in buffers.items()}
        plan.execute(addresses, workspace.__array_interface__["data"][0], stream=0)
        np.testing.assert_array_equal(buffers[3], expected)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        (
            "must be that of the batchnorm's output, 2",
            {"activation": FusedActivation("relu", 1, Z)},
        ),
        ("UID 2 must be its own", {"activation": FusedActivation("relu", 2, Y)}),
        ("it must be FusedActivation", {"activation": "relu"}),
        ("running_mean is given without next_running_var", {"next_running_var": None}),
        ("mean is given without inv_std", {"inv_std": None}),
        ("scale and bias share UID 4", {"bias": Tensor(4, (8,), "f32")}),
        ("x and epsilon share UID 1", {"epsilon": Scalar(1)}),
        ("scale has shape", {"scale": Tensor(4, (7,), "f32")}),
        ("y has dtype f64", {"y": replace(Y, dtype="f64")}),
        ("scale is a ndarray", {"scale": np.ones(8)}),
        ("epsilon is -1", {"epsilon": -1}),
        ("momentum is 'high'", {"momentum": "high"}),
        ("64 bits", {"y": Tensor(2, (2**70,), "f32")}),
    ],
)
def test_bad_parameters_are_refused(message, changes):
    with pytest.raises(ck.ArgumentError, match=re.escape(message)):
        Plan(replace(FULL, **changes), device="cpu")


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def shifted(array):
    memory = np.zeros(array.size + 1, array.dtype)
    return np.ndarray(array.shape, array.dtype, memory, array.itemsize, array.strides)


@pytest.mark.parametrize(
    ("status", "message", "uid", "change"),
    [
        ("BUFFER_MISSING", "UID 2 (dy)", 2, lambda dy: None),
        ("BUFFER_MISSING", "dy is missing", 2, lambda dy: 0),
        ("BUFFER_MISSING", "UID 20 (epsilon)", 20, lambda epsilon: None),
        ("BUFFER_MISMATCH", "UID 2 (dy) has dtype f64", 2, lambda dy: dy.astype("f8")),
        ("BUFFER_MISMATCH", "byte-swapped", 2, lambda dy: dy.astype(">f4")),
        ("BUFFER_MISMATCH", "UID 2 (dy) has shape (3,", 2, lambda dy: dy[:3]),
        ("BUFFER_MISMATCH", "byte strides", 2, np.ascontiguousarray),
        ("BUFFER_MISMATCH", "alignment", 2, shifted),
        ("BUFFER_MISMATCH", "is a list", 2, np.ndarray.tolist),
        ("BUFFER_MISMATCH", "no address", 2, lambda dy: -16),
        ("BUFFER_MISMATCH", "UID 3 (dx) is read-only", 3, read_only),
        ("BUFFER_MISMATCH", "looks like an address", 20, lambda epsilon: 1 << 40),
        ("BUFFER_MISMATCH", "one element", 20, lambda epsilon: np.ones(2)),
        ("INVALID_ARGUMENT", "epsilon is -1", 20, lambda epsilon: -1.0),
        ("WORKSPACE_TOO_SMALL", "has 0 bytes", "workspace", lambda workspace: None),
        ("WORKSPACE_TOO_SMALL", "has 0 bytes", "workspace", lambda workspace: 0),
        ("WORKSPACE_TOO_SMALL", "this plan needs", "workspace", lambda workspace: workspace[:-1]),
        ("BUFFER_MISMATCH", "strided", "workspace", lambda workspace: workspace[::-1]),
    ],
)
def test_bad_buffers_give_a_status_and_nothing_is_written(buffers, status, message, uid, change):
    plan = Plan(replace(RECOMPUTING, epsilon=Scalar(20)), device="cpu")
    buffers |= {20: np.array([1e-5]), "workspace": np.empty(plan.workspace_size, np.uint8)}
    plan.execute(buffers, buffers["workspace"])  # What has passed once must not open the door.
    (dx := buffers[3])[...] = 7
    buffers[uid] = change(buffers[uid])
    given = {key: value for key, value in buffers.items() if value is not None}
    with pytest.raises(ck.ArgumentError, match=re.escape(message)) as raised:
        plan.execute(given, buffers["workspace"])
    assert raised.value.status == ck.Status[status]
    assert (dx == 7).all()


def test_the_size_of_a_workspace_address_is_checked_when_given(buffers):
    plan = Plan(RECOMPUTING, device="cpu")
    with pytest.raises(ck.ArgumentError, match="has 8 bytes"):
        plan.execute(buffers, 4096, workspace_size=8)


def test_a_plan_for_less_alignment_takes_shifted_buffers(backend, buffers):
    after = execute(backend, PLAIN, buffers | {2: shifted(buffers[2])}, alignment=4)
    assert_close(after[2], normalised(buffers))


def test_tensors_are_checked_and_marked_each_time(buffers):
    torch = pytest.importorskip("torch")
    plan = Plan(PLAIN, device="cpu")
    x, y = torch.from_numpy(buffers[1]), torch.from_numpy(buffers[2])
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8)
    for _ in range(3):
        plan.execute({1: x, 2: y}, workspace)
    assert (x._version, y._version) == (0, 3)
    assert_close(y, normalised(buffers))
    for wrong in (x.contiguous(), x.double(), x[:2], x.clone().requires_grad_(), x.to("meta")):
        with pytest.raises(ck.ArgumentError, match="UID 1"):
            plan.execute({1: wrong, 2: y}, workspace)


def test_execute_allocates_no_array():
    data = Tensor(1, (512, 4096), "f32")
    parameters = plans.BatchnormBackward(
        x=data, dy=replace(data, uid=2), dx=replace(data, uid=2), scale=None, bias=None, axis=1
    )
    plan = Plan(parameters, device="cpu")
    given = {uid: np.ones(data.shape, "f4") for uid in (1, 2)}
    workspace = np.empty(plan.workspace_size, np.uint8)
    tracemalloc.start()
    plan.execute(given, workspace)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4 <= plan.workspace_size


def test_threads_share_a_plan(buffers):
    plan = Plan(RECOMPUTING, device="cpu")

    def work(shift):
        x, dx = buffers[1] * shift + shift, np.empty_like(buffers[1])
        workspace = np.empty(plan.workspace_size, np.uint8)
        expected = ck.batchnorm_backward(buffers[2], x, None, None, axis=1).dx
        for _ in range(100):
            plan.execute({1: x, 2: buffers[2], 3: dx}, workspace)
            np.testing.assert_array_equal(dx, expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))


def test_the_instance_is_reported_logged_and_can_be_named(caplog):
    with caplog.at_level(logging.INFO, "ck_py"):
        plan = Plan(PLAIN, device="cpu")
    assert plan.instance in caplog.text
    other = [c.name for c in plan.instances() if c.refusal is None][-1]
    assert Plan(PLAIN, device="cpu", instance=other).instance == other != plan.instance


def test_benchmarking_records_a_winner_once(backend, tuning_file):
    plan = Plan(FULL, device=str(backend.device), benchmarking=True)
    recorded = tuning_file.read_text()
    assert [c.name for c in plan.instances() if c.is_tuned] == [plan.instance]
    assert Plan(FULL, device=str(backend.device), benchmarking=True).instance == plan.instance
    assert tuning_file.read_text() == recorded


def test_an_absent_device_is_a_device_error():
    with pytest.raises(ck.DeviceError, match="no device"):
        Plan(PLAIN, device="hip:99")


@pytest.mark.gpu
def test_a_graph_captures_execute(buffers):
    torch = pytest.importorskip("torch")
    plan = Plan(PLAIN, device="cuda")
    x, y = (torch.from_numpy(buffers[uid]).cuda() for uid in (2, 3))
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan.execute({1: x, 2: y}, workspace)
    x.copy_(torch.from_numpy(buffers[1]))
    graph.replay()
    assert_close(y.cpu(), normalised(buffers))
    with pytest.raises(ck.ArgumentError, match="is on cpu"):
        plan.execute({1: x.cpu(), 2: y}, workspace)

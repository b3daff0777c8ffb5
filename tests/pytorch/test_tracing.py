"""torch.compile, and all else that sees operators rather than running them."""

import copy

import pytest
import torch
from torch import nn
from torch.library import opcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ck_py
import ck_py.torch as ckt

from .helpers import assert_same, converted_pair, randn, randomized, step
from .networks import Block, DenseNet, NormAct, video_resnet

operators = torch.ops.ck_py


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu"},
        {"momentum": None, "affine": False},
        {"track_running_stats": False, "activation": ck_py.Activation("elu", alpha=0.5)},
        {"use_global_stats": True},
    ],
    ids=str,
)
def test_a_layer_compiles_whole(device, options):
    layer = randomized(ckt.BatchNorm2d(3, **options), device)
    assert_same(layer, copy.deepcopy(layer), randn(2, 3, 4, 5, device=device), call=compiled(layer))


def test_the_functions_compile_with_dynamic_shapes(device):
    def function(x, residual):
        y = ckt.batch_norm(x, None, None, training=True, activation="relu", residual=residual)
        return y * ckt.l1_norm(x)

    traced = compiled(function, dynamic=True)
    for batch in (4, 7):
        inputs = [randn(batch, 3, 5, device=device) for _ in range(2)]
        with torch.compiler.set_stance("fail_on_recompile" if batch == 7 else "default"):
            got = step(nn.Module(), *inputs, call=traced)
        assert_close(got, step(nn.Module(), *inputs, call=function))


@pytest.mark.parametrize(
    ("build", "shape", "layers"),
    [
        (Block, (2, 3, 4, 4), 2),
        (DenseNet, (2, 3, 6, 6), 10),
        (lambda: video_resnet()[:4], (2, 3, 2, 2, 2), 3),
        (lambda: NormAct(3, nn.ReLU()), (2, 3, 4, 4), 1),
    ],
)
def test_fusions_reach_the_compiled_graph(device, build, shape, layers):
    ours, stock = converted_pair(build(), device)
    calls = []

    def backend(graph, inputs):
        calls.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    x = randn(*shape, device=device)
    assert_close(step(ours, x, call=compiled(ours, backend)), step(stock, x))
    assert sum("batch_norm_forward" in call for call in calls) == layers
    assert not any("relu" in call for call in calls)


def test_inductor(device):
    ours, stock = converted_pair(Block(4), device)
    x = randn(2, 4, 5, 5, device=device).contiguous(memory_format=torch.channels_last)
    traced = compiled(ours, "inductor")
    for _ in range(2):
        assert_close(step(ours, x, call=traced), step(stock, x))


@pytest.mark.parametrize(("frozen", "mode", "adds"), [(False, "relu", True), (True, "silu", False)])
def test_opcheck_of_batchnorm(device, frozen, mode, adds):
    x = randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    weight, bias, mean, var = (randn(3, device=device).abs() for _ in range(4))
    activation = (mode, None, None, None)
    leaves = [t.clone().requires_grad_() for t in (x, weight, bias, torch.randn_like(x))]
    residual = leaves.pop()
    call = (*leaves, residual if adds else None, mean, var, None, None, frozen, 0.1, 1e-5)
    opcheck(operators.batch_norm_forward, (*call, *activation))
    _, statistics, mask, _, _ = operators.batch_norm_forward(*call, *activation)
    saved = [x, weight, bias, statistics, mask if adds else None]
    dy = torch.randn_like(x)
    opcheck(operators.batch_norm_backward, (dy, *saved, None, True, True, frozen, *activation))
    if not frozen:
        opcheck(operators.batch_norm_sums, (dy, saved, *activation))
        opcheck(operators.batch_norm_moments, (x,))


def test_opcheck_of_the_l1_norm(device):
    x = randn(3, 4, device=device).t().requires_grad_()
    opcheck(operators.l1_norm, (x, False))
    opcheck(operators.l1_norm_backward, (randn((), device=device, grad=True), x))


def test_eager_calls_skip_the_dispatcher():
    layer = ckt.BatchNorm1d(3).double()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ckt.l1_norm(layer(randn(4, 3))).backward()
    names = {event.name for event in profile.events()}
    assert "CkPyBatchNormBackward" in names
    assert not any(name.startswith(("ck_py::", "aten::native_batch_norm")) for name in names)


def test_a_dispatch_mode_sees_the_operators():
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    ours, stock = converted_pair(Block())
    x = randn(2, 3, 4, 4)
    with Recording():
        got = step(ours, x)
    assert_close(got, step(stock, x))
    assert seen.count("ck_py::batch_norm_forward") == seen.count("ck_py::batch_norm_backward") == 2


def test_meta_tensors():
    model = ckt.convert(Block()).to("meta")
    assert model(torch.empty(2, 3, 4, 5, device="meta")).shape == (2, 3, 4, 5)


def test_fx_keeps_each_layer_and_each_relu():
    ours, stock = converted_pair(Block())
    graph = torch.fx.symbolic_trace(ours)
    called = [node.target for node in graph.graph.nodes if node.op == "call_module"]
    assert called == ["conv1", "bn1", "relu", "conv2", "bn2", "relu"]
    x = randn(2, 3, 4, 4)
    assert_close(graph(x), stock(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "capture", [lambda *call: torch.export.export(*call).module(), torch.jit.trace]
)
def test_a_captured_model_computes_on_new_data(capture):
    ours, stock = converted_pair(Block().eval())
    x = randn(2, 3, 4, 4)
    with torch.no_grad():
        assert_close(capture(ours, (torch.randn_like(x),))(x), stock(x))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_asks_for_revert():
    ours, stock = converted_pair(Block().eval())
    with pytest.raises(ck_py.ArgumentError, match="revert"):
        torch.jit.script(ours)
    x = randn(2, 3, 4, 4)
    assert_close(torch.jit.script(ckt.revert(ours))(x), stock(x))

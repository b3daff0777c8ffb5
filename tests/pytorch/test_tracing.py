"""torch.compile, and all else that sees operators rather than running them."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental import optimization
from torch.library import opcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ck_py
import ck_py.torch as ckt

from .helpers import assert_same, converted_pair, randn, randomized, step
from .networks import Block, DenseNet, Frozen, NormAct, Swished, video_resnet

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
        {"activation": ck_py.elementwise(lambda z: z * torch.sigmoid(1.702 * z))},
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
        (Swished, (2, 3, 4, 4), 2),
        (lambda: nn.Sequential(Frozen(3), nn.LeakyReLU(0.2)), (2, 3, 4, 4), 1),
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
    assert not any("relu" in call or "sigmoid" in call for call in calls)


def test_inductor(device):
    ours, stock = converted_pair(Block(4), device)
    x = randn(2, 4, 5, 5, device=device).contiguous(memory_format=torch.channels_last)
    traced = compiled(ours, "inductor")
    for _ in range(2):
        assert_close(step(ours, x, call=traced), step(stock, x))


@pytest.mark.parametrize(
    ("frozen", "mode", "adds"),
    [(False, "relu", True), (True, "silu", False), (False, "silu", True)],
)
def test_opcheck_of_batchnorm(device, frozen, mode, adds):
    x = randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    weight, bias, mean, var = (randn(3, device=device).abs() for _ in range(4))
    activation = (mode, None, None, None)
    leaves = [t.clone().requires_grad_() for t in (x, weight, bias, torch.randn_like(x))]
    residual = leaves.pop()
    call = (*leaves, residual if adds else None, mean, var, None, None, frozen, 0.1, 1e-5)
    opcheck(operators.batch_norm_forward, (*call, *activation))
    _, statistics, mask, _, _ = operators.batch_norm_forward(*call, *activation)
    saved = [
        x,
        weight,
        bias,
        statistics,
        (mask if mode == "relu" else residual.detach()) if adds else None,
    ]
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


def test_inductors_code_skips_the_dispatcher():
    model = nn.Sequential(ckt.BatchNorm1d(4), ckt.GroupNorm(2, 4)).double()
    traced = compiled(model, "inductor")
    for _ in range(2):  # PyTorch watches the first run
        traced(randn(4, 4, 3)).sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        traced(randn(4, 4, 3)).sum().backward()
    names = {event.name for event in profile.events()}
    assert "CompiledFunctionBackward" in names
    assert not any(name.startswith("ck_py::") for name in names)


def test_modes_see_an_operator_that_has_skipped_the_dispatcher():
    seen = []

    def note(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **(kwargs or {}))

    operator, x = operators.norm_forward.default, randn(2, 4, 3)
    arguments = (x, None, None, None, 1e-5, "group", [2], "relu", None, None, None)
    modes = (
        type("Dispatch", (TorchDispatchMode,), {"__torch_dispatch__": note}),
        type("Function", (torch.overrides.TorchFunctionMode,), {"__torch_function__": note}),
    )
    with torch.no_grad():
        for mode in modes:
            direct = operator(*arguments)
            seen.clear()
            with mode():
                watched = operator(*arguments)
            assert seen == [operator]
            assert_close(watched, direct, rtol=0, atol=0)
        assert operator(x.to("meta"), *arguments[1:])[0].is_meta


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
    with pytest.warns(UserWarning, match="such as folding"):
        graph = torch.fx.symbolic_trace(ours)
    called = [node.target for node in graph.graph.nodes if node.op == "call_module"]
    assert called == ["conv1", "bn1", "relu", "conv2", "bn2", "relu"]
    x = randn(2, 3, 4, 4)
    assert_close(graph(x), stock(x))


def test_fx_folds_a_converted_model_as_it_does_a_stock_one():
    ours, stock = converted_pair(Block().eval())
    folded, x = optimization.fuse(ours), randn(2, 3, 4, 4)
    assert not any(str(node.target).startswith("bn") for node in folded.graph.nodes)
    assert_close(folded(x), stock(x))
    assert isinstance(ours.bn1, ckt.BatchNorm2d)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_fusions(strict):
    ours, stock = converted_pair(nn.Sequential(Block(), Swished()).eval())
    x = randn(2, 3, 4, 4)
    with torch.no_grad():
        program = torch.export.export(ours, (torch.randn_like(x),), strict=strict)
        assert_close(program.module()(x), stock(x))
    assert program.state_dict.keys() == stock.state_dict().keys()
    calls = " ".join(str(node.target) for node in program.graph.nodes)
    assert (calls.count("batch_norm_forward"), calls.count("relu")) == (4, 0)


def exportable():
    layers = (Block(), NormAct(3, nn.SiLU()), Frozen(3), ckt.BatchNorm2d(3, activation="relu"))
    model = ckt.convert(randomized(nn.Sequential(*layers), dtype=torch.float32).eval())
    return model, torch.randn(2, 3, 4, 4)


@pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "error::torch.jit.TracerWarning"
)
def test_a_jit_trace_needs_nothing_of_ours():
    model, x = exportable()
    traced = torch.jit.trace(model, torch.randn_like(x))
    assert "ck_py" not in " ".join(node.kind() for node in traced.inlined_graph.nodes())
    assert_close(traced(x), model(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(tmp_path, dynamo):
    pytest.importorskip("onnxscript", reason="ONNX export needs onnxscript")
    from onnx.reference import ReferenceEvaluator

    model, x = exportable()
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(
        model, (torch.randn_like(x),), path, input_names=["x"], dynamo=dynamo, opset_version=18
    )
    (y,) = ReferenceEvaluator(onnx_inference_form(path)).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), model(x), rtol=1e-4, atol=1e-4)


def onnx_inference_form(path):
    """ONNX's reference updates the statistics wherever a momentum is given, even in inference."""
    import onnx

    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "momentum":
                attribute.f = 1.0
    return model


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_works_or_asks_for_revert():
    ours, stock = converted_pair(Block().eval())
    x = randn(2, 2, 3, 4, 4)
    assert_close(*(step(model, x, call=torch.func.vmap(model)) for model in (ours, stock)))
    parameters = {name: 2 * value for name, value in stock.named_parameters()}
    assert_close(*(torch.func.functional_call(model, parameters, x[0]) for model in (ours, stock)))
    for function in (ours, ckt.l1_norm):
        for transform in (
            torch.func.grad,
            torch.func.jacrev,
            torch.func.jacfwd,
            torch.func.hessian,
        ):
            with pytest.raises(NotImplementedError, match="revert"):
                transform(lambda x, function=function: function(x).sum())(x[0])


def test_blocks_that_share_a_graph_keep_their_own_parameters():
    ours, stock = converted_pair(nn.Sequential(Block(), Block(), Block()))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for block in ours:
        block.compile(fullgraph=True, backend=backend)
    x = randn(2, 3, 4, 4)
    assert_close(step(ours, x), step(stock, x))
    assert len(graphs) == 1


def test_a_compiled_model_follows_later_changes():
    ours, stock = converted_pair(nn.Sequential(nn.BatchNorm2d(3), nn.LeakyReLU(0.2)))
    traced, x = compiled(ours, "eager"), randn(2, 3, 4, 4)
    assert_close(traced(x), stock(x))
    ours[1].negative_slope = stock[1].negative_slope = 0.5
    assert_close(traced(x), stock(x))
    ours[1] = stock[1] = nn.Tanh()
    assert_close(traced(x), stock(x))


class Interrupted(Block):
    def forward(self, x):
        out = self.bn1(self.conv1(x))
        x = self.conv2(x)
        return self.relu(out + x)


def test_a_graph_break_while_a_norm_waits():
    ours, stock = converted_pair(Interrupted())
    ours.conv2.forward = torch.compiler.disable(ours.conv2.forward)
    assert_same(ours, stock, randn(2, 3, 4, 4), call=torch.compile(ours, backend="eager"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [Block, lambda: NormAct(3, nn.ReLU())])
def test_torchscript_asks_for_revert(build):
    ours, stock = converted_pair(build().eval())
    with pytest.raises(ck_py.ArgumentError, match="revert"):
        torch.jit.script(ours)
    x = randn(2, 3, 4, 4)
    assert_close(torch.jit.script(ckt.revert(ours))(x), stock(x))

"""What a call costs the host, counted and not timed, and that its shortcuts change no result."""

import copy
import inspect
import runpy
import sys
import textwrap
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import ck_py.torch as ckt
from ck_py._binding.plan import forget_plans
from ck_py.torch._norms import launch

from .helpers import assert_same, converted_pair, randn, step

SHAPE = (2, 4, 3, 4)
NORMS = {
    "batch": partial(nn.BatchNorm2d, 4),
    "group": partial(nn.GroupNorm, 2, 4),
    "instance": partial(nn.InstanceNorm2d, 4, affine=True),
    "layer": partial(nn.LayerNorm, 4),
    "rms": partial(nn.RMSNorm, 4),
}


def calls_in(function):
    """The names of the functions that run, in Python and in C."""
    found = {"call": [], "c_call": []}

    def note(frame, event, callee):
        if event in found:
            found[event].append(frame.f_code.co_name if event == "call" else callee.__name__)

    earlier = sys.getprofile()
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(earlier)
    return found["call"], found["c_call"]


@pytest.mark.parametrize("kind", NORMS)
def test_a_known_call_is_neither_checked_nor_planned_again(kind):
    forget_plans()
    counts = []
    for depth in (1, 2):
        layers = (make() for _ in range(depth) for make in (NORMS[kind], nn.SiLU))
        model, x = converted_pair(nn.Sequential(*layers), norms="all")[0], randn(*SHAPE, grad=True)

        def run(model=model, x=x):
            y = model(x)
            y.backward(torch.ones_like(y))

        run()
        counts.append(len(names := calls_in(run)[0]))
        assert not {"check", "launch_of", "_recogniser"} & set(names)
    assert counts[1] - counts[0] <= 30


def test_calls_that_differ_only_in_what_is_absent_are_told_apart():
    x, row = randn(*SHAPE), randn(4)
    for _ in range(2):
        for weight, bias in ((None, None), (row, None), (None, row), (row, row), (row, -row)):
            wanted = F.batch_norm(x, None, None, weight, bias, True)
            ours = partial(ckt.batch_norm, x, None, None, weight, bias, True)
            assert_close(ours(), wanted)
            assert_close(ours(residual=x.flip(0)), wanted + x.flip(0))


def test_a_gpus_launch_allocates_its_workspace_and_asks_for_its_stream(monkeypatch):
    """The lines that only a GPU gets, run on the host's memory."""
    surroundings, allocator_on, asked = launch._surroundings, launch.allocator_on, []

    def as_on_a_gpu(plan, _, names):
        asked.append(("workspace", plan.workspace_size > 0))
        return surroundings(plan, torch.device("cuda", 3), names)

    monkeypatch.setattr(launch, "_surroundings", as_on_a_gpu)
    monkeypatch.setattr(launch, "allocator_on", lambda _, n: allocator_on(torch.device("cpu"), n))
    monkeypatch.setattr(launch, "current_stream", lambda ordinal: asked.append(ordinal) or 0)
    forget_plans()
    try:
        layers = (make() for kind in ("batch", "layer") for make in (NORMS[kind], nn.SiLU))
        ours, stock = converted_pair(nn.Sequential(*layers), norms="all")
        assert_close(step(ours, x := randn(*SHAPE)), step(stock, x))
    finally:
        forget_plans()
    assert asked.count(3) == 4
    assert ("workspace", True) in asked


def pasted_class(folder, *change):
    """A subclass with PyTorch's forward pasted in, as timm's have, and perhaps then changed."""
    text = textwrap.dedent(inspect.getsource(nn.BatchNorm2d.forward))
    text = text.replace("self._check_input_dim(input)", "").replace("return F.", "y = F.")
    text = text.rstrip() + "\n    return self.act(y)\n"
    assert not change or change[0] in text
    path = folder / "pasted.py"
    path.write_text(
        "from torch import Tensor, nn\nfrom torch.nn import functional as F\n"
        "class Pasted(nn.BatchNorm2d):\n"
        "    def __init__(self, *sizes, **options):\n"
        "        super().__init__(*sizes, **options)\n"
        "        self.act = nn.SiLU()\n"
        + textwrap.indent(text.replace(*change) if change else text, "    ")
    )
    return runpy.run_path(path)["Pasted"]


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"track_running_stats": False, "affine": False}], ids=str
)
def test_a_pasted_forward_leaves_the_count_to_the_kernel(tmp_path, options):
    ours, stock = converted_pair(nn.Sequential(pasted_class(tmp_path)(4, **options)))
    assert ckt.report(ours)[0].activation == "SiLU"
    for shape in (SHAPE, SHAPE[:3]):  # it has no check of the rank
        assert_same(ours, stock, randn(*shape))
    assert "add_" not in calls_in(partial(ours.train(), randn(*SHAPE)))[1]


@pytest.mark.parametrize(
    "change",
    [
        ("add_(1)", "add_(2)"),
        ("self.eps,", "100 * self.eps,"),
        ("self.act(y)", "self.act(y) * (1 + bn_training)"),
    ],
    ids=str,
)
def test_a_pasted_forward_that_was_changed_runs_as_it_is_written(tmp_path, change):
    assert_same(*converted_pair(pasted_class(tmp_path, *change)(4)), randn(*SHAPE))


def test_a_pasted_forward_is_traced_and_compiled(tmp_path):
    ours, stock = converted_pair(nn.Sequential(pasted_class(tmp_path)(4)))
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same(ours, stock, x := randn(*SHAPE), call=compiled)
    traced = torch.fx.symbolic_trace(copy.deepcopy(ours).eval())
    assert ckt.batch_norm in [node.target for node in traced.graph.nodes]
    assert_close(traced(x), stock.eval()(x))

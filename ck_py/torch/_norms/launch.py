"""One plan, run on tensors. A training step passes here twice a layer: keep it thin."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._arrays.pytorch import allocator_on, current_stream, device_of
from ..._binding.plan import NativePlan
from ..._elementwise.activation import activation_of
from ..._tuning.choice import plan_for
from .._private import mark_written
from .._specialise import specialise
from .norm import Layout, Norm, Tensors, lies_as

# Takes the tensors, and in forward the momentum.
Launch = Callable[..., Tensors]

_LIKE_X = ("x", "dy", "residual", "pre_add", "dsum")


def launch_of(
    norm: Norm,
    step: str,
    full: Layout,
    given: Sequence[tuple[str, Any]],
    made: Mapping[str, Layout],
    results: Collection[str | None],
) -> Launch:
    """It takes tensors that lie as those `given` do, makes others, and returns the `results`.

    Every tensor like x is brought into the `full` layout, and aligned, as the fast tiles need.
    The function's variables are named after the roles, and `x_at` is the address of x.
    """
    tensors = {role: tensor for role, tensor in given if tensor is not None}
    device = tensors["x"].device
    layouts = {
        role: full if role in _LIKE_X else Layout(tuple(t.shape), t.stride(), t.dtype)
        for role, t in tensors.items()
    } | dict(made)
    operands, addresses = [], []
    names: dict[str, Any] = {"eps": norm.eps, "mark_written": mark_written}
    for role, layout in layouts.items():
        for operand, offset in norm.parts(role, layout, full, layouts):
            operands.append(operand)
            addresses.append(f"{role}_at + {operand.role}_offset" if offset else f"{role}_at")
            names |= {f"{operand.role}_offset": offset} if offset else {}
    problem = norm.problem(step, operands, full.shape)
    if step != "moments":
        problem = problem._replace(activation=activation_of(norm.activation))
    plan = plan_for(device_of(device), problem)

    lines = [f"{', '.join(role if role in tensors else '_' for role, _ in given)}, = given"]
    names |= {f"make_{role}": _maker(device, layout) for role, layout in made.items()}
    lines += [f"{role} = make_{role}()" for role in made]
    lines += [f"{role}_at = {role}.data_ptr()" for role in layouts]
    names["make_full"] = _maker(device, full)
    for role in (role for role in tensors if role in _LIKE_X):
        copy = f"{role}_at = ({role}_copy := make_full().copy_({role}.detach())).data_ptr()"
        lines.append(f"if {role}_at & 15: {copy}" if lies_as(tensors[role], full.strides) else copy)
    scalars = ("eps", "momentum") if step == "forward" else ()
    lines += plan.spell_run(addresses, scalars, *_surroundings(plan, device, names), names)
    if step == "forward" and (written := [role for role in norm.written if role in tensors]):
        lines.append(f"mark_written(({', '.join(written)},))")
    lines.append(f"return {', '.join(str(role if role in layouts else None) for role in results)},")
    return specialise(f"{step}({', '.join(['given', *scalars[1:]])})", lines, names)


def _surroundings(plan: NativePlan, device: torch.device, names: dict[str, Any]) -> tuple[str, str]:
    """Expressions for the workspace's address and the stream. What they use is added to `names`."""
    if device.type == "cpu":
        return "plan.host_workspace()" if plan.workspace_size else "0", "0"
    names["stream"] = partial(current_stream, device.index)
    names["make_workspace"] = _maker(device, Layout.dense((plan.workspace_size,), torch.uint8))
    # The allocator reuses it only in stream order, so it may go once the work is queued.
    return "(workspace := make_workspace()).data_ptr()" if plan.workspace_size else "0", "stream()"


def _maker(device: torch.device, layout: Layout) -> Callable[[], Tensor]:
    return partial(allocator_on(device, math.prod(layout.shape) * layout.dtype.itemsize), *layout)

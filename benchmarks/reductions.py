"""Reduction and checksum cases: their data, exact results, our calls and the peers'."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ck_py as ck

from .cases import Case, Shape
from .timing import Timer
from .work import DTYPES, Contender, Floor, Reference, Setting, Work, copies

_PLAIN_SUM_BYTES = 2**29


def _pytorch(operation: str, x: Tensor, axes: Shape) -> Sequence[Tensor]:
    if operation == "moments":
        return torch.var_mean(x, axes, correction=0)[::-1]
    if operation == "norm1":
        return (torch.linalg.vector_norm(x, 1, axes),)
    if operation != "argmax":
        return (x.sum(axes) if operation == "sum" else x.amax(axes),)
    values, indices = x.max(axes[-1])
    if len(axes) == 2:  # torch.max takes one axis at a time, and two steps beat a transpose
        values, outer = values.max(axes[0], keepdim=True)
        indices = outer * x.shape[axes[1]] + indices.gather(axes[0], outer)
    return values, indices


def _array_library(xp: Any, operation: str, x: Any, axes: Shape) -> Sequence[Any]:
    """NumPy or CuPy."""
    axis = None if len(axes) == x.ndim else axes  # None is CuPy's way to CUB's device reduction
    if operation == "moments":
        return x.mean(axis), x.var(axis)
    if operation == "norm1":
        return (xp.abs(x).sum(axis),)
    if operation != "argmax":
        return (x.sum(axis) if operation == "sum" else x.max(axis),)
    if axis is None:
        index = x.argmax()
        return x.take(index), index
    rows = xp.moveaxis(x, axes, tuple(range(-len(axes), 0)))
    rows = rows.reshape(*rows.shape[: -len(axes)], -1)
    indices = rows.argmax(-1)
    return xp.take_along_axis(rows, indices[..., None], -1), indices


def _numpy(run: Callable[[Any, Any], Sequence[Any]], x: Tensor) -> Contender | None:
    if x.is_cuda or x.dtype == torch.bfloat16:
        return None
    array = x.numpy()
    return lambda slot: run(np, array)


def _cupy(run: Callable[[Any, Any], Sequence[Any]], xs: list[Tensor]) -> Contender | None:
    if not xs[0].is_cuda or xs[0].dtype == torch.bfloat16:
        return None
    cupy = importlib.import_module("cupy")
    arrays = [cupy.from_dlpack(x) for x in xs]

    def on_timed_stream(slot: int) -> Sequence[Any]:
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            return run(cupy, arrays[slot])

    return on_timed_stream


def _our_call(case: Case) -> tuple[Any, tuple[Any, ...]]:
    """The function, and its arguments after x."""
    if case.operation == "moments":
        return ck.moments, (case.axes,)
    if case.operation == "argmax":
        return ck.reduce_with_indices, ("max", case.axes)
    return ck.reduce, (case.operation, case.axes)


def reduction(case: Case, setting: Setting, floor: Callable[[int], Floor]) -> Work:
    operation, axes = case.operation, case.axes
    x = torch.randn(case.shape, device=setting.device, generator=setting.generator())
    x += 0.25  # so that no sum is near 0
    if case.dtype == "f16":  # so that no sum overflows
        x *= min(1, 2**15 / math.prod(case.shape[axis] for axis in axes))
    x = x.to(DTYPES[case.dtype])
    exact = _pytorch(operation, x.double(), axes)
    result_bytes = {"moments": 2 * max(4, x.itemsize), "argmax": x.itemsize + 8}
    bytes_moved = x.nbytes + exact[0].numel() * result_bytes.get(operation, x.itemsize)
    xs = copies(x, setting.slots(bytes_moved))
    function, arguments = _our_call(case)
    # Only reduce has `out`, so the others pay for fresh pages against the floor too.
    takes_out = function is ck.reduce and not setting.gpu
    out = {"out": torch.empty(exact[0].shape, dtype=x.dtype)} if takes_out else {}

    def ours(instance: str | None, options: dict[str, Tensor] = out) -> Contender:
        def run(slot: int) -> Sequence[Any]:
            result = function(xs[slot], *arguments, instance=instance, **options)
            if operation == "moments":
                return result.mean, result.var
            return (result.values, result.indices) if operation == "argmax" else (result,)

        return run

    def pytorch(reduce: Callable[..., Sequence[Tensor]] = _pytorch) -> Contender:
        return lambda slot: reduce(operation, xs[slot], axes)

    def compiled() -> Contender:
        torch.compiler.reset()
        return pytorch(torch.compile(_pytorch, dynamic=False, fullgraph=True))

    def with_arrays(xp: Any, array: Any) -> Sequence[Any]:
        return _array_library(xp, operation, array, axes)

    return Work(
        len(xs),
        Reference(*exact),
        floor(bytes_moved),
        ck.instances(function, x, *arguments),
        ours,
        allocating=partial(ours, options={}) if takes_out else None,
        peers={
            "pytorch": pytorch,
            "compile": compiled,
            "cupy": partial(_cupy, with_arrays, xs),
            "numpy": partial(_numpy, with_arrays, x),
        },
    )


def _checksum_plan(buffers: list[Tensor], instance: str | None) -> Contender:
    """ck.checksum waits for its result, which no graph can capture. A plan leaves it on the GPU."""
    from ck_py import plans

    device = buffers[0].device
    data, result = plans.Tensor(1, buffers[0].shape, "u8"), plans.Tensor(2, (2,), "i32")
    plan = plans.Plan(plans.Checksum(x=data, y=result), device=str(device), instance=instance)
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
    out = torch.empty(2, dtype=torch.int32, device=device)

    def run(slot: int) -> Sequence[Any]:
        stream = torch.cuda.current_stream().cuda_stream
        plan.execute({data.uid: buffers[slot], result.uid: out}, workspace, stream)
        return out[0], out[1]

    return run


def checksum(case: Case, setting: Setting, floor: Callable[[int], Floor]) -> Work:
    size = case.bytes + case.offset
    padded = torch.empty(-(-size // 8), dtype=torch.int64, device=setting.device)
    padded.random_(-(2**63), None, generator=setting.generator())
    buffers = [
        copy.view(torch.uint8)[case.offset : size]
        for copy in copies(padded, setting.slots(case.bytes))
    ]
    words = buffers[0].clone().view(torch.int32)
    weights = torch.arange(1, len(words) + 1, dtype=torch.int32, device=setting.device)
    # Sums that wrap in 64 bits are still right in their low 32.
    reference = Reference(words.long().mul_(weights).sum().int(), words[-1].clone())

    def ours(instance: str | None) -> Contender:
        if setting.gpu:
            return _checksum_plan(buffers, instance)

        def run(slot: int) -> Sequence[Any]:
            result = ck.checksum(buffers[slot], instance=instance)
            return list(np.array([result.checksum, result.last_val], np.uint32).view(np.int32))

        return run

    def pytorch(slot: int) -> Sequence[Any]:
        aligned = buffers[slot].clone() if case.offset % 4 else buffers[slot]
        words = aligned.view(torch.int32)
        return (words * weights).sum(dtype=torch.int32), words[-1].clone()

    def numpy(xp: Any, data: Any) -> Sequence[Any]:
        return xp.dot(data.view(np.int32), weights.numpy()), data.view(np.int32)[-1]

    return Work(
        len(buffers),
        reference,
        floor(case.bytes),
        ck.instances(ck.checksum, buffers[0]),
        ours,
        peers={"pytorch": lambda: pytorch, "numpy": partial(_numpy, numpy, buffers[0])},
    )


def plain_sum_floor(setting: Setting, timer: Timer) -> Callable[[int], Floor]:
    """Gives the floor of some bytes, at the rate of the fastest sum of 512 MB, ours included."""
    case = Case("floor", "sum", "f32", (_PLAIN_SUM_BYTES // 4,), axes=(0,)).shrunk(setting.shrink)
    work = reduction(case, setting, lambda _: Floor(0))
    sums = {"ours": work.ours(None)}
    for name in {"pytorch", *setting.peers} & {"pytorch", "cupy", "numpy"}:
        if run := work.peers[name]():
            sums[name] = run
    timings = timer.measure(sums, work.slots, lambda _, outputs: work.reference.error(outputs))
    right = {name: t.seconds for name, t in timings.items() if t.seconds and t.error <= 1}
    fastest = min(right, key=right.__getitem__)
    # A GPU's rate holds steady. A CPU's drifts with its other load, so each case times it again.
    rate = right[fastest] if setting.gpu else sums[fastest]
    return lambda size: Floor(rate, size / case.bytes)

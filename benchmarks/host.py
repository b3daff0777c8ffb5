"""The costs around the kernels: Python's time a call, builds, and a whole training step."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import ck_py as ck

from .cases import Case, Shape
from .results import Record
from .work import DTYPES, Setting

_TINY_SHAPE = (2, 4, 4, 4)
_BUILD_CORES = 2
_FIRST_CALL = """
import sys, time, torch
x = torch.ones(8, 16, 4, 4, device=sys.argv[1])
start = time.perf_counter()
import ck_py
assert float(ck_py.batchnorm_forward(x, axis=1).mean[0]) == 1
print(time.perf_counter() - start)
"""


def overhead_cases() -> Iterator[Case]:
    for operation in ("function call", "ck_py.torch call", "plan execute"):
        yield Case("overhead", operation, "f32", _TINY_SHAPE)


def _tiny_call(operation: str, x: torch.Tensor, *channels: torch.Tensor) -> Callable[[], object]:
    mean, var, scale, bias = channels
    if operation == "function call":
        return partial(
            ck.batchnorm_forward, x, scale, bias, axis=1, running_mean=mean, running_var=var
        )
    if operation == "ck_py.torch call":
        from ck_py.torch import batch_norm

        return partial(batch_norm, x, mean, var, scale, bias, True)

    from ck_py import plans

    arrays = {"x": x, "y": torch.empty_like(x), "scale": scale, "bias": bias}
    for prefix in ("running", "next_running"):
        arrays |= {f"{prefix}_mean": mean, f"{prefix}_var": var}
    tensors: dict[str, Any] = {
        name: plans.Tensor(uid, array.shape, "f32")
        for uid, (name, array) in enumerate(arrays.items())
    }
    plan = plans.Plan(plans.BatchnormForward(axis=1, **tensors), device=str(x.device))
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=x.device)
    return partial(plan.execute, dict(enumerate(arrays.values())), workspace)


def overhead(record: Record, setting: Setting) -> None:
    """The host's time for a call that has next to no work to do."""
    x = torch.randn(record.case.shape, device=setting.device)
    mean, var, scale, bias = (x.new_ones(x.shape[1]) for _ in range(4))
    calls: tuple[Callable[[], object], ...] = (
        _tiny_call(record.case.operation, x, mean, var, scale, bias),
        partial(torch.nn.functional.batch_norm, x, mean, var, scale, bias, True),
    )
    repeats = 25  # few enough to fit in a GPU's launch queue, and mostly in a time slice
    samples: tuple[list[float], ...] = ([], [])
    for _ in range(max(3, 200 // setting.shrink)):
        for call, seconds in zip(calls, samples, strict=True):
            call()
            if setting.gpu:
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            seconds.append((time.perf_counter() - start) / repeats)
    record.seconds, record.peers["pytorch"] = map(statistics.median, samples)


def build_cases(target: str | None) -> Iterator[Case]:
    yield Case("first-call", "first call")
    yield Case("build", f"whole library {target or ''}".strip())


def _resident_bytes(root: int) -> int:
    """Of a process and all its descendants."""
    parents, pages = {}, {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # it may end as we look
            fields, process = path.read_text().rpartition(")")[2].split(), int(path.parent.name)
            parents[process], pages[process] = int(fields[1]), int(fields[21])
    family = [root]
    for member in family:
        family += [process for process, parent in parents.items() if parent == member]
    return sum(pages.get(member, 0) for member in family) * os.sysconf("SC_PAGE_SIZE")


def build(record: Record, setting: Setting, target: str | None) -> None:
    """Builds in a new process, with an empty cache and two cores."""
    cores = sorted(os.sched_getaffinity(0))[:_BUILD_CORES]
    first_call = record.case.suite == "first-call"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        arguments = ["-m", "ck_py", "build", "--prefix", f"{folder}/prefix"]
        if target or not setting.gpu:
            arguments += ["--target", target or "cpu"]
        if first_call:
            arguments = ["-c", _FIRST_CALL, str(setting.device)]
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(
            ["taskset", "--cpu-list", ",".join(map(str, cores)), sys.executable, *arguments],
            env=os.environ | {"CK_PY_CACHE_DIR": f"{folder}/cache", "CK_PY_NO_BUILD": "0"},
            stdout=output,
            stderr=output,
        ) as process:
            while process.poll() is None:
                peak = max(peak, _resident_bytes(process.pid))
                time.sleep(0.25)
        seconds = time.perf_counter() - start
        output.seek(0)
        printed = output.read()
    if process.returncode:
        raise RuntimeError(f"the build failed: {printed[-300:]}")
    if first_call:  # by the child's own clock, which leaves out importing PyTorch
        record.seconds = float(printed.split()[-1])
    else:
        record.seconds, record.peak_bytes = seconds, peak


def training_cases(gpu: bool, dtypes: tuple[str, ...]) -> Iterator[Case]:
    for dtype in dtypes or (("f16", "bf16") if gpu else ("f32",)):
        for batch in (128, 256) if gpu else (16,):
            for clock in ("gpu", "wall") if gpu else ("wall",):
                yield Case("training", f"{clock} time", dtype, (batch, 3, 224, 224), "nhwc")


@cache  # one measurement gives both clocks
def _step_times(dtype: str, shape: Shape, setting: Setting) -> dict[str, dict[str, float]]:
    from .training_step import measure

    compiled = "compile" in setting.peers
    return measure(str(setting.device), DTYPES[dtype], shape[0], compiled=compiled, side=shape[-1])


def training(record: Record, setting: Setting) -> None:
    clock = record.case.operation.replace(" time", "_seconds")
    times = _step_times(record.case.dtype, record.case.shape, setting)
    record.seconds = times["ck_py"][clock]
    names = {"eager": "pytorch", "torch.compile": "compile"}
    record.peers = {peer: times[name][clock] for name, peer in names.items() if name in times}

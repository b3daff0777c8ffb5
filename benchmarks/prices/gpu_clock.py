"""Times a problem's schedules on a GPU, by the benchmark's method."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from ck_py._binding.plan import NativePlan
from ck_py._binding.problem import Problem
from ck_py._devices import Device

from ..timing import GpuTimer
from ..work import Contender, Setting
from .model import Schedule
from .scratch import Arena, Scratch, rooms_of

_ROUNDS = 1  # a replay is of many calls, and varies far less than the model errs
_MOST_SETS = 64


class GpuClock:
    def __init__(self, device: Device) -> None:
        if not torch.cuda.is_available():
            raise ValueError("timing a GPU needs a CUDA or ROCm build of PyTorch")
        self._setting = Setting(torch.device("cuda", device.ordinal), peers=())
        self._timer = GpuTimer(self._setting, _ROUNDS)
        self._scratch, self._workspace = Scratch(self._allocate), Arena(self._allocate)

    def _allocate(self, pattern: NDArray[np.uint8], size: int) -> tuple[object, int]:
        piece = torch.from_numpy(pattern).to(self._setting.device)
        memory = piece.repeat(math.ceil(size / len(piece)))
        return memory, memory.data_ptr()

    def measure(
        self, problem: Problem, plans: Mapping[Schedule, NativePlan]
    ) -> dict[Schedule, float]:
        sets = min(self._setting.slots(sum(rooms_of(problem).values())), _MOST_SETS)
        addresses = self._scratch.addresses(problem, sets)
        workspace = self._workspace.start_of(max(plan.workspace_size for plan in plans.values()))

        def run(plan: NativePlan, slot: int) -> Sequence[object]:
            plan.run(addresses[slot], (), workspace, torch.cuda.current_stream().cuda_stream)
            return ()

        runs: dict[str, Contender] = {str(one): partial(run, plan) for one, plan in plans.items()}
        timings = self._timer.measure(runs, sets, check=lambda name, outputs: 0)
        if failure := next((one.failure for one in timings.values() if one.failure), ""):
            raise ValueError(f"a schedule could not be timed: {failure}")
        return {one: seconds for one in plans if (seconds := timings[str(one)].seconds)}

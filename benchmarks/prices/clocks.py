"""Times a problem's schedules on scratch memory."""

import os
import random
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ck_py._binding.plan import NativePlan
from ck_py._binding.problem import Problem
from ck_py._cli.workload import Workload
from ck_py._devices import HOST, Device

from ..pacing import paced_medians
from .model import Floats, Model, Schedule
from .scratch import Scratch

# Takes the schedules, each with the prices that led to it, and gives their seconds; or nothing,
# if the machine was too busy.
Clock = Callable[[Workload, Mapping[Schedule, Floats]], dict[Schedule, float]]

_TURN_SECONDS = 5e-4
# After the first rounds, only the schedules that are close to the fastest go on. They stop when
# their ratios have this standard error, or have had enough rounds or time.
_FIRST_ROUNDS, _CLOSE = 3, 1.6
_LEAST_ROUNDS, _STANDARD_ERROR = 5, 0.015
_MOST_ROUNDS, _MOST_SECONDS = 25, 1.0
# A turn in which our threads wait longer than this for a core is taken again, so often a problem.
_MOST_WAITING_SHARE, _MOST_WAITING_SECONDS, _RETRIES = 0.05, 1e-4, 10
_PAUSE_SECONDS = 0.02


def clock_for(model: Model, device: Device) -> Clock:
    if device == HOST:
        measure = _HostTimer().measure
    else:
        from .gpu_clock import GpuClock  # PyTorch takes seconds to import

        measure = GpuClock(device).measure

    def clock(workload: Workload, schedules: Mapping[Schedule, Floats]) -> dict[Schedule, float]:
        problem = workload.problem()
        plans = {one: model.plan(device, problem, prices, one) for one, prices in schedules.items()}
        return measure(problem, plans)

    return clock


def _host_memory(pattern: NDArray[np.uint8], size: int) -> tuple[object, int]:
    memory = np.resize(pattern, size)
    return memory, memory.__array_interface__["data"][0]


class _HostTimer:
    """As the benchmark does on a CPU: on the same buffers, and in shuffled turns."""

    def __init__(self) -> None:
        self._draw = random.Random(0)
        self._scratch = Scratch(_host_memory)

    def measure(
        self, problem: Problem, plans: Mapping[Schedule, NativePlan]
    ) -> dict[Schedule, float]:
        (addresses,) = self._scratch.addresses(problem, sets=1)
        rounds: list[dict[Schedule, float]] = []
        running, retries, end = list(plans), _RETRIES, time.monotonic() + _MOST_SECONDS
        while len(rounds) < _MOST_ROUNDS:
            rounds.append({})
            for schedule in self._draw.sample(running, len(running)):
                while (seconds := self._turn(plans[schedule], addresses)) is None:
                    if (retries := retries - 1) < 0:
                        return {}
                    time.sleep(_PAUSE_SECONDS)
                rounds[-1][schedule] = seconds
            if len(rounds) < _FIRST_ROUNDS:
                continue
            times = np.log([[turns[one] for one in running] for turns in rounds])
            lags = times - times.min(axis=1, keepdims=True)
            running = list(compress(running, lags.min(axis=0) < np.log(_CLOSE)))
            error = np.std(times - times.mean(axis=1, keepdims=True), axis=0) / len(rounds) ** 0.5
            is_settled = error.max() < _STANDARD_ERROR or time.monotonic() > end
            if len(running) == 1 or (is_settled and len(rounds) >= _LEAST_ROUNDS):
                break
        return paced_medians(rounds)

    @staticmethod
    def _turn(plan: NativePlan, addresses: list[int]) -> float | None:
        # This run meets the cache as another schedule left it, and perhaps sleeping threads.
        plan.run(addresses, (), 0, 0)
        times, waited = list[float](), seconds_waited()
        while sum(times) < _TURN_SECONDS:
            start = time.perf_counter()
            plan.run(addresses, (), 0, 0)
            times.append(time.perf_counter() - start)
        most = _MOST_WAITING_SHARE * sum(times) + _MOST_WAITING_SECONDS
        return statistics.median(times) if seconds_waited() - waited <= most else None


def seconds_waited() -> float:
    """How long this process's threads have been ready to run, but without a core."""
    nanoseconds = 0
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # It has ended, or the system does not count.
            nanoseconds += int(Path("/proc/self/task", thread, "schedstat").read_text().split()[1])
    return nanoseconds / 1e9

"""Measures one kernel case: ours, the floor, and either the peers or every instance."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from . import reductions
from .batchnorm import Batchnorm
from .cases import PASSES, Case
from .results import InstanceTime, Record
from .timing import CpuTimer, GpuTimer, Timer, Timing, describe
from .work import Contender, Floor, Setting, Work


class KernelBench:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._timer: Timer = GpuTimer() if setting.gpu else CpuTimer(setting)

    @cached_property
    def _plain_sum(self) -> Callable[[int], Floor]:
        return reductions.plain_sum_floor(self._setting, self._timer)

    def _work(self, case: Case) -> Work:
        if case.operation in PASSES:
            return Batchnorm(case, self._setting).work()
        prepare = reductions.checksum if case.operation == "checksum" else reductions.reduction
        return prepare(case, self._setting, self._plain_sum)

    def measure(self, record: Record, sweep: bool) -> None:
        work = self._work(record.case)
        supporting = [candidate for candidate in work.ranking if candidate.refusal is None]
        # Naming the pick keeps a tuning record on this machine out of the figures.
        record.instance = next(c.name for c in supporting if c.is_default)
        ours = {record.instance: work.ours(record.instance)}
        others: dict[str, Contender] = {}
        peers: dict[str, Contender] = {}
        if sweep:
            ours |= {c.name: work.ours(c.name) for c in supporting if not c.is_default}
        else:
            peers = self._peers(work, record)
            if work.allocating and peers:
                ours["allocating"] = work.allocating(record.instance)
            if work.unfused:
                others["unfused"] = work.unfused
        if callable(work.floor.basis):
            others["floor"] = work.floor.basis

        def check(name: str, outputs: Sequence[Any]) -> float:
            return 0 if name in others else work.reference.error(outputs)

        timings = self._timer.measure(ours | others | peers, work.slots, check)
        for name, timing in timings.items():
            if problem := _problem(timing):
                (record.notes if name in peers else record.failures).append(f"{name}: {problem}")
        # An inaccurate peer still counts against us. A wrong result of ours has no time at all.
        record.peers = {name: seconds for name in peers if (seconds := timings[name].seconds)}
        right = {name: timing.seconds for name, timing in timings.items() if not _problem(timing)}
        record.seconds = right.get(record.instance)
        record.allocating_seconds = right.get("allocating") if record.seconds else None
        record.unfused_seconds = right.get("unfused")
        record.error = max((timings[name].error for name in ours if name in right), default=None)
        basis = right.get("floor") if callable(work.floor.basis) else work.floor.basis
        record.floor_seconds = basis and basis * work.floor.factor
        if sweep:
            record.instances = [
                InstanceTime(c.name, c.estimated_seconds, c.explanation, right.get(c.name))
                for c in supporting
            ]

    def _peers(self, work: Work, record: Record) -> dict[str, Contender]:
        peers = {}
        for name in self._setting.peers:
            try:
                if name in work.peers and (run := work.peers[name]()):
                    peers[name] = run
            except Exception as error:
                record.notes.append(f"{name}: {describe(error)}")
        return peers


def _problem(timing: Timing) -> str:
    if timing.error > 1:
        return f"differs from float64 by {timing.error:.3g} times the tolerance"
    return timing.failure

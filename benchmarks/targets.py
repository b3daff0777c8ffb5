"""The speed targets, each beside the figure that a run reached."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .cases import PASSES, RESNET50_LAYERS, Case
from .results import Record, Run

Key = TypeVar("Key")

# Multiples of the floor for forward, backward and infer, by layout and by whether it is f32.
_GPU_BATCHNORM = {
    ("nhwc", False): (1.50, 1.55, 1.05),
    ("nchw", False): (1.40, 1.40, 1.10),
    ("nhwc", True): (1.55, 1.65, 1.05),
    ("nchw", True): (1.35, 1.35, 1.10),
}
_CPU_F32_BATCHNORM = (1.6, 1.6, 1.15)
_CPU_HALF_SPEEDUP = 2
_GPU_REDUCTIONS = {"sum": 1.2, "max": 1.2, "norm1": 1.2, "moments": 1.35, "argmax": 1.35}
_CPU_REDUCTIONS = 1.4
_CHECKSUM = 1.1
_OVER_BEST_PEER = 1.05
_OVER_UNFUSED = 1.05
_HEURISTIC_MEDIAN, _HEURISTIC_WORST = 1.05, 1.25
_STEP_SPEEDUP = {"f16": 1.2, "bf16": 1.45}
_OVERHEAD = {"function call": 2, "ck_py.torch call": 2, "plan execute": 1}
_FIRST_CALL_SECONDS = {False: 15, True: 30}  # by whether it is a GPU
_BUILD_SECONDS, _BUILD_GIGABYTES = 240, 2

KERNEL_SUITES = ("resnet", "shapes", "fusion", "reductions", "checksum")


@dataclass(frozen=True)
class Target:
    name: str
    unit: str
    limit: float
    reached: float | None  # None where a case failed
    at_least: bool = False

    @property
    def met(self) -> bool:
        if self.reached is None:
            return False
        return self.reached >= self.limit if self.at_least else self.reached <= self.limit


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def _over(summary: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    """No figure unless every case has one: leaving out a failure would flatter the rest."""
    listed = list(values)
    known = [value for value in listed if value is not None]
    return summary(known) if known and len(known) == len(listed) else None


def geometric_mean(values: Iterable[float | None]) -> float | None:
    return _over(statistics.geometric_mean, values)


def of_suite(run: Run, *suites: str) -> list[Record]:
    return [record for record in run.records if record.case.suite in suites]


def grouped(records: Iterable[Record], key: Callable[[Case], Key]) -> dict[Key, list[Record]]:
    groups: dict[Key, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record.case), []).append(record)
    return groups


def _network(layers: Sequence[Record]) -> Record:
    def total(seconds: Callable[[Record], float | None]) -> float | None:
        return _over(math.fsum, (ratio(seconds(r), 1 / r.case.layers) for r in layers))

    first, count = layers[0].case, sum(record.case.layers for record in layers)
    case = Case(
        first.suite, first.operation, first.dtype, (), first.layout, (), first.fusion, 0, count
    )
    peers = {
        name: seconds
        for name in layers[0].peers
        if (seconds := total(lambda record: record.peers.get(name)))  # noqa: B023
    }
    return Record(
        case,
        seconds=total(lambda record: record.seconds),
        allocating_seconds=total(lambda record: record.allocating_seconds),
        unfused_seconds=total(lambda record: record.unfused_seconds),
        floor_seconds=total(lambda record: record.floor_seconds),
        peers=peers,
    )


def networks(run: Run, suite: str = "resnet") -> list[Record]:
    """The sum over all of ResNet-50's layers, for each kind of batchnorm that has them all."""
    groups = grouped(of_suite(run, suite), lambda c: (c.fusion, c.layout, c.dtype, c.operation))
    totals = (_network(layers) for layers in groups.values())
    return [total for total in totals if total.case.layers == sum(RESNET50_LAYERS.values())]


def over_floor(record: Record) -> float | None:
    return ratio(record.seconds, record.floor_seconds)


def over_best_peer(record: Record) -> float | None:
    return ratio(record.against_peers, record.best_peer_seconds)


def over_best_instance(record: Record) -> float | None:
    return ratio(record.seconds, best.seconds) if (best := record.best_instance) else None


def _batchnorm(run: Run) -> Iterator[Target]:
    for total in networks(run):
        case, name = total.case, f"ResNet-50 {total.case}"
        index = PASSES.index(case.operation)
        if case.dtype == "f64":
            continue
        if run.gpu:
            limit = _GPU_BATCHNORM[case.layout, case.dtype == "f32"][index]
            yield Target(name, "x floor", limit, over_floor(total))
        elif case.dtype == "f32":
            yield Target(name, "x floor", _CPU_F32_BATCHNORM[index], over_floor(total))
        elif "pytorch" in total.peers:
            speedup = ratio(total.peers["pytorch"], total.against_peers)
            yield Target(name, "x faster than PyTorch", _CPU_HALF_SPEEDUP, speedup, at_least=True)
    for total in networks(run, "fusion"):
        if total.unfused_seconds:
            cost = ratio(total.seconds, total.unfused_seconds)
            yield Target(f"ResNet-50 {total.case}", "x unfused", _OVER_UNFUSED, cost)


def _reductions(run: Run) -> Iterator[Target]:
    records = of_suite(run, "reductions")
    if run.gpu:
        for operation, group in grouped(records, lambda case: case.operation).items():
            name, worst = f"{operation}, worst of {len(group)}", _over(max, map(over_floor, group))
            yield Target(name, "x floor", _GPU_REDUCTIONS[operation], worst)
    elif records:
        name = f"reductions, geometric mean of {len(records)}"
        yield Target(name, "x floor", _CPU_REDUCTIONS, geometric_mean(map(over_floor, records)))
    if records := of_suite(run, "checksum"):
        worst = _over(max, map(over_floor, records))
        yield Target(f"checksum, worst of {len(records)} offsets", "x floor", _CHECKSUM, worst)


def _choices(run: Run) -> Iterator[Target]:
    if records := [
        record for record in of_suite(run, *KERNEL_SUITES) if record.peers or record.failures
    ]:
        worst = _over(max, map(over_best_peer, records))
        yield Target(f"any case, worst of {len(records)}", "x best peer", _OVER_BEST_PEER, worst)
    if picks := [over_best_instance(record) for record in of_suite(run, "heuristic")]:
        unit, median = "x best instance", _over(statistics.median, picks)
        yield Target(f"heuristic, median of {len(picks)}", unit, _HEURISTIC_MEDIAN, median)
        yield Target(f"heuristic, worst of {len(picks)}", unit, _HEURISTIC_WORST, _over(max, picks))


def _host(run: Run) -> Iterator[Target]:
    for record in of_suite(run, "training") if run.gpu else ():
        case, speedup = record.case, ratio(record.peers.get("pytorch"), record.seconds)
        limits = {("gpu time", 128): _STEP_SPEEDUP.get(case.dtype), ("wall time", 256): 1}
        if limit := limits.get((case.operation, case.shape[0])):
            name = f"training step, {case.dtype}, batch {case.shape[0]}, {case.operation}"
            yield Target(name, "x faster than PyTorch", limit, speedup, at_least=True)
    for record in of_suite(run, "overhead"):
        operation = record.case.operation
        yield Target(
            f"tiny {operation}", "x F.batch_norm", _OVERHEAD[operation], over_best_peer(record)
        )
    for record in of_suite(run, "first-call"):
        yield Target("first call, 2 cores", "s", _FIRST_CALL_SECONDS[run.gpu], record.seconds)
    for record in of_suite(run, "build"):
        yield Target(f"{record.case}, 2 cores", "s", _BUILD_SECONDS, record.seconds)
        yield Target(
            f"{record.case}, memory", "GB", _BUILD_GIGABYTES, ratio(record.peak_bytes, 1e9)
        )


def targets(run: Run) -> list[Target]:
    return [target for part in (_batchnorm, _reductions, _choices, _host) for target in part(run)]

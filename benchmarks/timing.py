"""Times contenders, by graph replay on a GPU and by the clock on a CPU."""

import contextlib
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import cffi
import torch

from .pacing import paced_medians
from .work import Contender, Setting

# Takes a contender's name and outputs, and gives their error.
Check = Callable[[str, Sequence[Any]], float]

_GRAPH_CALLS = 8  # at least, so that the gap between two replays does not count
_GPU_ROUNDS = 5
_FOREIGN_CALLS = 1000
_SLOW_SECONDS = 5e-3  # a call this long gains nothing from a graph
_CPU_ROUNDS = 25
_CPU_ROUND_SECONDS = 0.003
_CPU_LONG_SECONDS = 0.02  # what the last contender left in the cache no longer matters
_CPU_CONTENDER_SECONDS = 0.6  # a slow contender gets fewer turns
_CPU_SLOW_SECONDS = 0.12  # a checked call this long counts as a turn


@dataclass
class Timing:
    seconds: float | None = None
    error: float = 0
    failure: str = ""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _poison(outputs: Sequence[Any]) -> None:
    """Reused memory may hold an earlier contender's right answer."""
    for output in outputs:
        if isinstance(output, torch.Tensor):
            output.fill_(math.nan if output.is_floating_point() else -1)


class _Loop:
    """Repeats `y = f(x)`, where the old y lives until the new one is made.

    If it were dropped first, glibc would give some contenders the same block again, warm in the
    cache, and others two in turn, according to the small allocations around theirs.
    """

    def __init__(self, run: Contender) -> None:
        self._run = run
        self.outputs: Sequence[Any] = ()
        self.counted_seconds = 0.0

    def clock(self) -> float:
        start = time.perf_counter()
        self.outputs = self._run(0)
        return time.perf_counter() - start


@contextlib.contextmanager
def heap_that_keeps_its_pages() -> Iterator[None]:
    """glibc hands large blocks back at once, so a peer's time would be mostly page faults."""
    ffi = cffi.FFI()
    ffi.cdef("int mallopt(int, int); int malloc_trim(size_t);")
    libc: Any = ffi.dlopen(None)
    trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(most_mappings, 0)
    try:
        yield
    finally:
        libc.mallopt(trim_threshold, 2**26)
        libc.mallopt(most_mappings, 2**16)
        libc.malloc_trim(0)


class CpuTimer:
    def __init__(self, setting: Setting) -> None:
        self._round_seconds = _CPU_ROUND_SECONDS / setting.shrink
        self._draw = random.Random(0)

    def measure(
        self, contenders: Mapping[str, Contender], slots: int, check: Check
    ) -> dict[str, Timing]:
        """Contenders take turns, so that a busy spell of the machine slows them all alike.

        The order is shuffled, so that none always finds the cache as one other left it.
        """
        timings = {name: Timing() for name in contenders}
        loops: dict[str, _Loop] = {}
        rounds: list[dict[str, float]] = []
        for name, run in contenders.items():
            try:
                _poison(run(0))
                loop = _Loop(run)
                seconds = loop.clock()
                timings[name].error = check(name, loop.outputs)
                loops[name] = loop
                if seconds > _CPU_SLOW_SECONDS:
                    rounds.append({name: seconds})
                    loop.counted_seconds = seconds
            except Exception as error:
                timings[name].failure = describe(error)
        for _ in range(_CPU_ROUNDS):
            turns = {}
            for name, loop in self._draw.sample([*loops.items()], len(loops)):
                if loop.counted_seconds < _CPU_CONTENDER_SECONDS:
                    turns[name] = self._turn(loop)
                    loop.counted_seconds += turns[name]
            rounds.append(turns)
        for name, seconds in paced_medians(rounds).items():
            timings[name].seconds = seconds
        return timings

    def _turn(self, loop: _Loop) -> float:
        """The first call meets the last contender's cache, so it counts only if it is long."""
        first, later = loop.clock(), list[float]()
        if first > _CPU_LONG_SECONDS:
            return first
        while not later or sum(later) < self._round_seconds:
            later.append(loop.clock())
        return statistics.median(later)


class _Replay(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: int


class GpuTimer:
    """A foreign kernel follows each call, as in a model: our own launches overlap each other."""

    def __init__(self, setting: Setting, rounds: int = _GPU_ROUNDS) -> None:
        self._draw, self._rounds = random.Random(0), rounds
        self._start_afresh()
        self._foreign: Callable[[], object] = lambda: None
        self._foreign_seconds = 0.0
        if not setting.back_to_back:
            self._foreign = torch.ones(1, device=setting.device).neg_
            self._foreign()
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                alone = self._capture(lambda index: None, _FOREIGN_CALLS)
            self._foreign_seconds = self._take_turns({"foreign": alone})["foreign"]

    def _start_afresh(self) -> None:
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        self._last_graph: torch.cuda.CUDAGraph | None = None  # keeps the pool's memory for reuse

    def measure(
        self, contenders: Mapping[str, Contender], slots: int, check: Check
    ) -> dict[str, Timing]:
        """All are captured and checked first. Then they take shuffled turns, as on a CPU."""
        memory = torch.cuda.get_device_properties(self._stream.device).total_memory
        if torch.cuda.memory_reserved() > memory / 2:
            self._start_afresh()
            torch.cuda.empty_cache()
        timings, replays = {}, {}
        for name, run in contenders.items():
            torch.cuda.synchronize()
            try:
                with torch.cuda.stream(self._stream):
                    seconds, replay, outputs = self._prepare(run, slots)
                    timings[name] = Timing(seconds, check(name, outputs))
                if replay:
                    replays[name] = replay
            except Exception as error:
                timings[name] = Timing(failure=describe(error))
                self._start_afresh()  # a broken capture may still hold the stream and the pool
        torch.cuda.synchronize()
        for name, seconds in self._take_turns(replays).items():
            timings[name].seconds = seconds - self._foreign_seconds
        return timings

    def _prepare(self, run: Contender, slots: int) -> tuple[float, _Replay | None, Sequence[Any]]:
        """The time of a plain call, a graph unless that call is slow, and the outputs to check."""
        outputs: list[Sequence[Any]] = [()] * slots

        def call(slot: int = slots - 1) -> None:
            outputs[slot] = run(slot)  # kept, so that outputs rotate as inputs do

        _poison(run(slots - 1))  # compiles and plans, which no capture may include
        once = self._seconds(call, repeats=1)
        if once > _SLOW_SECONDS:  # perhaps the host was held up, so look again
            once = self._seconds(call, repeats=3 if once < 10 * _SLOW_SECONDS else 1)
        if once > _SLOW_SECONDS:
            return once, None, outputs[-1]

        calls = slots * math.ceil(_GRAPH_CALLS / slots) if once < _SLOW_SECONDS / 10 else slots
        replay = self._capture(lambda index: call(index % slots), calls)
        _poison(outputs[-1])
        replay.graph.replay()
        return once, replay, outputs[-1]

    def _capture(self, call: Callable[[int], None], calls: int) -> _Replay:
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also empty the allocator's cache, which takes longer than the rest.
        graph.capture_begin(self._pool, capture_error_mode="relaxed")
        try:
            for index in range(calls):
                call(index)
                self._foreign()
        finally:
            graph.capture_end()
        self._last_graph = graph
        return _Replay(graph, calls)

    def _take_turns(self, replays: Mapping[str, _Replay]) -> dict[str, float]:
        turns: dict[str, list[float]] = {name: [] for name in replays}
        for _ in range(self._rounds):
            for name, (graph, calls) in self._draw.sample([*replays.items()], len(replays)):
                graph.replay()  # keeps the GPU busy while the next is launched, and is not timed
                turns[name].append(self._seconds(graph.replay, repeats=1) / calls)
        return {name: statistics.median(seconds) for name, seconds in turns.items()}

    @staticmethod
    def _seconds(launch: Callable[[], None], repeats: int) -> float:
        events: list[Any] = [
            torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            for _ in range(repeats + 1)
        ]
        events[0].record()
        for event in events[1:]:
            launch()
            event.record()
        events[-1].synchronize()
        return float(statistics.median(a.elapsed_time(b) for a, b in pairwise(events))) / 1e3


Timer = CpuTimer | GpuTimer

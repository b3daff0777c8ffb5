"""Which schedules are timed, and when the prices are fitted."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from ck_py._cli.workload import Workload
from ck_py.generator import Instance

from .clocks import Clock
from .fit import fit
from .measurements import Measurements, Trial
from .model import CHEAPEST, Floats, Model, Offer, Schedule, pick_of

# Timing only the cheapest schedules would let a fit come to favour ones that were never timed. So
# the cheapest at a few sets of prices that are wrong by about this factor are timed too.
_SHAKES, _SHAKE = 6, 2.5
# On a CPU only a reduction has a choice, of one stream or several, and both are timed.
_CPU_WAYS = [(1, 0), (2, 0)]
# No error of the model is as large as this factor over the pick, and slow runs use up the time.
_HOPELESS = 8


@dataclass
class Survey:
    model: Model
    clock: Clock
    problems: Sequence[Workload]
    """Three at least. The time may run out first."""
    seconds: float
    names: str = "*"
    """Of the prices to fit."""

    def run(self, measurements: Measurements, old: Floats) -> Floats:
        """Fills `measurements`, and returns the new prices.

        A third of the problems and of the time goes to each of two fits, the second of which also
        sees what the first has come to favour. The last third is left out.
        """
        count = len(self.problems)
        *rounds, left_out = (self.problems[n * count // 3 : (n + 1) * count // 3] for n in range(3))
        new = old
        for problems in rounds:
            measurements.fitted += self._trials(problems, [new])
            print(f"Fitting to {len(measurements.fitted)} problems", flush=True)
            new = fit(self.model, measurements.fitted, old, self.names)
        print("Timing other problems, which the fit has not seen", flush=True)
        measurements.left_out += self._trials(left_out, [old, new])
        return new

    def _trials(self, problems: Sequence[Workload], price_sets: Sequence[Floats]) -> list[Trial]:
        end, draw = time.monotonic() + self.seconds / 3, np.random.default_rng(0)
        trials = []
        gpu = self.model.library.flavor.target.backend == "gpu"
        shakes, each_way = (_SHAKES, [CHEAPEST]) if gpu else (0, _CPU_WAYS)
        for workload in problems:
            shaken = price_sets[-1] * _SHAKE ** draw.normal(size=(shakes, len(price_sets[-1])))
            schedules: dict[Schedule, Floats] = {}
            for prices, ways in product((*price_sets, *shaken), each_way):
                offers = self.model.offers(workload, prices, ways)
                schedules |= dict.fromkeys(_worth_timing(offers), prices)
            trials.append(Trial(workload, self.clock(workload, schedules)))
            if time.monotonic() > end:
                break
        timed = [trial for trial in trials if trial.seconds]
        if len(timed) < len(trials):
            print(f"Other work disturbed {len(trials) - len(timed)} of {len(trials)} problems")
        if not timed:
            raise ValueError("the machine is too busy to measure, or has fewer cores than threads")
        return timed


def _worth_timing(offers: Sequence[Offer]) -> Iterator[Schedule]:
    """Also those that the heuristic may not pick, but no general kernel's beside its own."""
    pick = pick_of(offers)
    kernel = Instance.parse(pick.schedule.instance).kernel.name
    for schedule, seconds, may_pick in offers:
        if seconds <= _HOPELESS * pick.seconds and (
            may_pick or schedule.instance.startswith(kernel)
        ):
            yield schedule

"""Least squares on the logarithms of the times, with a penalty for each wrong pick."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

import numpy as np
from scipy.linalg import qr
from scipy.optimize import least_squares

from ck_py.generator.prices import table_for

from .measurements import Trial
from .model import Floats, Model, Offer, PriceSets, Schedule

# An error that all of a problem's schedules share changes no pick, so this much of it is forgiven.
_SHARED_FORGIVEN = 0.75
# Larger errors are more likely a fault of the model than of a price, and count less.
_USUAL_ERROR = 0.1
# A schedule that is this much slower than the fastest, or more, should be priced so at least.
_MARGIN = 0.05
_PICK_WEIGHT = 6
# What it costs to move a price by a factor of e; and how far it may go in one fit.
_MOVE_WEIGHT, _MOST_FACTOR = 0.1, 20
# A price whose standard error is larger, given those that are better known, stays as it is.
_MOST_STANDARD_ERROR = 0.2
# Unless one of these factors betters the fit by that many times the noise.
_JUMPS, _TELLING_JUMP = (1 / 4, 1 / 2, 3 / 4, 4 / 3, 2, 4), 3
_LEAST_NOISE = 0.02  # few problems can be fitted more closely than any clock deserves
_STEP = 0.02  # of a logarithm, for derivatives: wide, since the model has kinks
_MOST_ITERATIONS = 25


def current_offers(model: Model, trial: Trial, prices: Floats) -> list[Offer]:
    """Those of the timed schedules that the library still has."""
    offers: dict[Schedule, Offer] = {}
    for ways in {schedule.ways for schedule in trial.seconds}:
        offers |= {offer.schedule: offer for offer in model.offers(trial.workload, prices, ways)}
    return [offers[schedule] for schedule in trial.seconds if schedule in offers]


class _Residuals:
    """Those of one problem, with a row for each set of prices."""

    def __init__(self, model: Model, trial: Trial, offers: Sequence[Offer]) -> None:
        self._estimate = model.estimator(trial.workload, [offer.schedule for offer in offers])
        self._times = np.log([trial.seconds[offer.schedule] for offer in offers])
        # The slower a schedule, the less it matters by how much.
        self._weights = np.exp(self._times.min() - self._times)
        self._rivals = np.flatnonzero([offer.may_pick for offer in offers])
        self._best = int(min(self._rivals, key=lambda index: self._times[index], default=0))
        self._losses = self._times[self._rivals] - self._times[self._best]

    def __call__(self, sets: PriceSets) -> Floats:
        estimates = np.log(self._estimate(sets))
        errors = estimates - self._times
        errors -= _SHARED_FORGIVEN * (errors @ self._weights)[:, None] / self._weights.sum()
        errors = self._weights * _USUAL_ERROR * np.arcsinh(errors / _USUAL_ERROR)
        leads = estimates[:, self._rivals] - estimates[:, [self._best]]
        shortfalls = np.maximum(np.minimum(self._losses, _MARGIN) - leads, 0)
        return np.hstack([errors, _PICK_WEIGHT * self._losses * shortfalls])


def fit(model: Model, trials: Sequence[Trial], start: Floats, names: str = "*") -> Floats:
    """New prices, to three digits, for those whose `names` match.

    The others, and those that the trials do not determine, stay as in `start`.
    """
    offered = [(trial, current_offers(model, trial, start)) for trial in trials]
    problems = [_Residuals(model, trial, offers) for trial, offers in offered if offers]
    if not problems:
        raise ValueError("the library has none of the schedules that were timed; measure again")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:

        def residuals(moves: Floats) -> Floats:
            """Each row of `moves` has the logarithms of the prices over those of `start`."""
            sets = PriceSets(start * np.exp(moves))
            each = pool.map if len(moves) > 1 else map
            return np.hstack(list(each(lambda problem: problem(sets), problems)))

        # How well a price is known shows only where all of them fit.
        every = np.eye(len(start))[are_fitted(model, names)]
        move = _solve(residuals, every, np.zeros(len(start)))
        times = sum(len(offers) for _, offers in offered)
        noise = max(float(np.linalg.norm(residuals(move[None])) / times**0.5), _LEAST_NOISE)
        known = _determined(_slopes(residuals, every, move), noise)
        free = every[known]
        if not len(free):
            return start
        move = _solve(residuals, free, move)
        rest = np.delete(every, known, axis=0)
        while (jump := _best_jump(residuals, rest, move, noise)) is not None:
            is_taken = rest @ jump != 0
            free, rest = np.vstack([free, rest[is_taken]]), rest[~is_taken]
            move = _solve(residuals, free, move + jump)
    rounded = [float(f"{price:.3g}") for price in start * np.exp(move)]
    return np.where(free.any(axis=0), rounded, start)


def are_fitted(model: Model, names: str) -> list[bool]:
    """A GPU's `instruction` is the unit of its counts. Set free, it only drifts against them."""
    target = model.library.flavor.target
    return [
        fnmatchcase(name, names) and (target.backend, name) != ("gpu", "instruction")
        for name in table_for(target, "").prices
    ]


def _slopes(residuals: Callable[[Floats], Floats], directions: Floats, move: Floats) -> Floats:
    rows = residuals(np.vstack([move, move + _STEP * directions]))
    return np.transpose((rows[1:] - rows[0]) / _STEP)


def _solve(residuals: Callable[[Floats], Floats], directions: Floats, guess: Floats) -> Floats:
    """The best move along the `directions`, which are rows."""
    pull = _MOVE_WEIGHT * np.eye(len(directions))
    found = least_squares(
        lambda x: np.append(residuals((x @ directions)[None]), pull @ x),
        directions @ guess,
        lambda x: np.vstack([_slopes(residuals, directions, x @ directions), pull]),
        bounds=(-np.log(_MOST_FACTOR), np.log(_MOST_FACTOR)),
        ftol=1e-3,
        max_nfev=_MOST_ITERATIONS,
    )
    return np.asarray(found.x @ directions)


def _best_jump(
    residuals: Callable[[Floats], Floats], directions: Floats, move: Floats, noise: float
) -> Floats | None:
    """A threshold has no slope, and a price that is far too low has little. So some are tried."""
    if not len(directions):
        return None
    jumps = np.vstack([step * directions for step in np.log(_JUMPS)])
    now, *then = np.square(residuals(np.vstack([move, move + jumps]))).sum(axis=1)
    return jumps[np.argmin(then)] if now - min(then) > (_TELLING_JUMP * noise) ** 2 else None


def _determined(slopes: Floats, noise: float) -> list[int]:
    """Pivoting takes the prices from the best known on, each with what the earlier ones leave."""
    _, triangle, order = qr(slopes, mode="economic", pivoting=True)
    is_known = noise < _MOST_STANDARD_ERROR * np.abs(np.diag(triangle))
    return sorted(order[: is_known.sum()])

"""Measures, fits and writes the cost model's prices for this device.

It times the schedules of random problems, and reports the regret of the picks on problems that the
fit has not seen. The prices are written only if that regret is no worse than with the old ones.
"""

import argparse
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

import ck_py as ck
from ck_py import _cache
from ck_py._binding.library import library_for
from ck_py._cli.common import require_writable
from ck_py._cli.workload import Workload
from ck_py._devices import device_for, local_target, parse_device, target_of
from ck_py._settings import is_set, parse_target
from ck_py.generator.operations import OPERATIONS
from ck_py.generator.prices import FOLDER, table_for

from ..__main__ import positive
from ..cases import FLOATS
from . import regret
from .clocks import clock_for
from .fit import are_fitted, current_offers, fit
from .measurements import Measurements
from .model import Floats, Model, describe_device
from .survey import Survey
from .tables import write_table
from .workloads import workloads


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.prices",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--device", choices=("gpu", "cpu"), type=str.lower, help="default: a GPU if there is one")
    add(
        "--seconds",
        type=positive,
        default=300,
        help="to measure for, besides building and fitting; default: %(default)s",
    )
    add("--problems", type=positive, default=3000, help="the most to time; default: %(default)s")
    add("--seed", type=int, default=0, help="of the problems; default: %(default)s")
    add(
        "--operation",
        nargs="+",
        choices=OPERATIONS,
        default=list(OPERATIONS),
        metavar="NAME",
        help=f"{', '.join(OPERATIONS)}; default: all",
    )
    add(
        "--prices",
        default="*",
        metavar="PATTERN",
        help="the names of those to fit, as in 'rows_*'; default: all",
    )
    add("--dtype", nargs="+", choices=FLOATS, help="default: f32, and f16 on a GPU or else bf16")
    add("--shrink", type=positive, default=1, metavar="N", help="a dry run at 1/N of each size")
    add(
        "--output",
        type=Path,
        default=Path("out/prices.json"),
        metavar="JSON",
        help="for the measurements; default: %(default)s",
    )
    add("--refit", type=Path, metavar="JSON", help="measure nothing: fit to these measurements")
    add("--dry-run", action="store_true", help="write no prices")
    return parser


def _provide_kernels(model: Model, problems: Iterable[Workload]) -> None:
    """All in one build, which uses every core. Where that fails, general instances stand in."""
    kernels = {model.wanted_module(problem): problem for problem in problems}
    kernels.pop("", None)
    if kernels and not is_set("_CK_PY_CATALOG_ONLY"):
        print(f"Building what is missing of {len(kernels)} kernels", flush=True)
        with suppress(ck.BuildError):
            _cache.obtain(model.library.flavor, sorted(kernels))
    for problem in kernels.values():
        model.library.provide_tiles(model.handle(problem))


def _unmeasured(device_kind: str | None) -> Measurements:
    target = local_target()
    if device_kind:
        target = target_of(parse_device("cuda" if device_kind == "gpu" else "cpu"))
    device = device_for(target)
    assert device is not None
    return Measurements(str(target), describe_device(library_for(target), device))


def _measure(
    options: argparse.Namespace, model: Model, measurements: Measurements, old: Floats
) -> Floats:
    target = model.library.flavor.target
    device, gpu = device_for(target), target.backend == "gpu"
    assert device is not None
    dtypes = options.dtype or ("f16" if gpu else "bf16", "f32")
    drawn = workloads(options.seed, gpu, options.operation, dtypes, options.shrink)
    problems = list(islice(drawn, max(options.problems, 3)))
    _provide_kernels(model, problems)
    print(f"Measuring {measurements.hardware} for up to {options.seconds} s", flush=True)
    survey = Survey(model, clock_for(model, device), problems, options.seconds, options.prices)
    try:
        return survey.run(measurements, old)
    finally:
        if measurements.fitted:
            measurements.save(options.output)
            print(f"The measurements are in {options.output}")


def _refit(model: Model, measurements: Measurements, old: Floats, names: str) -> Floats:
    trials = measurements.fitted
    _provide_kernels(model, (trial.workload for trial in trials + measurements.left_out))
    timed = sum(len(trial.seconds) for trial in trials)
    known = sum(len(current_offers(model, trial, old)) for trial in trials)
    print(f"Fitting to {len(trials)} problems; this library has {known} of their {timed} schedules")
    return fit(model, trials, old, names)


def _run(options: argparse.Namespace, folder: Path) -> None:
    writes = not options.dry_run and options.shrink == 1
    if options.refit:
        measurements = Measurements.load(options.refit)
    else:
        require_writable("the folder of --output", options.output.parent)
        measurements = _unmeasured(options.device)
    target = parse_target(measurements.target, "the measurements' target")
    table = table_for(target, measurements.model, folder)
    old = np.array(list(table.prices.values()), float)
    with Model(library_for(target), measurements.device) as model:
        if not any(are_fitted(model, options.prices)):
            raise ValueError(
                f"--prices {options.prices!r} matches no price of {table.name} that can be fitted"
            )
        if options.refit:
            new = _refit(model, measurements, old, options.prices)
        else:
            new = _measure(options, model, measurements, old)
        found = list(regret.regrets(model, measurements.left_out, old, new))

    print(f"\n| price | {table.name} | new |\n|---|---|---|")
    for name, before, after in zip(table.prices, old, new, strict=True):
        print(f"| {name} | {before:g} | {'the same' if after == before else f'{after:g}'} |")
    if not found:
        raise ValueError("no problem that was left out has both of its picks timed; measure again")
    print(f"\nRegret on the problems that were left out:\n\n{regret.table(found)}\n")
    if untimed := len(measurements.left_out) - len(found):
        print(f"{untimed} more have a pick that was not timed.")
    worst = max(found, key=lambda one: one.new)
    print(f"The worst is {worst.trial.workload}.")
    before, after = regret.means(found)
    print(f"The geometric mean is {before:.4f} with the old prices, and {after:.4f} with the new.")
    if writes and after <= before:
        print(f"Wrote {write_table(measurements, new, folder, options.prices)}")
    else:
        print("No prices were written.")


def main(arguments: list[str], folder: Path = FOLDER) -> int:
    parser = _parser()
    try:
        _run(parser.parse_args(arguments), folder)
    except (ck.Error, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

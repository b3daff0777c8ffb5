"""Random problems of every operation, on few enough kernels to build in minutes."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ck_py._cli.workload import Workload
from ck_py.generator.operations import OPERATIONS, Operation
from ck_py.generator.operations.crc import CRC_BITS

from ..draws import random_case

# Activations, with or without a residual, and reductions: cheap and costly ones of each.
_FUSIONS = ((None, False), ("silu", False), ("relu", True))
_REDUCTIONS = ("sum", "max", "norm2", "logsumexp", "argmax")
_LEAST_BYTES = 2**20
_PADDED_SHARE = 0.15  # on a GPU, where padding has a price
# A CPU's estimates also decide whether to wake threads, so they must hold for small problems too.
_SMALL_SHARE, _SMALLER = 0.25, 32


def workloads(
    seed: int, gpu: bool, operations: Sequence[str], dtypes: Sequence[str], shrink: int
) -> Iterator[Workload]:
    """The operations in turn, without end, and most often those with most to choose."""
    draw, entries = random.Random(seed), [OPERATIONS[name] for name in operations]
    rich = [
        one
        for one in entries
        if one.family.has_channels and (gpu or not one.family.normalizes_rows)
    ]
    while True:
        for entry in (*entries, *rich, *rich):
            smaller = _SMALLER if not gpu and draw.random() < _SMALL_SHARE else 1
            yield _workload(draw, gpu, entry, draw.choice(dtypes), shrink * smaller)


def _workload(
    draw: random.Random, gpu: bool, entry: Operation, dtype: str, shrink: int
) -> Workload:
    """x has 1 to 256 MB, or 64 MB on a CPU, over `shrink`."""
    family, most = entry.family, 2**28 if gpu else 2**26
    size = _LEAST_BYTES * (most / _LEAST_BYTES) ** draw.random()
    if family.is_flat:
        kind = draw.choice(list(CRC_BITS))
        return Workload(entry.name, (math.ceil(size / shrink),), "u8", (0,), kind=kind)

    traits = {
        "reduction": family.combines,
        "rownorm": family.normalizes_rows,
        "groupnorm": family.has_groups,
        "batchnorm": True,
    }
    case = random_case(draw, gpu, [next(kind for kind, has in traits.items() if has)])
    case = replace(case, dtype=dtype)
    # The benchmark's norms have this range of sizes already, but its reductions are all large.
    case = case.shrunk(math.ceil(case.bytes / (size if family.combines else most)) * shrink)
    if family.combines:
        op = draw.choice(_REDUCTIONS) if entry.name == "reduce" else "sum"
        name = "reduce_with_indices" if op.startswith("arg") else entry.name
        return Workload(name, case.shape, dtype, case.axes, (op.removeprefix("arg"),))

    samples, channels, *sides = case.shape
    shape, axis = case.shape, 1
    if case.layout == "nhwc":
        shape, axis = (samples, *sides, channels), len(sides) + 1
    if family.normalizes_rows:
        return Workload(entry.name, shape, dtype, (axis,), pre_add=case.adds)
    others = tuple(one for one in range(len(shape)) if one != axis)
    if not entry.takes_activation:
        return Workload(entry.name, shape, dtype, others)
    if gpu and family.takes_valid and draw.random() < _PADDED_SHARE:
        return Workload(entry.name, shape, dtype, others, is_padded=True)
    activation, residual = draw.choice(_FUSIONS)
    workload = Workload(entry.name, shape, dtype, others, activation=activation, residual=residual)
    return replace(workload, groups=case.groups or None)

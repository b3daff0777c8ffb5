"""Cases drawn at random. Named shapes alone hide whatever they leave out."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from ck_py.generator.activations import ACTIVATIONS
from ck_py.generator.operations import REDUCTIONS
from ck_py.generator.operations.crc import CRC_BITS

from .cases import (
    COMMON_REDUCTIONS,
    FLOATS,
    ITEM_BYTES,
    LAYOUTS,
    PASSES,
    SINGLE_REDUCTIONS,
    TRANSFORMED,
    TUNED_DTYPES,
    Case,
    Shape,
    fusion_of,
)

# Weights: how often each is drawn.
KINDS = {
    "batchnorm": 3,
    "activation": 6,
    "groupnorm": 4,
    "padded": 1,
    "rownorm": 4,
    "user": 2,
    "reduction": 7,
    "several": 1.5,
    "l1_backward": 0.25,
    "checksum": 0.25,
    "crc": 0.5,
}
_DTYPES = dict.fromkeys(ITEM_BYTES, 1) | dict.fromkeys(TUNED_DTYPES, 8) | {"f64": 2}
_RANKS = {2: 1, 3: 1, 4: 7, 5: 1}
# A rank and its reduced axes. Neighbours that are both kept or both reduced would fold into one.
_FOLDS: dict[tuple[int, Shape], int] = {
    (1, (0,)): 1,
    (2, (0,)): 6,
    (2, (1,)): 6,
    (3, (1,)): 4,
    (3, (0, 2)): 3,
    (4, (0, 2)): 1,
    (4, (1, 3)): 1,
}
_LEAST_REDUCED_BYTES = 10**8


def _between(draw: random.Random, low: float, high: float) -> int:
    return max(1, round(math.exp(draw.uniform(math.log(low), math.log(high)))))


def _length(draw: random.Random, low: float, high: float, regular: float = 0.75) -> int:
    """Most real lengths are multiples of 8."""
    value = _between(draw, low, high)
    return value - value % 8 if value > 8 and draw.random() < regular else value


def heuristic_case(draw: random.Random, gpu: bool, dtypes: tuple[str, ...]) -> Case:
    """A batchnorm two times in three, or else a reduction, of 1 to 256 MB (64 MB on a CPU)."""
    dtype = draw.choice(dtypes or TUNED_DTYPES)
    elements = _between(draw, 2**20, 2**28 if gpu else 2**26) // ITEM_BYTES[dtype]
    if draw.random() < 2 / 3:
        channels = _length(draw, 3, 2048)
        rank = draw.choices((2, 4, 5), weights=(1, 8, 1))[0]
        widest = min(224, (elements / channels / 2) ** (1 / max(1, rank - 2)))
        sides = (_between(draw, min(5, widest), widest),) * (rank - 2)
        shape = (max(2, elements // (channels * math.prod(sides))), channels, *sides)
        layout = draw.choice(LAYOUTS) if sides else "nhwc"
        return Case("heuristic", draw.choice(PASSES), dtype, shape, layout)
    inner = _length(draw, 2, elements / 8)
    shape = (elements // inner, inner)
    axes: Shape = draw.choice(((0,), (1,)))
    if draw.random() < 0.4:
        middle = _length(draw, 2, shape[0] / 2)
        shape = (shape[0] // middle, middle, inner)
        axes = draw.choice(((1,), (0, 2)))
    return Case("heuristic", draw.choice(COMMON_REDUCTIONS), dtype, shape, axes=axes)


def _dtype(draw: random.Random, among: Sequence[str]) -> str:
    return draw.choices(among, [_DTYPES[name] for name in among])[0]


def _batchnorm(draw: random.Random, gpu: bool, activation: str) -> Case:
    """Of 1 to 256 MB, or 64 MB on a CPU."""
    operation, dtype = draw.choice(PASSES), _dtype(draw, FLOATS)
    elements = _between(draw, 2**20, 2**28 if gpu else 2**26) // ITEM_BYTES[dtype]
    channels = _length(draw, 3, 2048)
    (rank,) = draw.choices(list(_RANKS), list(_RANKS.values()))
    widest = min(
        224 ** (2 if rank == 3 else 1), (elements / channels / 2) ** (1 / max(1, rank - 2))
    )
    sides = [_between(draw, min(5, widest), widest) for _ in range(rank - 2)]
    if draw.random() < 0.5:
        sides = sides[:1] * len(sides)
    shape = (max(2, elements // (channels * math.prod(sides))), channels, *sides)
    layout = draw.choice(LAYOUTS) if sides else "nhwc"
    # Without an activation, a residual's gradient is dy itself and needs no kernel.
    adds = draw.random() < 0.25 and (operation, activation) != ("backward", "identity")
    return Case("random", operation, dtype, shape, layout, fusion=fusion_of(activation, adds))


def _groupnorm(draw: random.Random, gpu: bool, activation: str) -> Case:
    """A batchnorm's case, with groups. Its samples may be joined into a few large ones."""
    case = _batchnorm(draw, gpu, activation)
    samples, channels, *sides = case.shape
    size = draw.choice(
        [size for size in (1, 1, 2, 3, 4, 8, 10, 16, 30, 40, channels) if size <= channels]
    )
    size = size if sides else max(size, 2)  # a group of one element has no gradient to check
    groups = channels // size
    if sides and draw.random() < 0.4:
        fewer = draw.randint(1, min(samples, 4))
        samples, sides[0] = fewer, sides[0] * samples // fewer
    operation = "backward" if case.operation == "backward" else "forward"
    return replace(case, operation=operation, shape=(samples, groups * size, *sides), groups=groups)


def _rownorm(draw: random.Random, gpu: bool, activation: str) -> Case:
    """An image's channels as batchnorm has them; or else rows, a tenth of them huge."""
    case = _batchnorm(draw, gpu, activation)
    elements, shape, layout = math.prod(case.shape), case.shape, case.layout
    if layout == "nhwc":
        is_huge = draw.random() < 0.1
        length = _length(draw, *(16384, elements) if is_huge else (8, 16384))
        shape = (max(1, elements // length), length)
    return replace(
        case,
        operation=draw.choice(PASSES[:2]),
        shape=shape,
        fusion=fusion_of(activation, adds=draw.random() < 0.25),
        row_norm=draw.choice(("layer", "rms")),
    )


def _reduction(draw: random.Random, gpu: bool, operation: str, dtypes: Sequence[str]) -> Case:
    """Of 100 to 256 MB, or 128 MB on a CPU."""
    dtype = _dtype(draw, dtypes)
    size = _between(draw, _LEAST_REDUCED_BYTES, 2**28 if gpu else 2**27)
    left = size / ITEM_BYTES[dtype]
    ((rank, axes),) = draw.choices(list(_FOLDS), list(_FOLDS.values()))
    lengths = []
    for later in reversed(range(1, rank)):
        lengths.append(_length(draw, 2, left / 4**later, regular=0.5))
        left /= lengths[-1]
    lengths.append(math.ceil(left))
    draw.shuffle(lengths)
    omits_nan = dtype in FLOATS and draw.random() < 0.1
    return Case("random", operation, dtype, tuple(lengths), axes=axes, omits_nan=omits_nan)


def random_case(draw: random.Random, gpu: bool, kinds: Sequence[str] = ()) -> Case:
    """Any public operation, activation or reduction, in any dtype and layout that it takes."""
    kinds = kinds or list(KINDS)
    (kind,) = draw.choices(kinds, [KINDS[name] for name in kinds])
    curved = [name for name in ACTIVATIONS if name not in ("identity", "relu")]
    if kind == "batchnorm":
        return _batchnorm(draw, gpu, draw.choice(("identity", "relu")))
    if kind == "activation":
        return _batchnorm(draw, gpu, draw.choice(curved))
    if kind == "rownorm":
        return _rownorm(draw, gpu, "identity" if draw.random() < 0.8 else draw.choice(curved))
    if kind == "padded":
        case = _batchnorm(draw, gpu, draw.choice(("identity", "relu", "silu")))
        return replace(case, padded=True, fusion=fusion_of(case.activation, adds=False))
    if kind == "groupnorm":
        return _groupnorm(draw, gpu, draw.choice(("identity", "relu", "silu", draw.choice(curved))))
    if kind == "user" and draw.random() < 0.7:
        return replace(_batchnorm(draw, gpu, draw.choice(("relu", *curved))), traced=True)
    if kind == "user":
        case = _reduction(draw, gpu, draw.choice(list(TRANSFORMED)), FLOATS)
        return replace(case, traced=True)
    if kind == "reduction":
        return _reduction(draw, gpu, draw.choice(SINGLE_REDUCTIONS), [*_DTYPES])
    if kind == "several":
        # A product needs data of its own to stay finite.
        ops = draw.sample([op for op in REDUCTIONS if op != "prod"], draw.choice((2, 2, 3, 4)))
        return _reduction(draw, gpu, ",".join(ops), [*_DTYPES])
    if kind == "l1_backward":
        case = _batchnorm(draw, gpu, "identity")
        return Case("random", kind, case.dtype, case.shape)
    size = _between(draw, _LEAST_REDUCED_BYTES, 2**28)
    operation = draw.choice(list(CRC_BITS)) if kind == "crc" else kind
    return Case("random", operation, "u8", (size,), offset=draw.randrange(16))

"""The GPU tiles of layer and RMS norm."""

from collections.abc import Iterator

from ..kernel import Kernel
from ..operations.table import COMMON_DTYPES
from ..target import Target
from .gpu_tile import Tile


def gpu_row_tiles(kernel: Kernel, target: Target, tuned: bool) -> Iterator[Tile]:
    """Without `tuned`, what every build carries: a tile for each kind of problem, in the common
    kernels, and otherwise one for rows of whole vectors. The strided one takes anything."""
    vector = 16 // kernel.widest_item
    if kernel.is_rolled:
        yield _tile("planes", 256, 1, vector, per_unit=2)
        if tuned:
            yield _tile("columns", 256, 4, min(vector, 4), per_unit=1)
    else:
        tiles = [*(_backward(kernel, target) if kernel.family.takes_gradient else _forward(kernel))]
        yield from tiles if tuned else tiles[: 4 if kernel.dtype in COMMON_DTYPES else 1]
    yield _tile("strided", 256, 4, 1, per_unit=1 if kernel.value_dtype == "f64" else 2)


def _forward(kernel: Kernel) -> Iterator[Tile]:
    vector = 16 // kernel.widest_item
    across = min(vector, 4)  # each of a vector's rows has statistics of its own
    singles = 2 if kernel.value_dtype == "f64" else 4
    yield _tile("planes", 256, 4, vector, per_unit=4)
    yield _tile("planes", 256, 8, vector, per_unit=3)
    yield _tile("planes", 256, 4 * singles, 1, per_unit=2)
    # Wider elements and an activation each take more registers.
    down = ({8: 8, 4: 6, 2: 6} if kernel.function else {8: 12, 4: 8, 2: 6})[vector]
    yield _tile("columns", 256, down, across, per_unit=2)

    yield _tile("planes", 256, 1, vector, per_unit=6)  # for rows of one vector
    # These three suit the many lengths of 3 * 2^n.
    yield _tile("planes", 256, 3, vector, per_unit=4)
    yield _tile("planes", 128, 6, vector, per_unit=6)
    yield _tile("planes", 256, 6, vector, per_unit=3)
    yield _tile("planes", 512, 8, vector, per_unit=1)
    yield _tile("planes", 256, 2 * singles, 1, per_unit=3)
    yield _tile("planes", 256, 3 * singles, 1, per_unit=3)
    yield _tile("planes", 512, 3 * singles, 1, per_unit=1)
    yield _tile("columns", 512, down, across, per_unit=1)
    if vector > 2:  # for even lengths
        yield _tile("planes", 256, 8, 2, per_unit=3)
        yield _tile("columns", 256, 12, 2, per_unit=3 if down == 12 else 2)


def _backward(kernel: Kernel, target: Target) -> Iterator[Tile]:
    vector = 16 // kernel.widest_item
    across = min(vector, 4)
    # An AMD unit has twice the registers, and a quarter of the shared memory.
    blocks = 3 if target.platform == "hip" else 2
    yield _tile("planes", 256, 2, vector, per_unit=blocks)
    holds = target.shared_bytes > 128 << 10
    loads = (2 if vector == 8 else 3) if kernel.function else 4  # an activation needs registers too
    yield _tile("planes", 512, loads, vector, per_unit=1, hold=holds)
    is_wide = kernel.value_dtype == "f64"
    yield _tile("planes", 256, 4 if is_wide else 8, 1, per_unit=blocks)
    down = ({8: 4, 4: 4, 2: 2} if kernel.function else {8: 6, 4: 4, 2: 3})[vector]
    yield _tile("columns", 256, down, across, per_unit=2)

    yield _tile("planes", 256, 1, vector, per_unit=3)
    yield _tile("planes", 128, 3, vector, per_unit=2 if kernel.function else 3)
    yield _tile("planes", 256, loads, vector, per_unit=2, hold=holds)
    is_tight = kernel.function or vector == 2 or target.platform == "hip"  # twelve would spill
    yield _tile("columns", 256, 8 if is_tight else 12, across, per_unit=1)
    singles = 6 if kernel.function or is_wide else 12
    yield _tile("planes", 256, singles, 1, per_unit=2)
    yield _tile("planes", 512, singles, 1, per_unit=1)
    if vector > 2:
        yield _tile("planes", 256, 8 if vector == 8 else 6, 2, per_unit=2)
        yield _tile("columns", 512, 8, 2, per_unit=1)


def _tile(
    layout: str, block: int, loads: int, vector: int, *, per_unit: int, hold: bool = False
) -> Tile:
    return Tile(
        layout=layout,
        block=block,
        threads=(block, 1),
        per_thread=(loads * vector, 1) if layout == "planes" else (loads, vector),
        vector=vector,
        residency="hold" if hold else "stream",
        blocks_per_unit=per_unit,
    )

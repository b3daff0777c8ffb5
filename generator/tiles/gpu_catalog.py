"""The GPU tiles that every build carries. A new tile is one line here."""

from collections.abc import Iterator

from ..kernel import Kernel
from ..target import Target
from .gpu_tile import Tile

# Of a block's share of a unit's shared memory: kReservedSharedBytes in gpu_tiling.hpp, and the
# tables of the narrowest slab's channels.
_RESERVED_BYTES, _TABLE_BYTES = 1024, 512


def gpu_tiles(kernel: Kernel, target: Target, tuned: bool) -> Iterator[Tile]:
    """Without `tuned`, one modest tile for each layout."""
    shapes = _Shapes(kernel)
    if kernel.family.takes_spans:
        yield shapes.planes(512, loads=4, per_unit=2)
        return
    if kernel.family.is_flat:
        yield shapes.planes(256, loads=4, per_unit=4)
        yield shapes.strided(lanes=1)
        return
    if kernel.family.combines:
        yield from _tuned_reductions(shapes, target) if tuned else _reductions(shapes, target)
    elif kernel.accumulates:
        yield from _two_passes(shapes, target, tuned)
        if tuned:
            yield from (tile for tile in _resident(shapes, target) if _fits(tile, kernel, target))
        if tuned and kernel.family.has_groups:
            is_heavy = shapes.vector * kernel.widest_item > 32
            per_unit = 2 if kernel.family.takes_gradient else 3
            yield shapes.narrow(256, loads=1, per_unit=1 if is_heavy else per_unit)
            if not kernel.writes_mask:  # for an x that is no whole vectors
                yield shapes.narrow(256, loads=1, per_unit=4, vector=1)
    else:
        yield from _one_pass(shapes, tuned)
    yield shapes.strided(lanes=64)


def _columns_per_unit(target: Target) -> int:
    """An AMD unit has twice the registers of NVIDIA's, so twice the blocks take turns to wait."""
    return 4 if target.platform == "hip" else 2


def _reductions(shapes: "_Shapes", target: Target) -> Iterator[Tile]:
    yield shapes.columns(256, lanes=64, loads=2, per_unit=_columns_per_unit(target))
    yield shapes.planes(256, loads=2, per_unit=3)


def _tuned_reductions(shapes: "_Shapes", target: Target) -> Iterator[Tile]:
    kernel = shapes.kernel
    # Long arithmetic hides the wait for memory by itself, and would take long to compile.
    loads = 8 if kernel.instructions * shapes.vector < 256 else 2
    is_long = kernel.instructions * (4 if kernel.value_dtype == "f64" else 1) >= 48
    scalars = 8 if is_long else 16  # more copies of long arithmetic would spill
    # A thread keeps a state for each column of its vector, in at most 48 registers.
    columns = min(shapes.vector, 8)
    while columns > 1 and columns * kernel.state_bytes > (192 if len(kernel.members) == 1 else 128):
        columns = columns // 2 if columns * kernel.widest_item > 4 else 1
    is_heavy = kernel.state_bytes > 32
    per_unit = 2 if is_heavy else _columns_per_unit(target)
    yield shapes.columns(256, lanes=64, loads=loads, per_unit=per_unit, vector=columns)
    yield shapes.planes(256, loads=loads, per_unit=2 if is_heavy else 3)
    yield shapes.planes(256, lanes=target.wave_size, loads=loads, per_unit=2 if is_heavy else 3)
    if not is_heavy:
        yield shapes.planes(256, lanes=8, loads=loads // 2, per_unit=4)
    yield shapes.columns(128, lanes=128, loads=loads, per_unit=4, vector=columns)
    yield shapes.narrow(256, loads=8, per_unit=2 if is_heavy else 4)
    if not is_heavy:
        yield shapes.narrow(
            256, loads=4, per_unit=6 if kernel.tuned or kernel.state_bytes <= 8 else 4
        )
        yield shapes.columns(256, lanes=128, loads=scalars, per_unit=4, vector=1)
        if kernel.widest_item == 2:  # for rows of even length
            yield shapes.columns(256, lanes=128, loads=scalars, per_unit=4, vector=2)
    yield shapes.strided(lanes=128, loads=scalars, per_unit=2 if is_heavy else 4)


def _two_passes(shapes: "_Shapes", target: Target, tuned: bool) -> Iterator[Tile]:
    loads = shapes.loads(64 if tuned or shapes.kernel.f32_gradient else 32)
    columns = shapes.columns(256, lanes=64, loads=loads, per_unit=_columns_per_unit(target))
    fitting = target.shared_bytes // columns.least_shared_bytes(shapes.kernel, target.wave_size)
    if target.platform == "hip" and tuned and fitting <= 2 and shapes.kernel.widest_item == 2:
        # Its states leave room for two blocks, which then keep as much in flight as four.
        columns = shapes.columns(256, lanes=64, loads=2 * loads, per_unit=2)
    yield columns
    yield shapes.planes(256, loads=loads, per_unit=3 if shapes.kernel.padded else 4)
    if tuned and not shapes.kernel.writes_mask:
        per_unit = 3 if shapes.kernel.instructions else 4
        yield shapes.columns(256, lanes=128, loads=8, per_unit=per_unit, vector=1)


def _resident(shapes: "_Shapes", target: Target) -> Iterator[Tile]:
    if target.platform == "hip":  # 64 KB of shared memory
        yield shapes.columns(256, lanes=16, loads=shapes.loads(64), per_unit=1, hold=True)
        yield shapes.planes(256, loads=shapes.loads(64), per_unit=1, hold=True)
        return
    # One block a unit holds the most; two overlap their pauses where there are many small slabs.
    has_arithmetic = shapes.kernel.instructions > 0
    if not (has_arithmetic and shapes.kernel.family.takes_gradient):
        yield shapes.columns(256, lanes=64, loads=shapes.loads(64), per_unit=1, hold=True)
    yield shapes.columns(256, lanes=64, loads=shapes.loads(64), per_unit=2, hold=True)
    if has_arithmetic:  # More warps hide the waits within it.
        yield shapes.columns(512, lanes=64, loads=shapes.loads(32), per_unit=1, hold=True)
    yield shapes.planes(512, loads=shapes.loads(64), per_unit=1, hold=True)
    yield shapes.planes(256, loads=shapes.loads(64), per_unit=2, hold=True)
    if (
        not shapes.kernel.writes_mask and shapes.vector >= 4
    ):  # for planes such as 14 x 14, and then for small batches
        yield shapes.planes(256, loads=2, per_unit=4, vector=4, hold=True)
        yield shapes.planes(128, loads=1, per_unit=8, vector=4, hold=True)


def _one_pass(shapes: "_Shapes", tuned: bool) -> Iterator[Tile]:
    kernel = shapes.kernel
    loads = shapes.loads(64 if tuned else 16)
    yield shapes.planes(256, loads=max(1, loads // 2), per_unit=5)
    if not kernel.family.has_channels:
        return
    yield shapes.columns(128, lanes=64, loads=loads, per_unit=5)
    if tuned:
        yield shapes.columns(128, lanes=64, loads=max(1, loads // 2), per_unit=8)
        if not kernel.writes_mask:
            yield shapes.columns(256, lanes=128, loads=8, per_unit=4, vector=1)


def _fits(tile: Tile, kernel: Kernel, target: Target) -> bool:
    """Small chips lack the shared memory for a ring, and run the streaming tiles alone."""
    needed = tile.least_shared_bytes(kernel, target.wave_size) + _TABLE_BYTES + _RESERVED_BYTES
    unit_bytes = target.shared_bytes + _RESERVED_BYTES * (target.platform != "hip")
    return needed <= unit_bytes // tile.blocks_per_unit


class _Shapes:
    """Makes a kernel's tiles, with the widest vector that it can load."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.vector = 8 if kernel.writes_mask else 16 // kernel.widest_item

    def loads(self, thread_bytes: int) -> int:
        """How many vectors keep about that many bytes in flight for each thread."""
        return max(1, thread_bytes // (self.vector * self.kernel.held_item_bytes))

    def columns(
        self,
        block: int,
        *,
        lanes: int,
        loads: int,
        per_unit: int,
        vector: int = 0,
        hold: bool = False,
    ) -> Tile:
        vector = vector or min(self.vector, 8)  # a thread keeps a state for each element
        return Tile(
            layout="columns",
            block=block,
            threads=(block // lanes, lanes),
            per_thread=(loads, vector),
            vector=vector,
            residency="hold" if hold else "stream",
            blocks_per_unit=per_unit,
        )

    def planes(
        self,
        block: int,
        *,
        loads: int,
        per_unit: int,
        lanes: int = 0,
        vector: int = 0,
        hold: bool = False,
    ) -> Tile:
        lanes, vector = lanes or block, vector or self.vector
        return Tile(
            layout="planes",
            block=block,
            threads=(lanes, block // lanes),
            per_thread=(loads * vector, 1),
            vector=vector,
            residency="hold" if hold else "stream",
            blocks_per_unit=per_unit,
        )

    def narrow(self, block: int, *, loads: int, per_unit: int, vector: int = 0) -> Tile:
        vector = vector or self.vector
        return Tile(
            layout="narrow",
            block=block,
            threads=(1, block),
            per_thread=(loads * vector, 1),
            vector=vector,
            blocks_per_unit=per_unit,
        )

    def strided(self, *, lanes: int, loads: int = 2, per_unit: int = 2) -> Tile:
        return Tile(
            layout="strided",
            block=256,
            threads=(256 // lanes, lanes),
            per_thread=(loads, 1),
            vector=1,
            blocks_per_unit=per_unit,
        )

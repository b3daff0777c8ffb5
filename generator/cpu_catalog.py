"""The CPU tiles that every build carries."""

from collections.abc import Iterator

from .cpu_tile import CpuTile
from .kernel import Kernel

# Tiles that differ only in residency share their machine code, and the strided tile shares that of
# the other two, so a module compiles each loop once.
_COLUMNS = CpuTile(layout="columns", per_thread=(8, 16), vector=16)
_COLUMNS_HOLD = CpuTile(layout="columns", per_thread=(8, 16), vector=16, residency="hold")
_PLANES = CpuTile(layout="planes", per_thread=(32, 1), vector=16)
_PLANES_HOLD = CpuTile(layout="planes", per_thread=(32, 1), vector=16, residency="hold")
_NARROW = CpuTile(layout="narrow", per_thread=(256, 16), vector=16)
_STRIDED = CpuTile(layout="strided", per_thread=(8, 16), vector=16)


def cpu_tiles(kernel: Kernel) -> Iterator[CpuTile]:
    if kernel.operation == "checksum":
        yield _PLANES
    elif kernel.operation == "l1_bwd":
        yield from (_PLANES, _STRIDED)
    elif kernel.operation == "reduce":
        yield from (_COLUMNS, _PLANES, _NARROW, _STRIDED)
    else:
        yield from (_COLUMNS, _COLUMNS_HOLD, _PLANES, _PLANES_HOLD, _STRIDED)

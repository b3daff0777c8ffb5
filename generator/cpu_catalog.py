"""The CPU tiles that every build carries."""

from collections.abc import Iterator

from .cpu_tile import CpuTile
from .kernel import Kernel


def cpu_tiles(kernel: Kernel) -> Iterator[CpuTile]:
    yield CpuTile(layout="strided", per_thread=(8, 1), vector=1)

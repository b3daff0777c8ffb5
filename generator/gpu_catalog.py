"""The GPU tiles that every build carries. A new tile is one line here."""

from collections.abc import Iterator

from .kernel import Kernel
from .target import Target
from .tile import Tile


def gpu_tiles(kernel: Kernel, target: Target) -> Iterator[Tile]:
    if kernel.operation != "checksum":
        yield Tile(layout="strided", block=256, threads=(4, 64), per_thread=(4, 1), vector=1)

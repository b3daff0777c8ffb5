"""The CPU tiles that every build carries."""

from collections.abc import Iterator

from .cpu_tile import CpuTile
from .kernel import Kernel


def cpu_tiles(kernel: Kernel) -> Iterator[CpuTile]:
    # Tiles that differ only in residency share their machine code, and the strided tile shares
    # that of the others, so a module compiles each loop once.
    is_batchnorm = kernel.operation.startswith("batchnorm")
    # Memory serves a core best in 4 to 8 streams. A row is one, or two in backward.
    rows, chains = (4, 2) if kernel.operation == "batchnorm_bwd" else (8, 4)
    for residency in ("stream", "hold") if is_batchnorm else ("stream",):
        if is_batchnorm or kernel.operation == "reduce":
            yield CpuTile(layout="columns", per_thread=(rows, 16), vector=16, residency=residency)
        yield CpuTile(layout="planes", per_thread=(chains * 16, 1), vector=16, residency=residency)
    if kernel.operation == "reduce":
        yield CpuTile(layout="narrow", per_thread=(256, 16), vector=16)
    if kernel.operation != "checksum":
        yield CpuTile(layout="strided", per_thread=(rows, 16), vector=16)

"""How a CPU kernel's work is laid over SIMD registers."""

import re
from dataclasses import dataclass

from .kernel import Kernel
from .rules import SpecError, require, require_count, require_one_of, require_pair
from .target import Target

_NAME = re.compile(r"cpu_([a-z]+)_s(\d{1,4})x(\d{1,4})_v(\d{1,2})_([a-z]+)")


@dataclass(frozen=True, kw_only=True)
class CpuTile:
    """A CPU tile."""

    layout: str = "columns"
    per_thread: tuple[int, int]
    vector: int
    residency: str = "stream"

    threads = (1, 1)
    blocks_per_unit = 1

    def __post_init__(self) -> None:
        require_one_of("layout", self.layout, ("columns", "planes", "narrow", "strided"))
        require_one_of("residency", self.residency, ("stream", "hold"))
        require_pair("per_thread", self.per_thread, 1024)
        require_count("vector", self.vector, 64)

    def check(self, kernel: Kernel, target: Target) -> None:
        """Raises SpecError unless this tile can be built for that kernel and target."""
        require(target.backend == "cpu", f"{target} takes GPU tiles, not CPU tiles")

    @classmethod
    def parse(cls, name: str) -> "CpuTile":
        match = _NAME.fullmatch(name)
        if match is None:
            raise SpecError(f"{name!r} spells no tile, as cpu_columns_s8x16_v16_stream does")
        return cls(
            layout=match[1],
            per_thread=(int(match[2]), int(match[3])),
            vector=int(match[4]),
            residency=match[5],
        )

    @property
    def name(self) -> str:
        reduced, kept = self.per_thread
        return f"cpu_{self.layout}_s{reduced}x{kept}_v{self.vector}_{self.residency}"

    @property
    def holds(self) -> bool:
        return self.residency == "hold"

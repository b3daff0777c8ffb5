"""How a GPU kernel's work is laid over threads."""

import re
from dataclasses import dataclass

from ..kernel import Kernel
from ..operations.table import ITEM_BYTES
from ..rules import (
    SpecError,
    is_power_of_two,
    require,
    require_count,
    require_one_of,
    require_pair,
)
from ..target import Target

LAYOUTS = ("columns", "planes", "narrow", "strided")
# Tiles in flight while a resident block works on one; kRingDepth in gpu/geometry.hpp.
RING_DEPTH = 2
_NAME = re.compile(
    r"([a-z]+)_b(\d{1,4})_t(\d{1,4})x(\d{1,4})_s(\d{1,4})x(\d{1,4})_v(\d{1,2})_([a-z]+)(\d{1,2})"
)


@dataclass(frozen=True, kw_only=True)
class Tile:
    """A GPU tile. Pairs are (along the reduced axes, along the kept axes).

    `layout` is the family: `columns` where the kept axis is contiguous (NHWC, and tiny planes),
    `planes` where a reduced one is (NCHW, rows), `narrow` for reductions through shared
    memory, of short or unaligned rows, and for groups with no spatial axis, and `strided` for
    anything.
    `threads` is the block's thread cluster. In `columns` and `strided` its kept side is the widest
    slab: where a slab is narrower, the spare threads take further rows. A reduction in `columns`
    with one thread along the reduced axes gives each thread whole columns.
    `per_thread` is the elements that a thread loads before it uses the first, `vector` at a time.
    `residency` is `hold`, one launch that keeps data on chip between the passes, or `stream`, a
    launch for each pass. `blocks_per_unit` blocks divide a compute unit's registers and memory.

    A layer or RMS norm's rows stay in registers, `per_thread` elements in each of up to `block`
    threads. There `hold` keeps backward's sums for dscale and dbias in shared memory.
    """

    layout: str = "columns"
    block: int
    threads: tuple[int, int]
    per_thread: tuple[int, int]
    vector: int
    residency: str = "stream"
    blocks_per_unit: int = 1

    def __post_init__(self) -> None:
        require_one_of("layout", self.layout, LAYOUTS)
        require_one_of("residency", self.residency, ("stream", "hold"))
        require_count("block", self.block, 1024)
        require_pair("threads", self.threads, 1024)
        require_pair("per_thread", self.per_thread, 256)
        require_count("vector", self.vector, 16)
        require_count("blocks_per_unit", self.blocks_per_unit, 16)
        require(
            self.threads[0] * self.threads[1] == self.block,
            f"threads {self.threads} must multiply to the block size, {self.block}",
        )
        require(is_power_of_two(self.vector), f"vector width {self.vector} is no power of two")
        require(
            self.block * self.blocks_per_unit <= 2048,
            f"{self.blocks_per_unit} blocks of {self.block} pass a compute unit's 2048 threads",
        )
        self._check_layout()
        require(self.loads <= 16, f"a thread would hold {self.loads} loads; the most is 16")

    def _check_layout(self) -> None:
        reduced, kept = self.per_thread
        if self.layout in ("columns", "strided"):
            require(
                kept == self.vector,
                f"a {self.layout} thread keeps one vector, so per_thread must be "
                f"({reduced}, {self.vector}), not {self.per_thread}",
            )
        else:
            require(
                reduced % self.vector == 0 and kept == 1,
                f"a {self.layout} thread takes whole vectors, so per_thread must be "
                f"(a multiple of the vector width {self.vector}, 1), not {self.per_thread}",
            )
        if self.layout == "planes":
            require(is_power_of_two(self.threads[0]), "a plane's threads must be a power of two")
        if self.layout == "narrow":
            require(
                self.threads[0] == 1,
                "a narrow row starts with one thread: threads must be (1, block)",
            )
        if self.layout == "strided":
            require(self.vector == 1, "a strided tile loads single elements: vector must be 1")
        if self.holds:
            require(self.layout in ("columns", "planes"), "only columns and planes tiles can hold")

    def check(self, kernel: Kernel, target: Target) -> None:
        """Raises SpecError unless this tile can be built for that kernel and target."""
        require(target.backend == "gpu", "the cpu target takes CPU tiles, not GPU tiles")
        require(
            self.block % target.wave_size == 0,
            f"block {self.block} must be a multiple of {target}'s wave size, {target.wave_size}",
        )
        self._check_kernel(kernel)
        if kernel.family.normalizes_rows:
            self._check_row_norm(kernel, target)
            return
        needed = self.least_shared_bytes(kernel, target.wave_size)
        limit = target.shared_bytes // (self.blocks_per_unit if self.holds else 1)
        require(
            needed <= limit,
            f"the tile needs {needed} bytes of shared memory, and a block on {target} has {limit}",
        )

    def _check_kernel(self, kernel: Kernel) -> None:
        vector_bytes = self.vector * kernel.widest_item
        if kernel.writes_mask and self.layout != "strided":
            require(self.vector == 8, "vector width must be 8, so that a thread owns a mask byte")
        else:
            require(
                vector_bytes <= 16,
                f"vector width {self.vector} is {vector_bytes} bytes of {kernel.name}; "
                "the widest load is 16",
            )
        require(
            self.vector == 1 or self.vector * ITEM_BYTES[kernel.dtype] >= 4,
            f"vector width {self.vector} of {kernel.dtype} must be 1 or fill a 4-byte word",
        )
        if self.holds:
            require(
                kernel.accumulates and kernel.applies,
                f"{kernel.operation} has one pass, so there is nothing to hold",
            )
            require(self.vector > 1, "a tile that holds needs a vector width above 1")
        if self.layout == "narrow":
            has_groups = kernel.family.has_groups
            require(
                kernel.family.combines or has_groups, "narrow tiles are for reductions and groups"
            )
            require(
                not has_groups or self.loads == 1, "a thread keeps one vector of a group's cells"
            )
            require(has_groups or self.vector > 1, "a narrow tile needs a vector width above 1")
        if self.layout == "planes" and kernel.family.has_groups:
            require(self.threads[1] == 1, "the schedule deals the threads: they must be (block, 1)")
        if self.layout == "planes" and (self.holds or not kernel.accumulates):
            require(self.threads[1] == 1, "this tile takes one plane: threads must be (block, 1)")
        if kernel.family.takes_spans:
            require(self.vector == 16, "a CRC's tile is planes, with a vector width of 16")
        if kernel.family.is_flat:
            require(
                self.layout != "columns" and self.threads[1] == 1,
                "a checksum has one channel: its tile is planes or strided, threads (block, 1)",
            )

    def _check_row_norm(self, kernel: Kernel, target: Target) -> None:
        require(
            self.threads[1] == 1 and is_power_of_two(self.block),
            "the schedule deals the threads: they must be (block, 1), and a power of two",
        )
        if self.holds:
            require(kernel.family.takes_gradient, "only backward has dscale and dbias to hold")
            needed = self.block * self.per_thread[0] * kernel.state_bytes
            require(
                needed < target.shared_bytes,
                f"dscale and dbias need {needed} bytes of shared memory, "
                f"and a block on {target} has {target.shared_bytes}",
            )

    def least_shared_bytes(self, kernel: Kernel, wave: int) -> int:
        """On the problem that needs least. A plan refuses one that needs more than there is."""
        tile_bytes = self.block * self.loads * self.vector * kernel.held_item_bytes
        if self.layout == "narrow" and kernel.family.has_groups:
            return self.block * (self.vector + 1) * kernel.state_bytes
        if self.layout == "narrow":
            return tile_bytes + tile_bytes // 16
        posts = self.block // wave if self.layout == "planes" else self.block * self.vector
        states = kernel.accumulates * posts * kernel.state_bytes
        return states + self.holds * (RING_DEPTH + 1) * tile_bytes

    @classmethod
    def parse(cls, name: str) -> "Tile":
        match = _NAME.fullmatch(name)
        if match is None:
            raise SpecError(f"{name!r} spells no tile, as columns_b256_t32x8_s4x8_v8_stream4 does")
        block, *sizes, vector = map(int, match.groups()[1:7])
        return cls(
            layout=match[1],
            block=block,
            threads=(sizes[0], sizes[1]),
            per_thread=(sizes[2], sizes[3]),
            vector=vector,
            residency=match[8],
            blocks_per_unit=int(match[9]),
        )

    @property
    def name(self) -> str:
        return (
            f"{self.layout}_b{self.block}_t{self.threads[0]}x{self.threads[1]}"
            f"_s{self.per_thread[0]}x{self.per_thread[1]}_v{self.vector}"
            f"_{self.residency}{self.blocks_per_unit}"
        )

    @property
    def holds(self) -> bool:
        return self.residency == "hold"

    @property
    def loads(self) -> int:
        """The vectors of each tensor that a thread has in flight."""
        return self.per_thread[0] * self.per_thread[1] // self.vector

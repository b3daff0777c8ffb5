"""The shapes that try a tile's edges, as x[batch][outer][channels][inner]."""

from dataclasses import dataclass, replace

import numpy as np

from tests.support.data import laid_out


@dataclass(frozen=True)
class Shape:
    """Outer and inner are reduced. The outer axis holds `repeats` copies of the same data, which
    makes a large problem with a small reference. `storage` is how x lies in memory, and `group`
    the channels of a group norm's group."""

    outer: int
    channels: int
    inner: int = 1
    batch: int = 1
    repeats: int = 1
    storage: str = "dense"
    group: int = 1

    @property
    def sizes(self):
        return self.batch, self.outer, self.channels, self.inner

    @property
    def elements(self):
        return self.batch * self.outer * self.channels * self.inner * self.repeats

    def for_kernel(self, kernel):
        """Only batchnorm's and group norm's references know of repeats, within one batch."""
        if kernel.operation.startswith(("batchnorm", "groupnorm")) and self.batch == 1:
            return self
        return replace(self, outer=self.outer * self.repeats, repeats=1)

    def store(self, values):
        """Repeats an array of this shape's sizes, and lays it out."""
        layout = {
            "dense": {},
            "shifted": {"offset": values.itemsize},
            "gaps": {"steps": (2, 2, 1, 1)},
            "interleaved": {"order": (1, 0, 3, 2)},  # reduced and kept axes take turns
            "batch inside": {"order": (1, 2, 0, 3)},
            "scattered": {"order": (2, 0, 3, 1), "steps": (1, -1, 2, 3)},
        }[self.storage]
        return laid_out(np.tile(values, (1, self.repeats, 1, 1)), **layout)


# The CPU's threads divide the first of each list by rows, and the rest by channels.
_WORTH_THREADS = {
    "columns": [
        Shape(37, 40, repeats=90),
        Shape(11, 1544, repeats=9),
        Shape(7, 104, 9, repeats=19),
    ],
    "planes": [
        Shape(3, 2, 1001, repeats=23),
        Shape(1, 51, 900, repeats=3),
        Shape(1, 2, 20_011),  # a long plane is cut into rows
        Shape(3, 2, 8448),
        Shape(9, 2, 4501),  # rows side by side, each longer than a run
    ],
    "narrow": [Shape(1, 20_011, 5)],
    "strided": [Shape(13, 2, 101, repeats=10, storage="scattered"), Shape(9, 1600)],
}


_GROUPS = {
    "columns": [
        Shape(13, 120, batch=3, group=30),
        Shape(16, 3, batch=2, group=3),  # folded rows
        Shape(1, 48, 4, batch=5, group=3),  # tiny planes, channels first
        Shape(6, 8, batch=4, group=2, storage="batch inside"),
        Shape(9, 1280, batch=2, group=40),  # several slabs a sample
        Shape(1, 64, batch=70, group=8),
        Shape(800, 40, batch=3, group=10),  # threads share samples
        Shape(70, 320, batch=6, group=10),  # and take whole ones
    ],
    "planes": [
        Shape(1, 30, 64, batch=3, group=10),
        Shape(1, 6, 49, batch=2, group=3),
        Shape(3, 4, 24, batch=2, group=2),
        Shape(1, 4, 32, batch=3, group=2, storage="batch inside"),
        Shape(1, 90, 16, batch=7, group=30),
        Shape(1, 127, 8, batch=2, group=127),
        Shape(1, 24, 784, batch=5, group=3),
    ],
    "strided": [
        Shape(3, 6, 5, batch=4, group=3, storage="batch inside"),
        Shape(2, 1030, 2, batch=2, group=1030, storage="gaps"),
    ],
}


def _in_groups(shape, turn):
    """The shape with one of the group sizes that divide its channels, and perhaps more samples."""
    sizes = [size for size in (10, 3, 8, 2, 1) if shape.channels % size == 0]
    batch = 2 if shape.batch == 1 and shape.elements < 20_000 and turn % 3 else shape.batch
    return replace(shape, batch=batch, group=sizes[turn % len(sizes)])


def shapes_for(instance, backend, small):
    kernel, tile = instance.kernel, instance.tile
    reduced, kept = (tile.threads[side] * tile.per_thread[side] for side in (0, 1))
    blocks = backend.units * tile.blocks_per_unit
    family = {"columns": _columns, "planes": _planes, "narrow": _narrow, "strided": _strided}
    if tile.layout == "narrow" and kernel.family.has_groups:
        return _lone_cells(tile.block * tile.vector, tile.vector, blocks)[: 6 if small else None]
    edges, others = family[tile.layout](reduced, kept, tile.vector, blocks)
    if small:
        others = [shape for shape in others if shape.elements <= 50_000]
    elif backend.target == "cpu":
        others += _WORTH_THREADS[tile.layout]
    if kernel.family.has_groups:
        edges = [_in_groups(shape, turn) for turn, shape in enumerate(edges)]
        others = [_in_groups(shape, turn) for turn, shape in enumerate(others)][::2]
        others += _GROUPS[tile.layout][: 4 if small else None]
    shapes = [shape.for_kernel(kernel) for shape in (*edges, *others)]
    if kernel.operation != "reduce" and not kernel.family.has_groups:
        shapes = [shape for shape in shapes if shape.batch == 1]
    return [shape for shape in dict.fromkeys(shapes) if min(shape.sizes) > 0]


def _columns(rows, width, vector, blocks):
    edges = [
        Shape(rows, width),
        Shape(rows - 1, width + vector),
        Shape(rows + 1, max(width - vector, vector)),
        Shape(2 * rows + 1, width + 1),
        Shape(3, width - 1),
        Shape(1, 2 * width),
    ]
    return edges, [
        Shape(rows * width // vector + 3, vector),  # the spare threads take further rows
        Shape(5 * rows + 3, width // 4 + vector),
        Shape(5, (2 * blocks + 1) * width + vector),  # several slabs a block
        Shape(8 * (rows + 37), 3),  # narrow rows that fold into whole vectors
        Shape(8 * rows + 3, 3),
        Shape(16 * 131, 2),
        Shape(rows + 1, 16, 49),  # tiny planes
        Shape(7, 2 * width + vector, 4),
        Shape(8, 5, 9),
        Shape(rows + 1, 2 * vector, 3, batch=3),
        Shape(rows + 2, 3 * vector, storage="shifted"),
        Shape(rows + 1, width + vector, batch=3),
        Shape(rows + 3, 2 * vector, batch=2, storage="gaps"),
    ]


def _planes(length, planes, vector, blocks):
    edges = [
        Shape(1, planes + 1, length),
        Shape(2, max(planes - 1, 2), max(length - vector, vector)),
        Shape(3, max(planes, 2), length + vector),
        Shape(1, 3, length - 1),
        Shape(2, 2, length + 1),
        Shape(length // (2 * vector) + 1, 3, 2 * vector),  # a tile spans many planes
    ]
    return edges, [
        Shape(1, 1, 3 * length + vector),
        Shape(5, 2, 56 * 56),
        Shape(2, (2 * blocks + 1) * planes + 1, 8 * vector),  # several channels a block
        Shape(9, 5, 49),  # small and odd planes
        Shape(6, 7, 196),
        Shape(3, 4, 27 * 27),
        Shape(5, 9, 3),
        Shape(3, 5, 4 * vector + 1, batch=7),
        # Ragged planes that have no whole aligned vector, or one, at each phase.
        *(Shape(2 * vector + 1, 3, vector + extra) for extra in (1, 2, vector - 1, vector + 1)),
        Shape(2, 3, length // 2 + vector, storage="shifted"),
        Shape(3, planes + 1, 16 * vector, batch=3),
        Shape(3, 2, 32 * vector, batch=2, storage="gaps"),
    ]


def _narrow(longest, rows, vector, blocks):
    edges = [
        Shape(1, rows, longest),
        Shape(1, rows + 1, longest - 1),
        Shape(1, rows - 1, 3),
        Shape(1, 2 * rows + 3, 2),
        Shape(1, rows, longest + 1),
        Shape(1, 2, longest),
    ]
    return edges, [
        Shape(1, (2 * blocks + 1) * rows + 5, 3),
        Shape(1, 3 * rows + 1, longest // 2 + 1),
        Shape(1, rows + 7, 3, storage="shifted"),
        # The rest are for a GPU: rows that teams share, and rows of whole vectors.
        Shape(1, 45, 197),
        Shape(1, 3, longest * rows + 5),
        *(Shape(1, rows + 3, count * vector) for count in (1, 2, 7, 20)),
        Shape(3, 7, batch=rows + 9),  # many small batches
        Shape(4, 2 * vector, batch=37, storage="gaps"),
        Shape(2, 5 * rows + 3, batch=2),  # few rows of many columns
        Shape(77, 333, batch=2, storage="shifted"),
        Shape(longest * 8 + 3, rows - 1),  # more rows than fit at once
        Shape(longest * rows // 3 + 1, 7),
        Shape(70, 11, 49),  # small planes
        Shape(5, 3, 7, batch=90),
        Shape(longest * 9, 30, 3, storage="gaps"),
    ]


def _lone_cells(most, vector, blocks):
    """A block takes `most` cells at a time."""
    sizes = [
        (3, most, most),
        (2, most - vector, most // vector - 1),
        (7, 15, 3),  # no whole vectors
        (3, most + vector, vector),  # two pieces
        (most // 24 + 1, 24, 3),  # the last line is short
        (5 * vector, 3, 1),  # a vector spans samples
        (2 * vector, 3 * 30, 30),
        (vector, most + 1, 1),  # a line of several samples in several pieces
        ((2 * blocks + 1) * (most // 40) + 3, 40, 10),  # several lines a block
        (blocks + 3, 2 * most + 64, 16),
    ]
    return [Shape(1, channels, batch=samples, group=group) for samples, channels, group in sizes]


def _strided(reduced, kept, vector, blocks):
    edges = [
        Shape(reduced, kept),
        Shape(reduced - 1, kept + 1, storage="scattered"),
        Shape(reduced + 1, max(kept - 1, 2), storage="shifted"),
        Shape(5, 3, 7, storage="scattered"),
        Shape(1, 2),
        Shape(3, 5, 4, storage="gaps"),
    ]
    return edges, [
        Shape(21, 2, 101, storage="scattered"),
        Shape(2, (blocks + 1) * kept + 1),
        Shape(4, 6, 5, batch=3, storage="scattered"),
        Shape(5, 3, 7, batch=4, storage="interleaved"),
        Shape(90, 3, 70, batch=2, storage="interleaved"),
    ]

"""Memory for a problem's operands, whose bytes read as ordinary positive numbers in every dtype."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ck_py._binding.problem import Problem
from ck_py.generator.operations import OPERATIONS

from ..cases import ITEM_BYTES

# Repeats a pattern over at least that many bytes. It gives their owner and their address.
Allocate = Callable[[NDArray[np.uint8], int], tuple[object, int]]

_ALIGNMENT = 256


def rooms_of(problem: Problem) -> dict[str, int]:
    """The bytes that each operand spans, rounded up."""
    rooms = {}
    for role, dtype, shape, strides in problem.operands:
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        size = last + ITEM_BYTES[dtype]
        rooms[role] = size + -size % _ALIGNMENT
    return rooms


class Arena:
    def __init__(self, allocate: Allocate) -> None:
        self._allocate, self._size = allocate, 0

    def start_of(self, size: int) -> int:
        """What it gave before may be freed."""
        if size + _ALIGNMENT > self._size:
            pattern = np.random.default_rng(0).integers(0x3C, 0x40, 2**16, np.uint8)
            self._size = size + _ALIGNMENT
            self._owner, self._address = self._allocate(pattern, self._size)
        return self._address + -self._address % _ALIGNMENT


class Scratch:
    def __init__(self, allocate: Allocate) -> None:
        # Apart, since what one problem wrote could be NaN to the next.
        self._inputs, self._outputs = Arena(allocate), Arena(allocate)

    def addresses(self, problem: Problem, sets: int) -> list[list[int]]:
        """Those of the operands, for each set of buffers."""
        rooms, operation = rooms_of(problem), OPERATIONS[problem.operation]
        placed: dict[tuple[int, str], int] = {}
        for arena, is_output in ((self._inputs, False), (self._outputs, True)):
            roles = [role for role in rooms if operation.operand(role).is_output == is_output]
            buffers = [(index, role) for index in range(sets) for role in roles]
            sizes = [rooms[role] for _, role in buffers]
            starts = accumulate(sizes, initial=arena.start_of(sum(sizes)))
            placed |= zip(buffers, starts, strict=False)
        return [[placed[index, role] for role in rooms] for index in range(sets)]

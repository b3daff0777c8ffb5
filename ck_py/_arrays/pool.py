"""Memory for large host results, kept for the next one. Fresh pages cost several kernels' time."""

import weakref

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_ALIGNMENT = 64


class Pool:
    """Lends blocks, and keeps up to `limit` bytes of those that come back.

    A block may come back on any thread and at any moment, so each step is one call on a dict.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spare: dict[int, Bytes] = {}  # by id, the oldest first

    def lend(self, size: int) -> Bytes:
        """The block comes back when this very array is freed: views of it do not hold it."""
        block = self._take_spare(size + _ALIGNMENT)
        if block is None:
            block = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages
        start = -block.__array_interface__["data"][0] % _ALIGNMENT
        lent: Bytes = block[start : start + size]
        weakref.finalize(lent, self._keep, block).atexit = False
        return lent

    def _take_spare(self, size: int) -> Bytes | None:
        """The newest that fits without much waste, since the cache may still hold it."""
        for key, block in reversed(self._spare.copy().items()):
            if size <= block.size <= size + size // 4 and self._spare.pop(key, None) is not None:
                return block
        return None

    def _keep(self, block: Bytes) -> None:
        if block.size > self._limit:
            return
        self._spare[id(block)] = block
        room = self._limit
        for key, spare in reversed(self._spare.copy().items()):
            room -= spare.size
            if room < 0:
                self._spare.pop(key, None)

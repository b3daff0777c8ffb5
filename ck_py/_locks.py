"""Locks between threads and processes, which the system releases when their holder dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ._progress import Progress

_open_descriptors: set[int] = set()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _open_descriptors.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with Progress(f"ck_py: waiting for another process to write {path.stem}"):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        _open_descriptors.discard(descriptor)
        os.close(descriptor)


def _close_inherited() -> None:
    """A forked child shares its parent's locks, and would hold them for as long as it lives."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited)

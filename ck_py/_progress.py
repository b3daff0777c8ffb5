"""A status line for long work."""

import shutil
import sys
import time
from typing import Self


class Progress:
    """Shows only on a terminal, after `delay` seconds, and leaves nothing behind."""

    def __init__(self, title: str, delay: float = 0.0) -> None:
        self._title = title
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._due = time.monotonic() + delay
        self._shown: str | None = None

    def __enter__(self) -> Self:
        self.show("")
        return self

    def __exit__(self, *exception: object) -> None:
        if self._shown is not None:
            self._write("")

    def show(self, state: str) -> None:
        if self._on_terminal and state != self._shown and time.monotonic() >= self._due:
            self._shown = state
            # A line that wraps cannot be overwritten.
            room = shutil.get_terminal_size().columns - len(state) - 6
            self._write(f"{self._title[:room]} ... {state}")

    @staticmethod
    def _write(line: str) -> None:
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)

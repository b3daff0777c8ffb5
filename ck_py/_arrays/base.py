"""What ck_py needs from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from .._devices import Device
from .._errors import ArgumentError

# Gives the addresses of arrays that it knows, and None for any others.
Recogniser = Callable[[Sequence[Any]], list[int] | None]


class Layout(NamedTuple):
    device: Device
    dtype: str  # the header's name, or the array library's for a type that we lack
    item_bytes: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    byte_swapped: bool = False


class UnusableError(Exception):
    """Why an array cannot be used, as the rest of a sentence that begins with its name."""


class NeedsConversionError(Exception):
    """An argument must become another array first. It leaves the fast path, and is never seen."""


class Adapter(ABC):
    is_slow_to_inspect = False
    # Each is None where the library has no such notion, which saves every call the question.
    is_writable: Callable[[Any], bool] | None = None
    mark_written: Callable[[list[Any]], None] | None = None

    @staticmethod
    @abstractmethod
    def inspect(array: Any) -> tuple[Hashable, int]:
        """A value that determines the array's layout, and its address. Every call pays for it."""

    @staticmethod
    @abstractmethod
    def address(array: Any) -> int: ...

    @abstractmethod
    def layout(self, array: Any) -> Layout: ...

    @abstractmethod
    def allocator(
        self, device: Device, dtype: str, shape: Sequence[int], strides: Sequence[int]
    ) -> Callable[[], Any]:
        """A function that makes dense arrays with these element strides, on the current stream."""

    @abstractmethod
    def poison(self, array: Any) -> None:
        """Sets every bit of an array that `allocator` made."""

    def recogniser(self, arrays: Sequence[Any]) -> Recogniser | None:
        """A faster way than `inspect` to take arrays that are just like these, if there is one."""
        return None

    def current_stream(self, ordinal: int) -> int:
        return 0

    def on_stream(self, ordinal: int, stream: Any) -> AbstractContextManager[Any]:
        """Makes `stream` current, so that memory is not reused while it is still at work there."""
        return nullcontext()

    def retire_workspace(self, workspace: Any, ordinal: int) -> None:
        """Called once the work that uses `workspace` is queued, before it is dropped."""
        return None


def stream_handle(stream: Any) -> int:
    """Reads an address, or a stream of PyTorch, CuPy or any library with `__cuda_stream__`."""
    handle = stream
    if type(stream) is not int:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))
        if handle is None and (protocol := getattr(stream, "__cuda_stream__", None)):
            handle = (protocol() if callable(protocol) else protocol)[1]
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise ArgumentError(
            f"stream is {stream!r}; it must be a stream of PyTorch or CuPy, or a stream's address"
        )
    return handle

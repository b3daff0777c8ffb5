"""NumPy's arrays."""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import _cffi_backend
import numpy as np

from .._devices import HOST, Device
from .._dtypes import ITEM_BYTES, SHORT_NAMES, numpy_dtype
from .._layout import dense_strides
from .base import Adapter, Layout, Recogniser, UnusableError

# `__array_interface__` takes microseconds, which would be most of a small call. NumPy's binary
# interface fixes an array's address as the field after the object header, so that is read directly,
# as `_WORDS[id(array) >> 3]`, once a trial has shown it to be there.
_WORDS: Any = _cffi_backend.FFI().cast("uintptr_t*", object.__basicsize__)


def _header_holds_address() -> bool:
    if sys.implementation.name != "cpython" or sys.maxsize < 2**32:
        return False
    trial = np.empty(2)[1:]
    return bool(_WORDS[id(trial) >> 3] == trial.__array_interface__["data"][0])


_DIRECT = _header_holds_address()
_APPEARANCE = attrgetter("shape", "strides", "dtype", "flags.writeable")


def address_of(array: Any) -> int:
    address: int = _WORDS[id(array) >> 3] if _DIRECT else array.__array_interface__["data"][0]
    return address


@lru_cache(maxsize=64)
def _name_of(dtype: np.dtype[Any]) -> str:
    return SHORT_NAMES.get(dtype.name, dtype.name)


def layout_of(array: Any, device: Device) -> Layout:
    """Serves CuPy too, which shares NumPy's attributes."""
    dtype = array.dtype
    if dtype.hasobject:
        raise UnusableError(f"has dtype {dtype}, which holds Python objects; pass numbers")
    return Layout(
        device, _name_of(dtype), dtype.itemsize, array.shape, array.strides, not dtype.isnative
    )


class NumpyAdapter(Adapter):
    is_writable = attrgetter("flags.writeable")
    address = staticmethod(address_of)

    @staticmethod
    def inspect(array: Any) -> tuple[Hashable, int]:
        address = _WORDS[id(array) >> 3] if _DIRECT else address_of(array)
        return (array.shape, array.strides, array.dtype), address

    def layout(self, array: Any) -> Layout:
        return layout_of(array, HOST)

    def allocator(
        self, device: Device, dtype: str, shape: Sequence[int], strides: Sequence[int]
    ) -> Callable[[], Any]:
        if strides == dense_strides(shape) or 0 in shape:
            return partial(np.empty, shape, numpy_dtype(dtype))
        byte_strides = tuple(stride * ITEM_BYTES[dtype] for stride in strides)
        construct: Any = np.ndarray
        return partial(construct, shape, numpy_dtype(dtype), None, 0, byte_strides)

    def recogniser(self, arrays: Sequence[Any]) -> Recogniser | None:
        kinds, known = [*map(type, arrays)], [*map(_APPEARANCE, arrays)]

        def recognise(given: Sequence[Any]) -> list[int] | None:
            if [*map(type, given)] != kinds or [*map(_APPEARANCE, given)] != known:
                return None
            return [_WORDS[id(array) >> 3] for array in given]

        return recognise if _DIRECT else None

    def poison(self, array: Any) -> None:
        array.ravel("K").view(np.uint8).fill(0xFF)

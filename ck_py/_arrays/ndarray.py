"""NumPy's arrays."""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import _cffi_backend
import numpy as np

from .._devices import HOST, Device
from .._dtypes import ITEM_BYTES, SHORT_NAMES, numpy_dtype
from .base import Adapter, Layout, UnusableError


def _address_by_interface(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _fastest_address_reader() -> Callable[[Any], int]:
    """`__array_interface__` takes two microseconds, which would be most of a small call.

    NumPy's binary interface fixes an array's address as the field after the object header. That
    is read directly, once a trial has shown it to be there.
    """
    if sys.implementation.name != "cpython" or sys.maxsize < 2**32:
        return _address_by_interface
    words: Any = _cffi_backend.FFI().cast("uintptr_t*", object.__basicsize__)

    def address(array: Any) -> int:
        return words[id(array) >> 3]  # type: ignore[no-any-return]

    trial = np.empty(2)[1:]
    return address if address(trial) == _address_by_interface(trial) else _address_by_interface


address_of = _fastest_address_reader()


def layout_of(array: Any, device: Device) -> Layout:
    """Serves CuPy too, which shares NumPy's attributes."""
    dtype = array.dtype
    if dtype.hasobject:
        raise UnusableError(f"has dtype {dtype}, which holds Python objects; pass numbers")
    name = SHORT_NAMES.get(dtype.name, dtype.name)
    return Layout(device, name, dtype.itemsize, array.shape, array.strides, not dtype.isnative)


class NumpyAdapter(Adapter):
    address = staticmethod(address_of)  # type: ignore[assignment]

    @staticmethod
    def inspect(array: Any) -> tuple[Hashable, int]:
        return (array.shape, array.strides, array.dtype), address_of(array)

    def layout(self, array: Any) -> Layout:
        return layout_of(array, HOST)

    def allocator(
        self, device: Device, dtype: str, shape: Sequence[int], strides: Sequence[int]
    ) -> Callable[[], Any]:
        if len(shape) <= 1 or 0 in shape:
            return partial(np.empty, shape, numpy_dtype(dtype))
        byte_strides = tuple(stride * ITEM_BYTES[dtype] for stride in strides)
        construct: Any = np.ndarray
        return partial(construct, shape, numpy_dtype(dtype), None, 0, byte_strides)

    def poison(self, array: Any) -> None:
        array.ravel("K").view(np.uint8).fill(0xFF)

    def is_writable(self, array: Any) -> bool:
        return array.flags.writeable  # type: ignore[no-any-return]

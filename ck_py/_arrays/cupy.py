"""CuPy's arrays. It is imported when the first one is seen."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy

from .._devices import Device
from .._dtypes import ITEM_BYTES, numpy_dtype
from .base import Adapter, Layout, stream_handle
from .ndarray import layout_of

_PLATFORM = "hip" if cupy.cuda.runtime.is_hip else "cuda"
# CuPy's pool knows nothing of graphs, and would hand a captured workspace to someone else.
_captured_workspaces: list[Any] = []


class CupyAdapter(Adapter):
    @staticmethod
    def inspect(array: Any) -> tuple[Hashable, int]:
        memory = array.data
        return (array.shape, array.strides, array.dtype, memory.device_id), memory.ptr

    @staticmethod
    def address(array: Any) -> int:
        return int(array.data.ptr)

    def layout(self, array: Any) -> Layout:
        return layout_of(array, Device(_PLATFORM, array.data.device_id))

    def allocator(
        self, device: Device, dtype: str, shape: Sequence[int], strides: Sequence[int]
    ) -> Callable[[], Any]:
        element, size = numpy_dtype(dtype), math.prod(shape) * ITEM_BYTES[dtype]
        byte_strides = tuple(stride * ITEM_BYTES[dtype] for stride in strides)

        def allocate() -> Any:
            if cupy.cuda.runtime.getDevice() != device.ordinal:
                with cupy.cuda.Device(device.ordinal):
                    return allocate()
            if len(shape) <= 1 or size == 0:
                return cupy.ndarray(shape, element)
            return cupy.ndarray(shape, element, cupy.cuda.alloc(size), byte_strides)

        return allocate

    def poison(self, array: Any) -> None:
        array.data.memset_async(0xFF, array.nbytes, cupy.cuda.get_current_stream())

    def current_stream(self, ordinal: int) -> int:
        return int(cupy.cuda.get_current_stream(ordinal).ptr)

    @contextmanager
    def on_stream(self, ordinal: int, stream: Any) -> Iterator[None]:
        with cupy.cuda.Device(ordinal), _as_cupy_stream(stream):
            yield

    def retire_workspace(self, workspace: Any, ordinal: int) -> None:
        stream = cupy.cuda.get_current_stream(ordinal)
        if stream.ptr and _PLATFORM == "cuda" and stream.is_capturing():
            _captured_workspaces.append(workspace)


def _as_cupy_stream(stream: Any) -> Any:
    if isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        return stream
    handle = stream_handle(stream)
    if not handle:
        return cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    return cupy.cuda.ExternalStream(handle)

"""The element types, by the names that the C header gives them."""

from typing import Any

import numpy as np

from ._errors import ArgumentError

# The long names are those of NumPy, PyTorch and CuPy alike.
LONG_NAMES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "bool": "bool",
    "i8": "int8",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
}
SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}
ITEM_BYTES = {name: 1 if name == "bool" else int(name.lstrip("bfiu")) // 8 for name in LONG_NAMES}
FLOATS = ("f16", "bf16", "f32", "f64")


def dtype_name(given: Any, argument: str = "dtype") -> str:
    """Reads a short or long name, or a dtype of NumPy, CuPy or PyTorch. `i8` is int8."""
    name = str(given).strip().lower().removeprefix("torch.")
    if name not in LONG_NAMES and name not in SHORT_NAMES:
        try:
            name = np.dtype(given).name if given is not None else name
        except (TypeError, ValueError, SyntaxError):
            name = ""
    if name not in LONG_NAMES and name not in SHORT_NAMES:
        raise ArgumentError(f"{argument} is {given!r}; it must be one of {', '.join(LONG_NAMES)}")
    return SHORT_NAMES.get(name, name)


def sums_dtype(data: str) -> str:
    return "f64" if data == "f64" else "f32"


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bf16":
        return np.dtype(LONG_NAMES[name])
    try:
        import ml_dtypes
    except ImportError:
        raise ArgumentError("NumPy has no bf16 of its own: pip install ml_dtypes") from None
    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16

"""Generates, builds, runs and verifies batchnorm, and prints each instance and its speed."""

import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import ck_py as ck

NCHW = (32, 256, 28, 28)  # a layer of ResNet-50
TOLERANCE = 1e-5


def passes(x: Any, dy: Any, scale: Any, bias: Any) -> Iterator[tuple[partial[Any], Any, int]]:
    """Each pass's call, its result in float64, and how many tensors it moves."""
    total: Callable[[Any], Any] = partial(np.mean, axis=(0, 2, 3), keepdims=True, dtype=np.float64)
    mean = total(x)
    inv_std = 1 / np.sqrt(total((x - mean) ** 2) + 1e-5)
    normalised = (x - mean) * inv_std
    y = normalised * scale[:, None, None] + bias[:, None, None]
    dx = (dy - total(dy) - normalised * total(dy * normalised)) * inv_std * scale[:, None, None]

    saved = {"mean": mean.ravel().astype(x.dtype), "inv_std": inv_std.ravel().astype(x.dtype)}
    yield partial(ck.batchnorm_forward, x, scale, bias, axis=1), y, 2
    yield partial(ck.batchnorm_backward, dy, x, scale, bias, axis=1, **saved), dx, 3
    yield partial(ck.batchnorm_infer, x, scale, bias, axis=1, **saved), y, 2


def main() -> int:
    print("A kernel's first call renders its C++ from templates and builds it with CMake.")
    print(f"Batchnorm of f32 {NCHW}, checked against float64:\n", flush=True)
    random = np.random.default_rng(0)
    scale, bias = random.uniform(0.5, 1.5, (2, NCHW[1])).astype(np.float32)
    first = [random.standard_normal(NCHW, np.float32) + 1 for _ in range(2)]
    last = [np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) for array in first]

    wrong = 0
    for layout, (x, dy) in (("NHWC", last), ("NCHW", first)):
        for call, expected, tensors in passes(x, dy, scale, bias):
            out = np.full_like(x, np.nan)
            run = partial(call, out=out)
            run()
            error = np.abs(out - expected).max()
            wrong += not error <= TOLERANCE
            seconds = float(np.median(timeit.repeat(run, number=1, repeat=15)))
            ranking = ck.instances(call.func, *call.args, **call.keywords)
            chosen = min(ranking, key=lambda option: (not option.is_tuned, not option.is_default))
            print(
                f"{layout} {call.func.__name__:<18} {seconds * 1e3:6.2f} ms "
                f"{tensors * x.nbytes / seconds / 1e9:6.1f} GB/s  error {error:.0e}  {chosen.name}",
                flush=True,
            )
    print(f"\n{wrong} results are WRONG." if wrong else "\nEvery result is correct.")
    return int(wrong > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ck.Error as failure:
        sys.exit(str(failure))

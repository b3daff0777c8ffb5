"""Arithmetic on shapes, strides and addresses."""

import operator
from collections.abc import Sequence
from typing import Any

from ._errors import ArgumentError


def alignment_of(address_bits: int) -> int:
    """The alignment, up to 16, that addresses share. It takes their bitwise or."""
    bits = address_bits | 16
    return bits & -bits


def dense_strides(shape: Sequence[int], like: Sequence[int] | None = None) -> tuple[int, ...]:
    """Element strides without gaps, in the memory order of the strides `like`, or row-major."""
    order = list(range(len(shape)))
    if like is not None:
        # The stride of an axis that is broadcast, or of size 1, says nothing: it keeps its place.
        telling = [axis for axis in order if shape[axis] > 1 and like[axis]]
        for place, axis in zip(telling, sorted(telling, key=lambda a: -abs(like[a])), strict=True):
            order[place] = axis
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def is_dense(shape: Sequence[int], byte_strides: Sequence[int], item_bytes: int) -> bool:
    """Whether the elements fill one run of memory that starts at the first, in any order."""
    wanted = dense_strides(shape, byte_strides)
    triples = zip(shape, byte_strides, wanted, strict=True)
    return 0 in shape or all(size == 1 or has == step * item_bytes for size, has, step in triples)


def whole_numbers(name: str, given: Any) -> tuple[int, ...]:
    """An integer, or a sequence of them, as a tuple."""
    listed = given if isinstance(given, tuple | list | range) else (given,)
    try:
        if not any(isinstance(number, bool) for number in listed):
            return tuple(map(operator.index, listed))
    except TypeError:
        pass
    raise ArgumentError(f"{name} is {given!r}; it must be an integer or a tuple of integers")


def sorted_axes(axis: int | Sequence[int], rank: int) -> tuple[int, ...]:
    listed = whole_numbers("axis", axis)
    if not all(-rank <= number < rank for number in listed):
        choices = f"from {-rank} to {rank - 1}" if rank else "None or ()"
        raise ArgumentError(f"axis is {axis}, but x has rank {rank}; it must be {choices}")
    axes = sorted(number % rank for number in listed)
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"axis is {axis}, which repeats an axis; name each once")
    return tuple(axes)

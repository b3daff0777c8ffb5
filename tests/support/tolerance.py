"""Expected values that carry their own error bound, element by element.

A result may be off by its `slack`, which the references derive from the rounding of the sums, and
by one rounding to its own dtype. There is no flat tolerance.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .dtypes import is_float, unit_roundoff


@dataclass(frozen=True)
class Expected:
    value: np.ndarray
    slack: np.ndarray | float = 0.0

    def map(self, rearrange):
        value = np.asarray(self.value)
        return Expected(rearrange(value), rearrange(np.broadcast_to(self.slack, value.shape)))

    def scaled(self, factor):
        return Expected(self.value * factor, self.slack * abs(factor))


def chain_roundings(count):
    """What merging `count` terms in a chain adds, in roundings of the total.

    The errors take a random walk. The cap is what rules out one long flat sum.
    """
    return min(count**0.5 / 2, 128)


def summed(terms, axes, unit, repeats=1):
    """The sum of `repeats` copies of `terms`, with the reduced axes kept."""
    count = repeats * np.prod([terms.shape[axis] for axis in axes], dtype=np.int64)
    total = terms.sum(axes, keepdims=True)
    sizes = np.abs(terms).sum(axes, keepdims=True)
    slack = unit * (8 * sizes + chain_roundings(count) * np.abs(total))
    return Expected(total, slack).scaled(repeats)


def mismatches(got, expected):
    """Where `got` is neither a rounding of a value within the slack, nor the same NaN or inf."""
    if not is_float(got.dtype):
        return got != expected.value
    value = np.asarray(expected.value)
    limits = ml_dtypes.finfo(got.dtype)
    with np.errstate(all="ignore"):
        wide = got.astype(np.float64)
        slack = np.where(np.isfinite(expected.slack), expected.slack, 0)
        allowed = slack + unit_roundoff(got.dtype) * (np.abs(value) + slack)
        allowed = np.maximum(allowed, slack + float(limits.smallest_subnormal))
        wrong = ~(np.abs(wide - value) <= allowed) | np.isinf(value)
        if wrong.any():
            overflows = np.abs(value) + slack > float(limits.max)
            wrong &= ~(overflows & (wide == np.sign(value) * np.inf))
            wrong &= ~(np.isnan(value) & np.isnan(wide))
    return wrong


def assert_matches(got, expected, label="the result"):
    __tracebackhide__ = True
    got, value = np.asarray(got), np.asarray(expected.value)
    assert got.shape == value.shape, f"{label} has shape {got.shape}, not {value.shape}"
    wrong = np.argwhere(mismatches(got, expected))
    if len(wrong):
        first, last = (tuple(map(int, index)) for index in (wrong[0], wrong[-1]))
        slack = np.broadcast_to(expected.slack, value.shape)[first]
        raise AssertionError(
            f"{label} ({got.dtype}, shape {got.shape}) is wrong in {len(wrong)} of {got.size} "
            f"places, from {first} to {last}. The first is {got[first].item()!r}, and should be "
            f"{value[first]} within {float(slack):.3g} and one rounding"
        )


def assert_identical(got, other, label="the result"):
    __tracebackhide__ = True
    assert (got.dtype, got.shape) == (other.dtype, other.shape), f"{label} differs in type or shape"
    bits = f"u{got.itemsize}"
    differing = np.count_nonzero(got.view(bits) != other.view(bits))
    assert not differing, f"{label} differs in the bits of {differing} of {got.size} elements"

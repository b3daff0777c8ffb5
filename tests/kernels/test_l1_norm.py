"""The L1 norm and its gradient."""

import numpy as np
import pytest

import ck_py as ck
from tests.support import data, reference
from tests.support.dtypes import F16, F32, FLOATS, I32
from tests.support.tolerance import assert_matches

each_float = pytest.mark.parametrize("dtype", FLOATS.values(), ids=list(FLOATS))


@each_float
def test_the_norm(api, rng, dtype):
    x = data.noise(rng, (30, 41), dtype)
    expected = reference.reduce(x, "norm1", (0, 1)).map(np.squeeze)
    out = np.empty((), dtype)
    assert api.l1_norm(x, out=out) is out
    assert_matches(out, expected)


def test_a_wider_norm_does_not_overflow(api):
    assert api.l1_norm(np.full(100_000, -1, F16), dtype=F32) == 100_000


@each_float
@pytest.mark.parametrize(
    ("dout", "x", "dx"),
    [
        (1, [-3, 1, -2, 4], [-1, 1, -1, 1]),
        (1, [[1, -2], [-3, 4]], [[1, -1], [-1, 1]]),
        (3, [-1, 2, -3], [-3, 3, -3]),
        (3, [0, -0.0], [0, 0]),
        (-2, [np.nan, np.inf, -np.inf], [np.nan, -2, 2]),
        (2, -7, -2),
        (2, [], []),
    ],
)
def test_the_gradient(api, dtype, dout, x, dx):
    x = np.array(x, dtype)
    for given in (dout, np.array(dout, dtype), np.array([[dout]], dtype)):
        got = api.l1_norm_backward(given, x)
        assert (got.dtype, got.shape) == (dtype, x.shape)
        np.testing.assert_array_equal(got.astype(float), dx)


@each_float
def test_the_smallest_numbers_have_a_sign(api, dtype):
    smallest = np.ones(64, f"u{dtype.itemsize}").view(dtype)
    for dx in api.each_instance("l1_norm_backward", 1, smallest):
        assert (dx == 1).all()


@pytest.mark.parametrize(
    ("culprit", "dout", "x"),
    [("dout", np.ones(2, F32), np.ones(2, F32)), ("x", 1, np.ones(2, I32))],
)
def test_refusals_name_the_argument(api, culprit, dout, x):
    with pytest.raises(ck.ArgumentError, match=rf"\b{culprit}\b"):
        api.l1_norm_backward(dout, x)

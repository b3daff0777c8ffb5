"""The harness notices a kernel that strays, by running ones that do."""

from dataclasses import dataclass

import cffi
import numpy as np
import pytest

from tests.support.backends import Host
from tests.support.dtypes import U8
from tests.support.guarded import Call

HOST = Host("cpu")
CALL = Call("copy", {"x": np.arange(8, dtype=U8)}, {"y": np.empty(16, U8)[::2]})


@dataclass
class Copy:
    """A plan that copies x to y, and then one more byte."""

    source: tuple
    destination: tuple
    workspace_size: int = 32

    def run(self, addresses, scalars, workspace, stream):
        pointers = (cffi.FFI().cast("uint8_t*", address) for address in (*addresses, workspace))
        memory = dict(zip(("x", "y", "workspace"), pointers, strict=True))
        moves = [*((("x", i), ("y", 2 * i)) for i in range(8)), (self.source, self.destination)]
        for (source, start), (destination, end) in moves:
            memory[destination][end] = memory[source][start]


def test_a_sound_kernel_passes():
    plan = Copy(("x", 0), ("workspace", 31))
    results = CALL.run(HOST, plan)
    assert results["y"].tolist() == list(range(8))
    CALL.assert_repeats(HOST, plan, results)


@pytest.mark.parametrize("place", [("y", -1), ("y", 1), ("y", 15), ("x", 3), ("workspace", 32)])
@pytest.mark.parametrize("apart", [False, True])
def test_a_stray_write_is_found(place, apart):
    with pytest.raises(AssertionError, match=f"byte {place[1]} of {place[0]}"):
        CALL.run(HOST, Copy(("x", 0), place), apart=apart)


@pytest.mark.parametrize("place", [("x", 8), ("x", -1), ("workspace", 0)])
def test_a_stray_read_that_reaches_a_result_is_found(place):
    plan = Copy(place, ("y", 0))
    with pytest.raises(AssertionError, match="in a rerun"):
        CALL.assert_repeats(HOST, plan, CALL.run(HOST, plan))

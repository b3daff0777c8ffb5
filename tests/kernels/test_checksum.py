"""The checksum, bit for bit."""

import numpy as np
import pytest

import ck_py as ck
from tests.support import data, reference
from tests.support.dtypes import DTYPES, F32, U8


def _fields(result):
    return result.checksum, result.last_val, result.size


@pytest.mark.parametrize(
    ("content", "checksum", "last_val"),
    [
        (b"", 0, 0),
        (b"\x07", 0, 7),
        (b"\x01\x02\x03", 0, 0x030201),
        (b"\x01\0\0\0\x02\0\0\0", 5, 2),
        (b"\x01\0\0\0\xaa\xbb", 1, 0xBBAA0000),
        (b"\xff" * 12, 2**32 - 6, 2**32 - 1),
    ],
)
def test_values_worked_by_hand(api, content, checksum, last_val):
    fields = _fields(api.checksum(np.frombuffer(content, U8)))
    assert fields == (checksum, last_val, len(content))
    assert {type(field) for field in fields} == {int}


@pytest.mark.parametrize("offset", range(8))
def test_each_size_at_each_byte_offset(api, rng, offset):
    for size in [*range(1, 38), 255, 4096, 65_537, 1_000_003]:
        content = data.laid_out(data.noise(rng, size, U8), offset=offset)
        assert _fields(api.checksum(content)) == (*reference.checksum(content), size)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=list(DTYPES))
def test_an_array_is_read_in_memory_order(api, rng, dtype):
    x = data.noise(rng, (5, 6, 7), dtype)
    expected = (*reference.checksum(x.tobytes()), x.nbytes)
    for view in (x, x.T, x.transpose(1, 0, 2)):
        assert _fields(api.checksum(view)) == expected


@pytest.mark.parametrize("start_word", [0, 9, 2**32 - 100, 2**40 + 3, 2**63 + 1])
def test_pieces_add_up(api, rng, start_word):
    content = data.noise(rng, 10_003, U8)
    pieces = [
        api.checksum(content[start:end], start_word=start_word + start // 4).checksum
        for start, end in ((0, 4), (4, 4100), (4100, None))
    ]
    assert sum(pieces) % 2**32 == reference.checksum(content, start_word)[0]


def test_gaps_and_a_negative_start_are_refused(api):
    with pytest.raises(ck.ArgumentError, match="contiguous"):
        api.checksum(np.ones(8, F32)[::2])
    with pytest.raises(ck.ArgumentError, match="start_word"):
        api.checksum(np.ones(8, F32), start_word=-1)

"""The checksum of a buffer at an odd address: whole, in two pieces, and streamed from a file."""

import tempfile

import numpy as np

import ck_py as ck

data = memoryview(np.random.default_rng(0).bytes(4_000_004))[3:]
cut = 1_000_000  # a multiple of 4

whole = ck.checksum(data)
pieces = ck.checksum(data[:cut]), ck.checksum(data[cut:], start_word=cut // 4)
with tempfile.NamedTemporaryFile() as file:
    file.write(data)
    file.flush()
    streamed = ck.checksum_file(file.name)
print(f"checksum {whole.checksum:08x}, last value {whole.last_val:08x}, {whole.size} bytes")

words = np.frombuffer(data, "<u4", len(data) // 4).astype(np.uint64)
expected = int(words @ np.arange(1, len(words) + 1, dtype=np.uint64)) % 2**32
np.testing.assert_equal(whole.checksum, expected)
np.testing.assert_equal(whole.last_val, int.from_bytes(data[-4:], "little"))
np.testing.assert_equal(sum(piece.checksum for piece in pieces) % 2**32, expected)
np.testing.assert_equal(streamed, whole)
print("checksum is correct")

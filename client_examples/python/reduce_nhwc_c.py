"""Sums an NHWC array over its channels: y = alpha * sum(x) + beta * y."""

import numpy as np

import ck_py as ck

random = np.random.default_rng(0)
x = random.uniform(-1, 2, (16, 8, 128, 256)).astype(np.float32)
y = random.uniform(-1, 1, x.shape[:-1]).astype(np.float32)
expected = 0.5 * x.sum(-1, dtype=np.float64) + 2 * y

timings = ck.profile(ck.reduce, x, "sum", -1, alpha=0.5, beta=2, out=y)  # leaves y alone
for t in timings:
    print(f"{t.seconds * 1e3:8.3f} ms {t.bytes_moved / t.seconds / 1e9:7.1f} GB/s  {t.name}")

ck.reduce(x, "sum", -1, alpha=0.5, beta=2, out=y, instance=timings[0].name)

np.testing.assert_allclose(y, expected, rtol=1e-5)
print(f"{timings[0].name} is correct")

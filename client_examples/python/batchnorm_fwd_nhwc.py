"""Batchnorm's training pass on an NHWC array, with saved and running statistics."""

import numpy as np

import ck_py as ck

random = np.random.default_rng(0)
x = random.uniform(-1, 3, (16, 8, 128, 256)).astype(np.float32)
scale, bias = random.uniform(0.5, 1.5, (2, 256)).astype(np.float32)
running_mean, running_var = np.zeros(256, np.float32), np.ones(256, np.float32)

for candidate in ck.instances(ck.batchnorm_forward, x, scale, bias, axis=-1):
    if candidate.refusal:
        print(f"skipped {candidate.name}: {candidate.refusal}")
timings = ck.profile(ck.batchnorm_forward, x, scale, bias, axis=-1)  # fastest first
for t in timings:
    print(f"{t.seconds * 1e3:8.3f} ms {t.bytes_moved / t.seconds / 1e9:7.1f} GB/s  {t.name}")

result = ck.batchnorm_forward(
    x,
    scale,
    bias,
    axis=-1,
    running_mean=running_mean,
    running_var=running_var,
    instance=timings[0].name,
)

rows = x.reshape(-1, 256).astype(np.float64)
y = (x - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5) * scale + bias
np.testing.assert_allclose(result.y, y, atol=1e-5)
np.testing.assert_allclose(running_mean, 0.1 * rows.mean(0), rtol=1e-5)
np.testing.assert_allclose(running_var, 0.9 + 0.1 * rows.var(0, ddof=1), rtol=1e-5)
print(f"{timings[0].name} is correct")

"""Batchnorm's gradients on an NHWC array, with x in f16 and dy and dx in f32."""

import numpy as np

import ck_py as ck

random = np.random.default_rng(0)
x = random.uniform(1, 5, (16, 8, 128, 256)).astype(np.float16)
dy = random.uniform(-1, 1, x.shape).astype(np.float32) + x / 4
scale = random.uniform(0.5, 1.5, 256).astype(np.float32)

saved = ck.batchnorm_forward(x, scale, axis=-1)
arrays = dy, x, scale, None  # no bias
options = {"axis": -1, "mean": saved.mean, "inv_std": saved.inv_std}
for candidate in ck.instances(ck.batchnorm_backward, *arrays, **options):
    if candidate.refusal:
        print(f"skipped {candidate.name}: {candidate.refusal}")
timings = ck.profile(ck.batchnorm_backward, *arrays, **options)  # fastest first
for t in timings:
    print(f"{t.seconds * 1e3:8.3f} ms {t.bytes_moved / t.seconds / 1e9:7.1f} GB/s  {t.name}")

result = ck.batchnorm_backward(*arrays, **options, instance=timings[0].name)

rows, gradient = (array.reshape(-1, 256).astype(np.float64) for array in (x, dy))
inv_std = 1 / np.sqrt(rows.var(0) + 1e-5)
normalised = (rows - rows.mean(0)) * inv_std
dscale, dbias = (gradient * normalised).sum(0), gradient.sum(0)
dx = scale * inv_std * (gradient - (dbias + normalised * dscale) / len(rows))
np.testing.assert_allclose(result.dx, dx.reshape(x.shape), atol=1e-5)
np.testing.assert_allclose(result.dscale, dscale, rtol=1e-5)
np.testing.assert_allclose(result.dbias, dbias, rtol=1e-5)
print(f"{timings[0].name} is correct")

"""Batchnorm's inference pass on an NHWC array, from estimated statistics."""

import numpy as np

import ck_py as ck

random = np.random.default_rng(0)
x = random.uniform(-2, 2, (16, 8, 128, 256)).astype(np.float32)
scale, bias, mean, var = random.uniform(0.5, 1.5, (4, 256)).astype(np.float32)

for candidate in ck.instances(ck.batchnorm_infer, x, scale, bias, axis=-1, mean=mean, var=var):
    if candidate.refusal:
        print(f"skipped {candidate.name}: {candidate.refusal}")
timings = ck.profile(ck.batchnorm_infer, x, scale, bias, axis=-1, mean=mean, var=var)
for t in timings:  # fastest first
    print(f"{t.seconds * 1e3:8.3f} ms {t.bytes_moved / t.seconds / 1e9:7.1f} GB/s  {t.name}")

y = ck.batchnorm_infer(x, scale, bias, axis=-1, mean=mean, var=var, instance=timings[0].name)

expected = (x.astype(np.float64) - mean) / np.sqrt(var.astype(np.float64) + 1e-5) * scale + bias
np.testing.assert_allclose(y, expected, atol=1e-5)
print(f"{timings[0].name} is correct")

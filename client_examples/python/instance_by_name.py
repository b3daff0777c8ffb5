"""Searches once and saves the fastest instance's name in a file. Later runs go straight to it."""

import sys
from pathlib import Path

import numpy as np

import ck_py as ck

saved = Path(sys.argv[1] if len(sys.argv) > 1 else "instance.txt")
x = np.random.default_rng(0).uniform(-1, 1, (16384, 256)).astype(np.float32)

if saved.exists():
    name = saved.read_text().strip()
    print(f"Read the name from {saved}")
else:
    name = ck.profile(ck.reduce, x, "max", axis=1)[0].name
    saved.write_text(f"{name}\n")
    print(f"Saved the name in {saved}")

# The name spells the whole instance, so it can be built again after it has left the catalog.
y = ck.reduce(x, "max", axis=1, instance=name)

np.testing.assert_array_equal(y, x.max(axis=1))
print(f"{name} is correct")

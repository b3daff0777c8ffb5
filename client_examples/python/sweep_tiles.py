"""Builds a grid of tiles beyond the catalog, times them on one shape, and plots the result."""

import argparse
from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import ck_py as ck
from ck_py.generator import CpuTile, Instance, Kernel, Tile

SHAPE = (16, 8, 128, 256)  # NHWC
KERNEL = Kernel("batchnorm_fwd", "f32")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpu", action="store_true", help="run on the first GPU, through PyTorch")
parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="of a tile")
parser.add_argument("--output", default="sweep.png", help="default: %(default)s")
options = parser.parse_args()


def tile(width: int, rows: int) -> Tile | CpuTile:
    """`width` is a GPU block's threads, or a CPU register's lanes."""
    if options.gpu:
        return Tile(block=width, threads=(width // 16, 16), per_thread=(rows, 4), vector=4)
    return CpuTile(per_thread=(rows, width), vector=width)


widths = (128, 256, 512) if options.gpu else (8, 16)
try:
    grid = {point: Instance(KERNEL, tile(*point)) for point in product(widths, options.rows)}
    ck.load_instances(grid.values(), target=None if options.gpu else "cpu")
except (ck.Error, ck.generator.SpecError) as error:  # names the rule that a tile breaks
    parser.exit(1, f"{error}\n")

host = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
x: Any = host
if options.gpu:
    import torch

    x = torch.from_numpy(host).cuda()

timings = ck.profile(ck.batchnorm_forward, x, axis=-1)  # the catalog's and ours, fastest first
speeds = {timing.name: timing.bytes_moved / timing.seconds / 1e9 for timing in timings}
rows = host.reshape(-1, SHAPE[-1]).astype(np.float64)
expected = (host - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5)
for name, speed in speeds.items():
    y = ck.batchnorm_forward(x, axis=-1, instance=name).y
    np.testing.assert_allclose(y.cpu() if options.gpu else y, expected, atol=1e-5)
    print(f"{speed:8.1f} GB/s  {name} is correct")

figure = Figure(figsize=(6.5, 4), layout="constrained")
axes = figure.add_subplot(title=f"Batchnorm forward, NHWC f32 {SHAPE}", ylabel="GB/s")
for width in widths:
    line = [speeds.get(grid[width, rows].name, np.nan) for rows in options.rows]
    label = f"{width} {'threads' if options.gpu else 'lanes'}"
    axes.plot(list(map(str, options.rows)), line, marker="o", label=label)
picked = next(timing.name for timing in timings if timing.is_default)
axes.axhline(speeds[picked], color="grey", linestyle="--", label="the heuristic's pick")
axes.set(xlabel="rows a thread takes at once", ylim=(0, 1.1 * max(speeds.values())))
axes.legend()
figure.savefig(options.output)
print(f"Wrote {options.output}")

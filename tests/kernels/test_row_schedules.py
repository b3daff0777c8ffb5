"""A GPU's row tiles with and without fetching a turn ahead, whichever the heuristic would pick."""

import zlib

import pytest

from benchmarks.prices.model import Model, describe_device
from ck_py._binding.library import library_on
from ck_py._binding.plan import NativePlan
from ck_py._binding.problem import described, rank
from ck_py.generator import Kernel
from ck_py.generator.catalog import instances_of
from tests.support import backends

from .shapes import Shape
from .trials import trial_for

# The first two ways, in which the whole block is one team.
_DIRECT, _AHEAD = (1, 0), (2, 0)


def pytest_generate_tests(metafunc):
    backends.parametrize_for_variants(metafunc)


def _shape(tile, units):
    """More turns than blocks, and rows that leave the last thread one load short."""
    turns, loads = units * tile.blocks_per_unit + 1, tile.block * tile.loads - 1
    if tile.layout == "columns":
        return Shape(loads, turns * tile.vector)
    return Shape(1, turns, loads * tile.vector)


@pytest.mark.parametrize("kernel", ["rownorm_fwd_bf16_plain", "rownorm_bwd_bf16_plain"])
@pytest.mark.parametrize("ways", [_DIRECT, _AHEAD], ids=["direct", "ahead"])
def test_each_tile_is_right(backend, kernel, ways):
    library = library_on(backend.device)
    if library.flavor.target.platform in ("cpu", "hip"):
        pytest.skip("only NVIDIA's tiles, and the emulator's, can fetch ahead")
    model, tried = Model(library, describe_device(library, backend.device)), set()
    for instance in instances_of(Kernel.parse(kernel), library.flavor.target):
        tile, turn = instance.tile, zlib.crc32(instance.name.encode()) % 1000
        library.load_instance(instance.name)
        trial = trial_for(instance.kernel, _shape(tile, backend.units), turn)
        with described(library, backend.device, trial.call.problem) as handle:
            model.set_terms(handle, None, ways)
            (offer,) = (c for c in rank(library, handle).candidates if c.name == instance.name)
            if offer.refusal or ("a turn ahead" in offer.explanation) != (ways == _AHEAD):
                continue  # Not every tile gains by it, or has the shared memory.
            plan = NativePlan(library, backend.device, trial.call.problem, handle, instance.name)
        trial.check(trial.call.run(backend, plan))
        tried.add((tile.layout, tile.vector))
    assert tried >= {("columns", 2), ("columns", 4), ("planes", 8 if "bwd" in kernel else 1)}

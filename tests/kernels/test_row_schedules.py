"""A GPU's row tiles in each form and way to fetch, whichever the heuristic would pick."""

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

# The first ways, in which the whole block is one team.
_WAYS = {"": (1, 0), "a turn ahead": (2, 0), "2 turns ahead": (3, 0)}
# Of trials: regular ones with and without a further tensor, and one whose statistics have gaps.
_REGULAR_TURNS, _IRREGULAR_TURN = (0, 22), 70


def pytest_generate_tests(metafunc):
    backends.parametrize_for_variants(metafunc)


def _shape(tile, units):
    """Three turns for a block, and rows that leave the last thread one load short."""
    turns, loads = 2 * units * tile.blocks_per_unit + 1, tile.block * tile.loads - 1
    if tile.layout == "columns":
        return Shape(loads, turns * tile.vector)
    return Shape(1, turns, loads * tile.vector)


@pytest.mark.parametrize("kernel", ["rownorm_fwd_bf16_plain", "rownorm_bwd_bf16_plain"])
@pytest.mark.parametrize("ahead", _WAYS, ids=lambda ahead: ahead or "direct")
def test_each_tile_is_right(backend, kernel, ahead):
    library = library_on(backend.device)
    if library.flavor.target.platform in ("cpu", "hip"):
        pytest.skip("only NVIDIA's tiles, and the emulator's, can fetch ahead")
    if "fwd" in kernel and ahead.startswith("2"):
        kernel = "rownorm_fwd_f32_plain"  # only vectors of 16 bytes go so far
    model, tried = Model(library, describe_device(library, backend.device)), set()
    instances = instances_of(Kernel.parse(kernel), library.flavor.target)
    for index, instance in enumerate(instances):
        tile = instance.tile
        library.load_instance(instance.name)
        for turn in (_REGULAR_TURNS[index % 2], _IRREGULAR_TURN):
            trial = trial_for(instance.kernel, _shape(tile, backend.units), turn)
            problem = trial.call.problem
            with described(library, backend.device, problem) as handle:
                model.set_terms(handle, None, _WAYS[ahead])
                (offer,) = (c for c in rank(library, handle).candidates if c.name == instance.name)
                if offer.refusal or offer.explanation.partition("fetched ")[2] != ahead:
                    break  # Not every tile gains by it, or has the shared memory.
                plan = NativePlan(library, backend.device, problem, handle, instance.name)
            trial.check(trial.call.run(backend, plan))
            tried.add((tile.layout, tile.vector, "regular" in offer.explanation))

    if ahead.startswith("2"):
        kinds = [("planes", 8) if "bwd" in kernel else ("columns", 4)]
    else:
        kinds = [
            ("columns", 2),
            ("columns", 4),
            ("planes", 1),
            *[("planes", 8)] * ("bwd" in kernel),
        ]
    assert tried >= {(*kind, is_regular) for kind in kinds for is_regular in (bool(ahead), False)}

"""The kernels that are built on demand: two or three tiles of each kind, in one build."""

from itertools import islice

import pytest

from ck_py._binding.library import library_for
from ck_py.generator import Kernel, Target, catalog
from ck_py.generator.catalog import instances_of
from tests.kernels import test_variants
from tests.kernels.test_instances import check_instance
from tests.support import builds


def _drawn(kind, target, seed):
    own = set(instances_of(Kernel.parse(kind), target)) - set(catalog(target))
    drawn = sorted(own, key=lambda one: builds.lot(f"{target} {one.name}", seed))
    # Vectors of a single word need code of their own.
    word = (
        one
        for one in drawn
        if one.tile.vector * one.kernel.widest_item == 4 != one.kernel.widest_item
    )
    return [*dict.fromkeys([*drawn[:2], *islice(word, 1)])]


@pytest.mark.parametrize("kind", test_variants._KINDS)
def test_a_variant(backend, kind, pytestconfig):
    target, seed = Target.parse(backend.target), pytestconfig.getoption("seed")
    drawn = {kind: _drawn(kind, target, seed) for kind in test_variants._KINDS}
    instances = [instance for some in drawn.values() for instance in some]
    library_for(target).load_instances([instance.name for instance in instances])
    assert drawn[kind]
    for instance in drawn[kind]:
        check_instance(backend, instance, small=False)

"""The tile of group norm with no spatial axis, which no catalog carries, as machine code."""

import pytest

from ck_py._binding.library import library_for
from ck_py.generator import Kernel, Target
from ck_py.generator.catalog import instances_of
from tests.kernels.test_instances import check_instance


@pytest.mark.parametrize("backend", ["hip:gfx90a"], indirect=True)
def test_both_passes(backend):
    target = Target.parse(backend.target)
    instances = [
        instance
        for name in ("groupnorm_fwd_f16_add", "groupnorm_bwd_bf16_act_silu")
        for instance in instances_of(Kernel.parse(name), target)
        if instance.tile.layout == "narrow"
    ]
    assert len(instances) == 3
    library_for(target).load_instances([instance.name for instance in instances])
    for instance in instances:
        check_instance(backend, instance, small=True)

"""Specs check themselves, and each refusal names the rule that is broken."""

import pytest

from generator import KERNELS, CpuTile, Instance, Kernel, SpecError, Target, Tile

COLUMNS = {"block": 256, "threads": (32, 8), "per_thread": (4, 8), "vector": 8}
PLANES = COLUMNS | {"layout": "planes", "threads": (256, 1), "per_thread": (32, 1)}


@pytest.mark.parametrize(
    ("rule", "fields"),
    [
        ("layout is 'rows'", COLUMNS | {"layout": "rows"}),
        ("residency is 'keep'", COLUMNS | {"residency": "keep"}),
        ("block is 2048", COLUMNS | {"block": 2048, "threads": (256, 8)}),
        ("block is '256'", COLUMNS | {"block": "256"}),
        ("vector is True", COLUMNS | {"vector": True}),
        ("vector is 8.0", COLUMNS | {"vector": 8.0}),
        ("must be a pair", COLUMNS | {"threads": (256,)}),
        ("reduced side of per_thread is 0", COLUMNS | {"per_thread": (0, 8)}),
        ("multiply to the block size", COLUMNS | {"threads": (32, 4)}),
        ("power of two", COLUMNS | {"vector": 6, "per_thread": (4, 6)}),
        ("2048 threads", COLUMNS | {"blocks_per_unit": 9}),
        ("keeps one vector", COLUMNS | {"per_thread": (4, 16)}),
        ("loads", COLUMNS | {"per_thread": (200, 8)}),
        ("whole vectors", PLANES | {"per_thread": (12, 1)}),
        ("power of two", PLANES | {"block": 192, "threads": (192, 1)}),
        ("one thread", PLANES | {"layout": "narrow"}),
        ("vector must be 1", COLUMNS | {"layout": "strided"}),
    ],
)
def test_an_impossible_tile(rule, fields):
    with pytest.raises(SpecError, match=rule):
        Tile(**fields)


@pytest.mark.parametrize(
    ("rule", "kernel", "target", "fields"),
    [
        ("wave size, 64", "reduce_f16_sum", "hip", COLUMNS | {"block": 96, "threads": (12, 8)}),
        ("the widest load is 16", "reduce_f32_sum", "cuda", COLUMNS),
        ("the widest load is 16", "batchnorm_bwd_f16f32_plain", "cuda", COLUMNS),
        (
            "mask byte",
            "batchnorm_fwd_f16_add",
            "cuda",
            COLUMNS | {"vector": 4, "per_thread": (4, 4)},
        ),
        ("nothing to hold", "batchnorm_infer_f16_plain", "cuda", COLUMNS | {"residency": "hold"}),
        (
            "shared memory",
            "batchnorm_bwd_f16_plain",
            "hip",
            COLUMNS | {"residency": "hold", "per_thread": (16, 8)},
        ),
        (
            "for reductions",
            "l1_bwd_f16_plain",
            "cuda",
            PLANES | {"layout": "narrow", "threads": (1, 256)},
        ),
        ("one channel", "checksum_u8_plain", "cuda", COLUMNS),
        ("CPU tiles", "reduce_f16_sum", "cpu", COLUMNS),
    ],
)
def test_a_tile_that_does_not_suit_its_kernel_or_target(rule, kernel, target, fields):
    instance = Instance(KERNELS[kernel], Tile(**fields))
    with pytest.raises(SpecError, match=f"^{instance.name}: .*{rule}"):
        instance.check(Target.parse(target))


@pytest.mark.parametrize(
    ("rule", "fields"),
    [
        ("power of two", {"per_thread": (8, 12), "vector": 12}),
        ("keeps one vector", {"per_thread": (8, 8), "vector": 16}),
        ("whole vectors", {"layout": "planes", "per_thread": (24, 1), "vector": 16}),
        ("per_thread is 5000", {"per_thread": (5000, 16), "vector": 16}),
    ],
)
def test_an_impossible_cpu_tile(rule, fields):
    with pytest.raises(SpecError, match=rule):
        CpuTile(**fields)


@pytest.mark.parametrize(
    ("rule", "arguments"),
    [
        ("operation is 'conv'", ("conv", "f16")),
        ("variant", ("reduce", "f16", "relu")),
        ("dtype", ("batchnorm_fwd", "i8")),
        ("f32_gradient", ("batchnorm_fwd", "f16", "plain", True)),
    ],
)
def test_an_impossible_kernel(rule, arguments):
    with pytest.raises(SpecError, match=rule):
        Kernel(*arguments)


@pytest.mark.parametrize(
    ("text", "spelled", "wave_size"),
    [
        ("cpu", "cpu", 1),
        ("hip", "hip:gfx90a", 64),
        (" HIP: gfx90a, gfx942,gfx90a ", "hip:gfx90a,gfx942", 64),
        ("hip:gfx1030,gfx1201", "hip:gfx1030,gfx1201", 32),
        ("cuda:sm_80,sm_100", "cuda:sm_80,sm_100", 32),
        ("emulator:wave32", "emulator:wave32", 32),
    ],
)
def test_targets_as_people_write_them(text, spelled, wave_size):
    target = Target.parse(text)
    assert (str(target), target.wave_size) == (spelled, wave_size)


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        ("platform is 'rocm'", "rocm:gfx90a"),
        ("takes no architecture", "cpu:avx2"),
        ("name an architecture", "hip:"),
        ("no cuda architecture", "cuda:gfx90a"),
        ("no hip architecture", "hip:gfx90a -O0"),
        ("no emulator architecture", "emulator:wave16"),
        ("mixes waves", "hip:gfx90a,gfx1030"),
    ],
)
def test_an_impossible_target(rule, text):
    with pytest.raises(SpecError, match=rule):
        Target.parse(text)

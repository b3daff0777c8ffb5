"""The kernels compile for AMD and NVIDIA, to machine code that can be fast. No GPU is needed."""

import os
import re
import shutil

import pytest

from ck_py._cache import toolchain
from generator import Target, catalog
from tests.support import builds

from .machine_code import gpu_kernels


def _faults(instance, kernels, target):
    if not kernels:
        yield "has no kernel"
    vector_bytes = min(instance.tile.vector * instance.kernel.widest_item, 16)
    for kernel in kernels:
        # One wide load could be of coefficients, so there must be as many as the tile has.
        wide = sum(size >= vector_bytes for size in kernel.load_bytes)
        if instance.tile.vector > 1 and wide < instance.tile.loads:
            yield f"has only {wide} loads of {vector_bytes} bytes: {kernel.symbol}"
        if kernel.metadata["wavefront_size"] != target.wave_size:
            yield f"is compiled for waves of {kernel.metadata['wavefront_size']}"
        if kernel.metadata["max_flat_workgroup_size"] < instance.tile.block:
            yield f"cannot be launched with its block size: {kernel.symbol}"


def _check_machine_code(binary, target, instances, scratch):
    kernels = gpu_kernels(binary, target.architectures[0], scratch)
    faults = [
        f"{kernel.symbol} has {field} {kernel.metadata[field]}"
        for kernel in kernels
        for field in ("private_segment_fixed_size", "vgpr_spill_count")
        if kernel.metadata[field]
    ]
    for instance in instances:
        own = [kernel for kernel in kernels if kernel.belongs_to(instance)]
        faults += [f"{instance.name} {fault}" for fault in _faults(instance, own, target)]
    assert not faults, "\n".join(faults)


def _build_sample(folder, target, **variables):
    instances = builds.sampled_instances(target)
    printed = builds.cmake(
        folder,
        CKPY_TARGET=target,
        CKPY_PARTS=["runtime", "instances"],
        CKPY_INSTANCES=[instance.name for instance in instances],
        **variables,
    )
    return instances, printed


@pytest.mark.hip
def test_every_instance_for_gfx90a(gfx90a_prefix, tmp_path):
    target = Target.parse("hip:gfx90a")
    _check_machine_code(gfx90a_prefix / "lib" / "libckpy.so", target, catalog(target), tmp_path)


@pytest.mark.hip
def test_a_sample_for_gfx1030(tmp_path):
    target = Target.parse("hip:gfx1030")
    instances, _ = _build_sample(tmp_path, target, CMAKE_CXX_COMPILER=builds.hipcc())
    _check_machine_code(tmp_path / "instances.so", target, instances, tmp_path)


@pytest.mark.hip
@pytest.mark.parametrize("architecture", ["gfx942", "gfx1100"])
def test_a_sample_for_an_architecture_newer_than_debians_hipcc(tmp_path, architecture):
    builds.hipcc()
    compiler = shutil.which("clang++-19") or builds.lacking("clang++-19")
    libraries = os.environ.get("CK_PY_TEST_DEVICE_LIBS") or builds.lacking(
        "CK_PY_TEST_DEVICE_LIBS, the amdgcn/bitcode folder of rocm-device-libs 6.4"
    )
    target = Target("hip", (architecture,))
    flags = ["--rocm-path=/usr", f"--rocm-device-lib-path={libraries}"]
    instances, _ = _build_sample(
        tmp_path, target, CMAKE_CXX_COMPILER=compiler, CKPY_DEVICE_FLAGS=flags
    )
    _check_machine_code(tmp_path / "instances.so", target, instances, tmp_path)


def test_a_sample_for_sm_90_spills_no_register(tmp_path):
    nvcc = toolchain.find("nvcc") or pytest.skip("it needs nvcc")
    instances, printed = _build_sample(
        tmp_path, Target.parse("cuda:sm_90"), CKPY_NVCC=nvcc, CKPY_DEVICE_FLAGS="-Xptxas=-v"
    )
    spills = re.findall(r"Function properties for (\S+)\n.* (\d+) bytes spill stores", printed)
    assert len(spills) >= len(instances)
    assert [(symbol, size) for symbol, size in spills if int(size)] == []

"""The C interface and a sample of the kernels, under ASan and UBSan."""

import os
import re
import sys
from pathlib import Path

import pytest

from ck_py import _cache, _testing
from ck_py._cache import toolchain
from generator import Target, catalog
from tests.support import builds

DRIVER = Path(__file__).with_name("driver")
each_target = pytest.mark.parametrize("target", ["cpu", "emulator:wave64"])


def _sanitized(target, parts):
    local = _cache.Flavor.local(Target.parse(target))
    return _cache.obtain(_cache.Flavor(local.target, local.cpu_level, sanitize=True), parts)


def _core_and_modules(target):
    return _sanitized(target, ["core", "runtime", *builds.sampled_kernels(target)])


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """A C++ client. It links to whichever core.so is on the library path."""

    def build(folder):
        (core,) = _sanitized("cpu", ["core"])
        builds.run(
            toolchain.require("c++"),
            *("-std=c++17", "-g1", "-pthread", "-Wall", "-Werror"),
            *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
            f"-I{builds.ROOT / 'templates' / 'include'}",
            *sorted(DRIVER.glob("*.cpp")),
            *(f"-L{core.parent}", "-l:core.so", "-o", folder / "driver"),
        )

    program = builds.shared_folder(tmp_path_factory, "driver", build) / "driver"

    def drive(target, *arguments):
        core, *modules = _core_and_modules(target)
        printed = builds.run(
            program,
            *arguments,
            *modules,
            env=os.environ | {"LD_LIBRARY_PATH": str(core.parent), "OMP_NUM_THREADS": "3"},
            timeout=300,
        )
        return {name: int(count) for name, count in re.findall(r"^(\w+): (\d+)$", printed, re.M)}

    return drive


@each_target
def test_bad_arguments_get_a_status_and_a_message(driver, target):
    assert driver(target, "refusals", 0)["refused"] > 60


@each_target
def test_random_problems(driver, target):
    counts = driver(target, "random", 4000)
    assert counts["refused"] > 800
    assert counts["ranked"] > 1500
    assert counts["ran"] > 150


@each_target
def test_calls_from_many_threads(driver, target):
    assert driver(target, "threads", 100)["ran"] > 200


@each_target
def test_sampled_kernels(target):
    _core_and_modules(target)
    kernels = builds.sampled_kernels(target)
    printed = builds.run(
        *(sys.executable, "-m", "pytest", "-qsx", "-p", "no:cacheprovider", "--assert=plain"),
        *("tests/kernels/test_instances.py", "--backend", target, "-k", " or ".join(kernels)),
        env=_testing.sanitizer_environment(),
        cwd=builds.ROOT,
    )
    assert f"{sum(one.kernel.name in kernels for one in catalog(target))} passed" in printed

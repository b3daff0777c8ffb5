"""Drives the CMake project."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .._errors import BuildError
from .._progress import Progress
from .._settings import source_root
from . import toolchain
from .flavor import Flavor

_SHOWN_LINES = 40


def compilers(flavor: Flavor, parts: Sequence[str]) -> dict[str, str]:
    """The compilers that `parts` need, by their CMake variable."""
    platform = "cpu" if list(parts) == ["core"] else flavor.target.platform
    found = {"CMAKE_CXX_COMPILER": toolchain.require("hipcc" if platform == "hip" else "c++")}
    if platform == "cuda":
        found["CKPY_NVCC"] = toolchain.require("nvcc")
    return found


def build(flavor: Flavor, parts: Sequence[str], instances: Sequence[str], folder: Path) -> None:
    """Leaves each part's files in `folder`/built/PART."""
    cmake = toolchain.require("cmake")
    variables = compilers(flavor, parts) | {
        "CMAKE_MAKE_PROGRAM": toolchain.require("ninja"),
        "CKPY_PYTHON": sys.executable,
        "CKPY_TARGET": str(flavor.target),
        "CKPY_PARTS": ";".join(parts),
        "CKPY_INSTANCES": ";".join(instances),
        "CKPY_CPU_LEVEL": flavor.cpu_level,
        "CKPY_SANITIZE": "ON" if flavor.sanitize else "OFF",
        # A broken compiler shows itself in the build, and CMake's trial takes a second.
        "CMAKE_CXX_COMPILER_WORKS": "ON",
    }
    configure = [cmake, "-S", str(source_root() / "build"), "-B", str(folder), "-G", "Ninja"]
    configure += [f"-D{name}={value}" for name, value in variables.items()]
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
    what = f"{describe(parts)} for {flavor.target}"
    with Progress(f"ck_py: building {what}") as progress:
        _run(configure, what, progress)
        _run([cmake, "--build", str(folder), "--parallel", jobs], what, progress)
        for part in parts:
            built = folder / "built" / part
            built.mkdir(parents=True)
            if part == "library":
                _run([cmake, "--install", str(folder), "--prefix", str(built)], what, progress)
            else:
                (folder / f"{part}.so").rename(built / f"{part}.so")


def describe(parts: Sequence[str]) -> str:
    return ", ".join(parts) if len(parts) <= 3 else f"{len(parts)} modules"


def _run(command: list[str], what: str, progress: Progress) -> None:
    lines = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=toolchain.environment(),
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            if step := re.match(r"\[(\d+)/(\d+)\] ", line):
                progress.show(f"{step[1]} of {step[2]}")
            else:
                lines.append(line)
    if process.returncode != 0:
        raise BuildError(f"building {what} failed:\n{_excerpt(lines)}")


def _excerpt(lines: list[str]) -> str:
    """The output around the first error: the later ones mostly follow from it."""
    errors = (n for n, line in enumerate(lines) if re.search(r"\berror\b", line, re.IGNORECASE))
    start = max(0, next(errors, len(lines) - _SHOWN_LINES) - 5)
    return "".join(lines[start : start + _SHOWN_LINES]).rstrip()

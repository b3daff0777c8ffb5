"""Finds the compilers and build tools, or says what to install."""

import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from .._errors import BuildError

_ADVICE = {
    "c++": "install g++ (Debian: apt install g++), or name a C++17 compiler in CXX",
    "nvcc": "install it with pip install 'ck_py[cuda]', or set CUDA_HOME to a CUDA toolkit",
    "hipcc": "install ROCm (Debian: apt install hipcc libamdhip64-dev rocm-device-libs), "
    "or set ROCM_PATH",
    "cmake": "install it with pip install cmake",
    "ninja": "install it with pip install ninja",
}
TOOLS = tuple(_ADVICE)


def _package_folders(name: str) -> list[str]:
    spec = importlib.util.find_spec(name)
    return list(spec.submodule_search_locations or ()) if spec else []


def _under(variable: str, *programs: str) -> list[str]:
    root = os.environ.get(variable)
    return [f"{root}/bin/{program}" for program in programs] if root else []


def _candidates(tool: str) -> Iterable[str]:
    if tool == "c++":
        return [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++", "clang++"]
    if tool == "hipcc":
        names = ("hipcc", "amdclang++")
        return [*_under("ROCM_PATH", *names), *names, *(f"/opt/rocm/bin/{n}" for n in names)]
    if tool == "nvcc":
        wheels = (p for top in _package_folders("nvidia") for p in Path(top).glob("cu*/bin/nvcc"))
        return [*_under("CUDA_HOME", tool), tool, *map(str, wheels), "/usr/local/cuda/bin/nvcc"]
    # Those of this Python's environment come first: it need not be activated.
    own = [f"{folder}/data/bin/{tool}" for folder in _package_folders(tool)]
    return [*own, f"{sysconfig.get_path('scripts')}/{tool}", tool]


def find(tool: str) -> str | None:
    found = next(filter(None, map(shutil.which, _candidates(tool))), None)
    return found and os.path.abspath(found)


def require(tool: str) -> str:
    found = find(tool)
    if found is None:
        named = os.environ.get("CXX") if tool == "c++" else None
        what = f"the C++ compiler {named or ''}".strip() if tool == "c++" else tool
        raise BuildError(f"ck_py compiles its kernels, and cannot find {what}: {_ADVICE[tool]}")
    return found


def environment() -> dict[str, str]:
    """The caller's, less what would change a binary without changing its key."""
    dropped = ("CXXFLAGS", "CPPFLAGS", "LDFLAGS", "LD_PRELOAD", "DESTDIR", "CMAKE_BUILD_TYPE")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    # A compiler that was named by its path still needs its assembler and linker.
    search = os.pathsep.join(filter(None, (kept.get("PATH"), os.defpath)))
    return kept | {"HIP_PLATFORM": "amd", "NINJA_STATUS": "[%f/%t] ", "PATH": search}


@cache
def version(program: str) -> str:
    """The line of `--version` that has the version."""
    try:
        printed = subprocess.run(
            [program, "--version"], capture_output=True, text=True, env=environment(), timeout=60
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return "unknown version"
    lines = (line.strip() for line in printed.splitlines() if re.search(r"\d\.\d", line))
    return next(lines, "unknown version")


def nvcc_major() -> int:
    """0 where there is no nvcc."""
    nvcc = find("nvcc")
    match = re.search(r"release (\d+)", version(nvcc)) if nvcc else None
    return int(match[1]) if match else 0

"""Everything besides the sources that decides what a binary is."""

import platform
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .._settings import is_set
from ..generator import Target

# Each level needs the features of those before it, as /proc/cpuinfo spells them.
CPU_LEVELS = {
    "x86-64": "",
    "x86-64-v2": "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


@cache
def supported_cpu_levels() -> tuple[str, ...]:
    """The instruction levels that this machine runs, best first."""
    if platform.machine() != "x86_64":
        return ("",)
    try:
        with Path("/proc/cpuinfo").open() as lines:
            features = set(next((line for line in lines if re.match(r"flags\s", line)), "").split())
    except OSError:
        features = set()
    levels: list[str] = []
    for level, needed in CPU_LEVELS.items():
        if not features.issuperset(needed.split()):
            break
        levels.insert(0, level)
    return tuple(levels)


@dataclass(frozen=True)
class Flavor:
    target: Target
    cpu_level: str = ""
    sanitize: bool = False

    @classmethod
    def local(cls, target: Target) -> "Flavor":
        level = supported_cpu_levels()[0] if target.platform == "cpu" else ""
        return cls(target, level, is_set("_CK_PY_SANITIZE"))

    @property
    def name(self) -> str:
        """Its folder in the cache. It has no colon or comma, which linkers read as separators."""
        words = (self.target.platform, *self.target.architectures, self.cpu_level)
        return "-".join(word for word in words if word) + ".sanitized" * self.sanitize

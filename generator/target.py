"""What a library is built for."""

import re
from dataclasses import dataclass

from .rules import require, require_one_of

# The form of each platform's architectures, and the one that a bare platform name means.
_ARCHITECTURES = {
    "hip": (r"gfx(9[0-9][0-9a-f]|1[0-9]{2}[0-9a-f])", "gfx90a"),
    "cuda": (r"sm_[1-9][0-9]{1,2}", "sm_90"),
    "emulator": (r"wave(32|64)", "wave64"),
}
_KIB = 1024
_CUDA_SHARED_KIB = {"sm_80": 163, "sm_87": 163, "sm_90": 227, "sm_100": 227, "sm_103": 227}


@dataclass(frozen=True)
class Target:
    """A platform and its architectures, written `cpu` or `hip:gfx90a,gfx942`."""

    platform: str
    architectures: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_one_of("the target's platform", self.platform, ("cpu", *_ARCHITECTURES))
        if self.platform == "cpu":
            require(not self.architectures, "the cpu target takes no architecture")
            return
        pattern, example = _ARCHITECTURES[self.platform]
        require(bool(self.architectures), f"name an architecture, as in {self.platform}:{example}")
        for architecture in self.architectures:
            require(
                re.fullmatch(pattern, architecture) is not None,
                f"{architecture!r} is no {self.platform} architecture; one is {example}",
            )
        require(
            len({self._wave_size(name) for name in self.architectures}) == 1,
            f"{self} mixes waves of 32 and 64; build one library for each wave size",
        )

    @classmethod
    def parse(cls, text: str) -> "Target":
        platform, colon, listed = (part.strip() for part in text.lower().partition(":"))
        if not colon and platform in _ARCHITECTURES:
            listed = _ARCHITECTURES[platform][1]
        names = (name.strip() for name in listed.split(","))
        return cls(platform, tuple(dict.fromkeys(name for name in names if name)))

    def __str__(self) -> str:
        return f"{self.platform}:{','.join(self.architectures)}".removesuffix(":")

    @property
    def backend(self) -> str:
        """The folder of its templates: one tree serves AMD, NVIDIA and the emulator."""
        return "cpu" if self.platform == "cpu" else "gpu"

    @property
    def wave_size(self) -> int:
        return self._wave_size(self.architectures[0]) if self.architectures else 1

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block gets on every one of the architectures."""
        if self.platform == "cuda":
            return _KIB * min(
                _CUDA_SHARED_KIB.get(name, 99 if int(name[3:]) >= 80 else 64)
                for name in self.architectures
            )
        return _KIB * (227 if self.platform == "emulator" else 64)

    @staticmethod
    def _wave_size(architecture: str) -> int:
        return 64 if architecture == "wave64" or architecture.startswith("gfx9") else 32

"""What a suite hands to the timer: contenders, and the float64 result that they must match."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
# One unit in the last place for the half types; room for the rounding of long sums otherwise.
_TOLERANCES = {
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
    torch.float32: 5e-5,
    torch.float64: 1e-11,
}
_ROTATED_BYTES = 400 * 10**6

# Runs on one of the rotating sets of buffers, and returns the outputs.
Contender = Callable[[int], Sequence[Any]]


@dataclass(frozen=True)
class Setting:
    device: torch.device
    peers: tuple[str, ...]
    shrink: int = 1

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    def slots(self, bytes_moved: int) -> int:
        """How many sets of buffers keep a GPU's cache cold. One would leave its end in there."""
        return max(2, math.ceil(_ROTATED_BYTES / self.shrink / bytes_moved)) if self.gpu else 1

    def generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(0)


def copies(tensor: Tensor, slots: int) -> list[Tensor]:
    return [tensor, *(tensor.clone() for _ in range(slots - 1))]


def as_tensor(output: Any) -> Tensor:
    """A view of a PyTorch, CuPy or NumPy result."""
    if isinstance(output, Tensor):
        return output
    return from_dlpack(output) if hasattr(output, "__dlpack__") else torch.as_tensor(output)


class Reference:
    """The right outputs: float64, or integers that must match exactly."""

    def __init__(self, *outputs: Tensor) -> None:
        self._outputs = outputs
        self._scales = [
            output.abs().add_(output.norm() / math.sqrt(output.numel()))
            if output.is_floating_point()
            else None
            for output in outputs
        ]

    def error(self, outputs: Sequence[Any]) -> float:
        """The worst difference as a share of the tolerance, so more than 1 is wrong.

        A difference counts relative to the value's size plus the output's root mean square.
        """
        worst = 0.0
        for output, right, scale in zip(outputs, self._outputs, self._scales, strict=True):
            got = as_tensor(output).reshape(right.shape)
            if scale is None:
                error = 0.0 if bool((got == right).all()) else math.inf
            else:
                error = float((got - right).abs_().div_(scale).max()) / _TOLERANCES[got.dtype]
            worst = max(worst, math.inf if math.isnan(error) else error)
        return worst


@dataclass(frozen=True)
class Floor:
    """The floor is `factor` times a contender's time, or times a number of seconds."""

    basis: Contender | float
    factor: float = 1


@dataclass
class Work:
    slots: int
    reference: Reference
    floor: Floor
    ranking: Sequence[Any]  # from ck.instances
    ours: Callable[[str | None], Contender]  # takes an instance's name
    allocating: Callable[[str], Contender] | None = None  # where `ours` writes into existing arrays
    unfused: Contender | None = None
    # Each is set up only if chosen; None means that it does not take this problem.
    peers: dict[str, Callable[[], Contender | None]] = field(default_factory=dict)

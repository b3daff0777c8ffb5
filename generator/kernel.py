"""What a kernel computes, apart from how it is tiled. Each kernel is one module."""

from collections.abc import Iterator
from dataclasses import dataclass

from .rules import SpecError, require, require_one_of

FLOATS = ("f16", "bf16", "f32", "f64")
INTEGERS = ("i8", "u8", "i32", "i64")  # bool runs as u8
ITEM_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8, "i8": 1, "u8": 1, "i32": 4, "i64": 8}

# `add` is a residual, with or without ReLU and its mask; `act` is any activation, at run time.
FUSIONS = ("plain", "relu", "add", "act")


@dataclass(frozen=True)
class Combiner:
    """A class template of common/combiners.hpp."""

    cpp_name: str
    dtypes: tuple[str, ...]
    state_bytes: tuple[int, int]  # over 32-bit and over 64-bit values
    tuned: bool = False
    exact: bool = False  # integers stay integers


COMBINERS = {
    "sum": Combiner("Sum", FLOATS + INTEGERS, (8, 8), tuned=True),
    "nansum": Combiner("NanSum", FLOATS, (16, 16)),
    "prod": Combiner("Product", FLOATS, (8, 8)),
    "squares": Combiner("Squares", FLOATS + INTEGERS, (24, 24)),
    "wrapping": Combiner("Wrapping", INTEGERS, (8, 8), exact=True),
    "extreme": Combiner("Extreme", FLOATS, (4, 8), tuned=True),
    "indexed": Combiner("Indexed", FLOATS + INTEGERS, (16, 16), tuned=True, exact=True),
    "moments": Combiner("Moments", FLOATS + INTEGERS, (12, 24), tuned=True),
}

# Each operation's variants, and the dtypes of each variant.
_OPERATIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "batchnorm_fwd": dict.fromkeys(FUSIONS, FLOATS),
    "batchnorm_bwd": dict.fromkeys(FUSIONS, FLOATS),
    "batchnorm_infer": dict.fromkeys(FUSIONS, FLOATS),
    "reduce": {name: combiner.dtypes for name, combiner in COMBINERS.items()},
    "l1_bwd": {"plain": FLOATS},
    "checksum": {"plain": ("u8",)},
}


@dataclass(frozen=True)
class Kernel:
    """An operation, x's dtype, and a fusion or combiner. `f32_gradient` makes dy and dx f32."""

    operation: str
    dtype: str
    variant: str = "plain"
    f32_gradient: bool = False

    def __post_init__(self) -> None:
        require_one_of("operation", self.operation, _OPERATIONS)
        variants = _OPERATIONS[self.operation]
        require_one_of(f"the variant of {self.operation}", self.variant, variants)
        require_one_of(
            f"the dtype of {self.operation} {self.variant}", self.dtype, variants[self.variant]
        )
        require(
            not self.f32_gradient or (self.operation == "batchnorm_bwd" and self.dtype != "f32"),
            "f32_gradient is for batchnorm_bwd with x of another dtype than f32",
        )

    @classmethod
    def parse(cls, name: str) -> "Kernel":
        if name not in KERNELS:
            raise SpecError(f"{name!r} is no kernel; one is batchnorm_fwd_f16_plain")
        return KERNELS[name]

    @property
    def name(self) -> str:
        return f"{self.operation}_{self.dtype}{'f32' * self.f32_gradient}_{self.variant}"

    @property
    def gradient_dtype(self) -> str:
        return "f32" if self.f32_gradient else self.dtype

    @property
    def combiner(self) -> Combiner:
        return COMBINERS[self.variant]

    @property
    def value_dtype(self) -> str:
        """The type that elements are widened to."""
        if self.operation == "reduce" and self.dtype in INTEGERS:
            return "i64" if self.combiner.exact else "f64"
        return "f64" if self.dtype == "f64" else "f32"

    @property
    def widest_item(self) -> int:
        return max(ITEM_BYTES[self.dtype], ITEM_BYTES[self.gradient_dtype])

    @property
    def accumulates(self) -> bool:
        """Whether it has a pass that reduces the data to one state per channel."""
        return self.operation in ("batchnorm_fwd", "batchnorm_bwd", "reduce", "checksum")

    @property
    def applies(self) -> bool:
        """Whether it has a pass that writes a tensor shaped like x."""
        return self.operation not in ("reduce", "checksum")

    @property
    def writes_mask(self) -> bool:
        return self.variant == "add" and self.operation != "batchnorm_bwd"

    @property
    def held_item_bytes(self) -> int:
        """The bytes of an element that both passes read."""
        backward = self.operation == "batchnorm_bwd"
        return ITEM_BYTES[self.dtype] + backward * ITEM_BYTES[self.gradient_dtype]

    @property
    def state_bytes(self) -> int:
        value = ITEM_BYTES[self.value_dtype]
        if self.operation == "reduce":
            return self.combiner.state_bytes[value == 8]
        return value * {"batchnorm_fwd": 3, "batchnorm_bwd": 2}.get(self.operation, 1)

    @property
    def coefficient_bytes(self) -> int:
        values = {"batchnorm_bwd": 5, "l1_bwd": 1}.get(self.operation, 3 * self.applies)
        return ITEM_BYTES[self.value_dtype] * values

    @property
    def tuned(self) -> bool:
        """Whether it earns several tiles a layout. The rest get one, to keep the build short."""
        common = self.dtype in ("f16", "bf16", "f32") and not self.f32_gradient
        return common and (self.combiner.tuned if not self.applies else self.variant != "act")


def _all_kernels() -> Iterator[Kernel]:
    for operation, variants in _OPERATIONS.items():
        for variant, dtypes in variants.items():
            for dtype in dtypes:
                yield Kernel(operation, dtype, variant)
                if operation == "batchnorm_bwd" and dtype != "f32":
                    yield Kernel(operation, dtype, variant, f32_gradient=True)


KERNELS = {kernel.name: kernel for kernel in _all_kernels()}

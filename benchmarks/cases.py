"""What is measured: each suite's problems."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

PASSES = ("forward", "backward", "infer")
REDUCTIONS = ("sum", "max", "norm1", "moments", "argmax")
LAYOUTS = ("nhwc", "nchw")
ITEM_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8, "u8": 1}
TUNED_DTYPES = ("f16", "bf16", "f32")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """A batchnorm's shape is (N, C, ...) in either layout. `axes` are a reduction's."""

    suite: str
    operation: str
    dtype: str = ""
    shape: Shape = ()
    layout: str = ""
    axes: Shape = ()
    fusion: str = ""  # "relu", or "add" for a residual and then ReLU
    offset: int = 0  # of a checksum's first byte
    layers: int = 1  # how often ResNet-50 has this shape

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def __str__(self) -> str:
        words = (
            self.operation + f"+{self.fusion}" * bool(self.fusion),
            self.layout,
            self.dtype,
            "x".join(map(str, self.shape)),
            f"over {','.join(map(str, self.axes))}" * bool(self.axes),
            f"at +{self.offset}" * (self.operation == "checksum"),
        )
        return " ".join(word for word in words if word)

    def shrunk(self, factor: int) -> "Case":
        """The same kind of problem with about 1/factor of the elements."""
        shape = list(self.shape)
        for _ in range(factor.bit_length() - 1):
            if shape and max(shape) > 3:
                shape[shape.index(max(shape))] //= 2
        return replace(self, shape=tuple(shape))


# (channels, side): layers
RESNET50_LAYERS = {
    (64, 112): 1,
    (64, 56): 6,
    (256, 56): 4,
    (128, 56): 1,
    (128, 28): 7,
    (512, 28): 5,
    (256, 28): 1,
    (256, 14): 11,
    (1024, 14): 7,
    (512, 14): 1,
    (512, 7): 5,
    (2048, 7): 4,
}

_OTHER_SHAPES = (
    (16, 256, 8, 128),  # Composable Kernel's (16, 8, 128, 256) NHWC
    (64, 3, 224, 224),
    (64, 1000, 14, 14),
    (32, 96, 55, 55),
    (64, 200, 17, 13),
    (8192, 1024),
    (8, 64, 16, 56, 56),
    (2, 256, 100, 152),
    (2, 512, 14, 14),
)

# On a GPU: dtype and shape. On a CPU, always f32: shape. Then each choice of axes.
_REDUCTION_WORK: tuple[tuple[str, Shape, Shape, tuple[Shape, ...]], ...] = (
    ("f32", (2**27,), (2**26,), ((0,),)),
    ("f32", (2**22, 32), (2**21, 32), ((0,), (1,))),
    ("f32", (2**24, 3), (2**24, 3), ((0,), (1,))),
    ("f16", (16384, 8192), (8192, 8192), ((0,), (1,))),
    ("f16", (16384, 8191), (8192, 8191), ((1,),)),
    ("f16", (64, 2**21), (64, 2**20), ((1,),)),
    ("f16", (128, 256, 3136), (80, 256, 3136), ((0, 2),)),
    ("f16", (128, 3136, 256), (80, 3136, 256), ((1,),)),
)


def resnet(gpu: bool, dtypes: tuple[str, ...]) -> Iterator[Case]:
    batch = 128 if gpu else 32
    for dtype, layout, operation in product(dtypes or TUNED_DTYPES, LAYOUTS, PASSES):
        for (channels, side), layers in RESNET50_LAYERS.items():
            shape = (batch, channels, side, side)
            yield Case("resnet", operation, dtype, shape, layout, layers=layers)


def shapes(gpu: bool, dtypes: tuple[str, ...]) -> Iterator[Case]:
    for dtype, layout, operation in product(dtypes or ("f16", "f32"), LAYOUTS, PASSES):
        for shape in _OTHER_SHAPES:
            if len(shape) > 2 or layout == "nhwc":  # a matrix has only one layout
                yield Case("shapes", operation, dtype, shape, layout)


def fusion(gpu: bool, dtypes: tuple[str, ...]) -> Iterator[Case]:
    for fused in ("relu", "add"):
        for case in resnet(gpu, dtypes or ("f16" if gpu else "f32",)):
            yield replace(case, suite="fusion", fusion=fused)


def reductions(gpu: bool, dtypes: tuple[str, ...]) -> Iterator[Case]:
    for gpu_dtype, gpu_shape, cpu_shape, choices in _REDUCTION_WORK:
        dtype, shape = (gpu_dtype, gpu_shape) if gpu else ("f32", cpu_shape)
        for axes, operation in product(choices, REDUCTIONS):
            if not dtypes or dtype in dtypes:
                yield Case("reductions", operation, dtype, shape, axes=axes)


def checksum(gpu: bool, dtypes: tuple[str, ...]) -> Iterator[Case]:
    for offset in range(8):
        yield Case("checksum", "checksum", "u8", (2**28,), offset=offset)


FIXED_SUITES = {suite.__name__: suite for suite in (resnet, shapes, fusion, reductions, checksum)}


def random_case(draw: random.Random, gpu: bool, dtypes: tuple[str, ...]) -> Case:
    """A batchnorm two times in three, or else a reduction, of 1 to 256 MB (64 MB on a CPU)."""

    def between(low: float, high: float) -> int:
        return max(1, round(math.exp(draw.uniform(math.log(low), math.log(high)))))

    def length(low: float, high: float) -> int:
        """Most real lengths are multiples of 8."""
        value = between(low, high)
        return value - value % 8 if value > 8 and draw.random() < 0.75 else value

    dtype = draw.choice(dtypes or TUNED_DTYPES)
    elements = between(2**20, 2**28 if gpu else 2**26) // ITEM_BYTES[dtype]
    if draw.random() < 2 / 3:
        channels = length(3, 2048)
        rank = draw.choices((2, 4, 5), weights=(1, 8, 1))[0]
        widest = min(224, (elements / channels / 2) ** (1 / max(1, rank - 2)))
        sides = (between(min(5, widest), widest),) * (rank - 2)
        shape = (max(2, elements // (channels * math.prod(sides))), channels, *sides)
        layout = draw.choice(LAYOUTS) if sides else "nhwc"
        return Case("heuristic", draw.choice(PASSES), dtype, shape, layout)
    inner = length(2, elements / 8)
    shape = (elements // inner, inner)
    axes: Shape = draw.choice(((0,), (1,)))
    if draw.random() < 0.4:
        middle = length(2, shape[0] / 2)
        shape = (shape[0] // middle, middle, inner)
        axes = draw.choice(((1,), (0, 2)))
    return Case("heuristic", draw.choice(REDUCTIONS), dtype, shape, axes=axes)

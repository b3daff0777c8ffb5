"""Whole networks in channels-last: converted, stock eager, compiled, and converted then compiled.

    python -m benchmarks.networks resnet50 efficientnet_b0 --no-compile
    python -m benchmarks.networks --batch 8 --mode training inference --no-compile
    python -m benchmarks.networks --layers

Wall time is that of an ordinary loop, in which the contenders take turns. GPU time is that of the
same step replayed from a CUDA graph, which leaves the host out. Memory is a step's peak, beyond
what is held between steps. It needs torchvision, timm and diffusers.
"""

import argparse
import copy
import importlib
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ck_py.torch

from .training_step import DTYPES, graph_of

Step = Callable[[], Any]
Figures = dict[str, dict[str, float]]


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    batch: int  # on a GPU
    side: int = 224
    norms: str = "batch"
    channels: int = 3
    spatial_axes: int = 2


def _torchvision(name: str) -> Any:
    return importlib.import_module("torchvision.models").get_model(name)


def _timm(name: str) -> Any:
    return importlib.import_module("timm").create_model(name)


def _stable_diffusion_decoder() -> Any:
    """That of its autoencoder, less the one attention layer. It enlarges 8 times."""
    return importlib.import_module("diffusers.models.autoencoders.vae").Decoder(
        in_channels=4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        mid_block_add_attention=False,
    )


def _nnunet_encoder() -> nn.Module:
    """nnU-Net's plain 3-D encoder: six stages of two convolutions, of which the first strides."""
    model, channels = nn.Sequential(), 1
    for stage, width in enumerate((32, 64, 128, 256, 320, 320)):
        for stride in (2 if stage else 1, 1):
            convolution = nn.Conv3d(channels, width, 3, stride, padding=1)
            norm = nn.InstanceNorm3d(width, affine=True)
            model.append(nn.Sequential(convolution, norm, nn.LeakyReLU(inplace=True)))
            channels = width
    return model


NETWORKS = {
    "resnet18": Network(partial(_torchvision, "resnet18"), 128),
    "resnet50": Network(partial(_torchvision, "resnet50"), 128),
    "mobilenet_v2": Network(partial(_torchvision, "mobilenet_v2"), 128),
    "mobilenet_v3_large": Network(partial(_torchvision, "mobilenet_v3_large"), 128),
    "efficientnet_b0": Network(partial(_timm, "efficientnet_b0"), 128),
    "cs3darknet_m": Network(partial(_timm, "cs3darknet_m"), 32, 640),
    "resnet50_gn": Network(partial(_timm, "resnet50_gn"), 64, norms="group"),
    "sd_decoder": Network(_stable_diffusion_decoder, 4, 32, "group", channels=4),
    "nnunet_encoder": Network(_nnunet_encoder, 2, 112, "instance", channels=1, spatial_axes=3),
    "convnext_tiny": Network(partial(_timm, "convnext_tiny"), 64, norms="layer"),
}
_CPU_NETWORK, _CPU_BATCH = "mobilenet_v2", 8
_LAYERS: dict[str, list[Callable[[], nn.Module]]] = {
    "batchnorm + ReLU": [partial(nn.BatchNorm2d, 8), partial(nn.ReLU, inplace=True)],
    "batchnorm": [partial(nn.BatchNorm2d, 8)],
    "group norm + SiLU": [partial(nn.GroupNorm, 2, 8), nn.SiLU],
    "group norm": [partial(nn.GroupNorm, 2, 8)],
    "instance norm": [partial(nn.InstanceNorm2d, 8, affine=True)],
    "layer norm": [partial(nn.LayerNorm, 4)],
    "RMS norm": [partial(nn.RMSNorm, 4)],
}


def _autocast(images: Tensor, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return torch.autocast(images.device.type, dtype, dtype != torch.float32, cache_enabled=False)


def _check(converted: nn.Module, stock: nn.Module, images: Tensor, dtype: torch.dtype) -> None:
    """Ours may stray from float64 at most twice as far as stock does.

    Float32 is no reference: a GPU's convolutions round it to as few bits as f16 has.
    """

    def result(model: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
        model = copy.deepcopy(model).to(x.dtype)
        for dropout in (module for module in model.modules() if isinstance(module, nn.Dropout)):
            dropout.eval()
        with torch.no_grad(), _autocast(x, dtype):
            y: Tensor = model(x)
        return y

    few = images[:8]
    exact = result(stock, few.double(), torch.float32)
    error, usual = (
        float((result(model, few, dtype) - exact).norm() / exact.norm())
        for model in (converted, stock)
    )
    if not error <= 2 * usual + 1e-5:
        raise RuntimeError(f"the converted model is off by {error:.2g}, and stock by {usual:.2g}")


def _step(model: nn.Module, images: Tensor, dtype: torch.dtype, compiled: bool) -> Step:
    forward = torch.compile(model, dynamic=False) if compiled else model
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    labels = torch.arange(len(images), device=images.device) % 2

    def train() -> None:
        with _autocast(images, dtype):
            y = forward(images)
            is_logits = y.dim() == 2
            loss = nn.functional.cross_entropy(y, labels) if is_logits else y.square().mean()
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    def infer() -> None:
        with torch.no_grad(), _autocast(images, dtype):
            forward(images)

    return train if model.training else infer


def _take_turns(
    steps: Mapping[str, Step], on_gpu: bool, repeats: int, rounds: int
) -> dict[str, float]:
    """Median seconds a step."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    wait: Step = torch.cuda.synchronize if on_gpu else lambda: None
    for _ in range(rounds):
        for name, step in steps.items():
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            wait()
            samples[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - held


def measure(
    stock: nn.Module, images: Tensor, dtype: torch.dtype, *, compiled: bool, norms: str = "batch"
) -> Figures:
    """A step in the model's own mode, under autocast to `dtype`. It raises if ours is wrong."""
    models = {"eager": stock, "ck_py": ck_py.torch.convert(copy.deepcopy(stock), norms=norms)}
    _check(models["ck_py"], stock, images, dtype)
    if compiled:
        torch.compiler.reset()
        models["torch.compile"] = copy.deepcopy(stock)
        models["ck_py, compiled"] = copy.deepcopy(models["ck_py"])
    steps = {name: _step(model, images, dtype, "compile" in name) for name, model in models.items()}
    on_gpu = images.is_cuda
    _take_turns(steps, on_gpu, repeats=2, rounds=1)
    wall = _take_turns(steps, on_gpu, repeats=5 if on_gpu else 1, rounds=5)
    found = {name: {"wall_seconds": seconds} for name, seconds in wall.items()}
    for name, step in steps.items() if on_gpu else ():
        found[name]["peak_bytes"] = _peak_bytes(step)
        replay = {name: graph_of(step).replay}
        found[name]["gpu_seconds"] = _take_turns(replay, on_gpu, repeats=3, rounds=3)[name]
    return found


def layers(device: str, depth: int = 10) -> dict[str, dict[str, float]]:
    """The host's seconds for one tiny layer of a stack, forward and backward."""
    x = torch.randn(2, 8, 4, 4, device=device, requires_grad=True)
    dy, found = torch.randn_like(x), {}

    def step(model: nn.Module, inputs: list[Tensor]) -> None:
        torch.autograd.grad(model(x), inputs, dy)

    for name, kinds in _LAYERS.items():
        stock = nn.Sequential(*(make() for _ in range(depth) for make in kinds)).to(device)
        models = {"eager": stock, "ck_py": ck_py.torch.convert(copy.deepcopy(stock), norms="all")}
        steps = {who: partial(step, one, [x, *one.parameters()]) for who, one in models.items()}
        seconds = _take_turns(steps, x.is_cuda, repeats=5, rounds=31)
        found[name] = {who: whole / depth for who, whole in seconds.items()}
    return found


def _row(case: str, name: str, figures: Figures) -> str:
    cells = [f"{case:<36}{name:<16}"]
    for kind in ("wall_seconds", "gpu_seconds"):
        if seconds := figures[name].get(kind):
            cells.append(f"{seconds * 1e3:10.2f}{figures['eager'][kind] / seconds:7.2f}x")
    if size := figures[name].get("peak_bytes"):
        cells.append(f"{size / 1e9:8.2f}")
    return "".join(cells)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "networks", nargs="*", help=f"of {', '.join(NETWORKS)}; GPU: all; CPU: {_CPU_NETWORK}"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=DTYPES, help="autocast's; GPU: f16; CPU: f32")
    parser.add_argument(
        "--batch", nargs="+", type=int, help=f"GPU: each one's own; CPU: {_CPU_BATCH}"
    )
    parser.add_argument("--side", type=int, help="of the input, in place of each one's own")
    parser.add_argument(
        "--mode", nargs="+", choices=("training", "inference"), default=["training"]
    )
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--compile", action=switch, default=True, help="minutes for each case")
    parser.add_argument("--search", action=switch, default=True, help="let cuDNN time its kernels")
    parser.add_argument("--layers", action="store_true", help="time only the host, on tiny layers")
    parser.add_argument("--json", type=Path, help="write the results here too")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.networks if name not in NETWORKS]:
        parser.error(f"{unknown[0]} is no network; choose from {', '.join(NETWORKS)}")
    if any(batch < 2 for batch in options.batch or ()):
        parser.error("--batch must be 2 or more")
    if options.side is not None and options.side < 1:
        parser.error("--side must be 1 or more")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    on_gpu = torch.device(options.device).type == "cuda"
    if on_gpu:
        torch.cuda.set_device(torch.device(options.device).index or 0)
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, PyTorch {torch.__version__}")
    cases: list[dict[str, Any]] = []

    def keep(case: dict[str, Any]) -> None:
        cases.append(case)
        if options.json:
            report = {"version": 1, "hardware": hardware, "cases": cases}
            options.json.write_text(json.dumps(report, indent=2) + "\n")

    if options.layers:
        for name, seconds in layers(options.device).items():
            ours, stock = seconds["ck_py"] * 1e6, seconds["eager"] * 1e6
            print(f"{name:<18}{ours:6.0f} us, against stock's {stock:.0f}: {ours / stock:.2f}")
            keep({"layer": name, **seconds})
        return
    print(f"{'':52}{'wall ms':>10}{'gain':>8}" + f"{'GPU ms':>10}{'gain':>8}{'GB':>8}" * on_gpu)
    dtype = options.dtype or ("f16" if on_gpu else "f32")
    for name in options.networks or (NETWORKS if on_gpu else [_CPU_NETWORK]):
        network = NETWORKS[name]
        layout = torch.channels_last if network.spatial_axes == 2 else torch.channels_last_3d
        torch.manual_seed(0)
        model = network.build().to(options.device, memory_format=layout)  # type: ignore[call-overload]
        sides = [options.side or network.side] * network.spatial_axes
        for batch in options.batch or [network.batch if on_gpu else min(network.batch, _CPU_BATCH)]:
            shape = (batch, *sides, network.channels)
            images = torch.randn(shape, device=options.device).movedim(-1, 1)
            for mode in options.mode:
                with torch.backends.cudnn.flags(enabled=True, benchmark=options.search):
                    model.train(mode == "training")
                    figures = measure(
                        model, images, DTYPES[dtype], compiled=options.compile, norms=network.norms
                    )
                for who in figures:
                    print(_row(f"{name} x{batch} {mode}", who, figures), flush=True)
                keep({"network": name, "dtype": dtype, "batch": batch, "mode": mode, **figures})


if __name__ == "__main__":
    main()

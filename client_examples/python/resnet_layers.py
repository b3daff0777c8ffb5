"""Runs every batchnorm of a pretrained ResNet on a photograph's true activations and gradients.

For each layer's forward, backward and inference pass, it prints ck_py's instance, its error
against float64, and its time beside PyTorch's. It needs torch, safetensors and pillow, with
huggingface_hub for the default weights and scikit-learn for the default photograph.
"""

import argparse
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import ck_py as ck

if TYPE_CHECKING or __package__:
    from .resnet import HUB_MODEL, photograph, pretrained
else:
    from resnet import HUB_MODEL, photograph, pretrained

# Each with the error allowed, relative to the result's largest value.
DTYPES = {
    "f32": (torch.float32, 1e-4),
    "f16": (torch.float16, 2**-10),
    "bf16": (torch.bfloat16, 2**-7),
}


@dataclass
class Layer:
    name: str
    module: nn.BatchNorm2d
    x: Tensor
    dy: Tensor


def trace(model: nn.Module, images: Tensor) -> list[Layer]:
    """Each batchnorm's input, and the gradient of the top class's score at its output."""
    names = {m: name for name, m in model.named_modules() if isinstance(m, nn.BatchNorm2d)}
    seen: list[tuple[nn.BatchNorm2d, Tensor, Tensor]] = []

    def keep(module: nn.BatchNorm2d, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        seen.append((module, inputs[0].detach(), y))
        return y.clone()  # the ReLU that follows works in place

    for module in names:
        module.register_forward_hook(keep)
    logits = model(images)
    chance, label = logits[0].detach().softmax(0).max(0)
    print(f"The network sees ImageNet class {int(label)}, with probability {float(chance):.2f}.")
    gradients = torch.autograd.grad(logits[:, int(label)].sum(), [y for _, _, y in seen])
    return [Layer(names[m], m, x, dy) for (m, x, _), dy in zip(seen, gradients, strict=True)]


def pytorch_calls(layer: Layer, x: Tensor, dy: Tensor) -> list[Callable[[], Any]]:
    """What nn.BatchNorm2d runs for each pass, cuDNN or MIOpen included, less autograd's time."""
    module, aten = layer.module, torch.ops.aten
    wide = torch.promote_types(x.dtype, torch.float32)
    scale, bias, mean, var = (
        module.state_dict()[name].to(wide)
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    batch_norm = aten._batch_norm_impl_index
    forward = partial(batch_norm, x, scale, bias, None, None, True, 0.1, module.eps, True)
    _, *saved, reserve, library = forward()
    gradients = partial(aten._batch_norm_impl_index_backward, library, x, dy, scale, None, None)
    return [
        lambda: forward()[:3],
        partial(gradients, *saved, True, module.eps, [True] * 3, reserve),
        lambda: batch_norm(x, scale, bias, mean, var, False, 0.1, module.eps, True)[:1],
    ]


def our_calls(layer: Layer, x: Tensor, dy: Tensor) -> Iterator[tuple[partial[Any], list[str]]]:
    """Each pass's call, and the fields of its result."""
    state = layer.module.state_dict()
    arrays = x, state["weight"], state["bias"]
    options: dict[str, Any] = {"axis": 1, "epsilon": layer.module.eps}
    forward = partial(ck.batchnorm_forward, *arrays, **options)
    yield forward, ["y", "mean", "inv_std"]
    saved = forward()
    options |= {"mean": saved.mean, "inv_std": saved.inv_std}
    yield partial(ck.batchnorm_backward, dy, *arrays, **options), ["dx", "dscale", "dbias"]
    options |= {"mean": state["running_mean"], "var": state["running_var"], "inv_std": None}
    yield partial(ck.batchnorm_infer, *arrays, **options), []


def seconds_of(call: Callable[[], Any], gpu: bool) -> float:
    """On a GPU it replays a graph, since launching takes longer than these kernels do.

    The cache is warm on either device, as it is when a layer follows its convolution.
    """
    if not gpu:
        return statistics.median(timeit.repeat(call, number=1, repeat=5))
    call()
    graph, repeats = torch.cuda.CUDAGraph(), 10
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    graph.replay()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        graph.replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats**2


def error_of(outputs: list[Tensor], exact: tuple[Tensor, ...]) -> float:
    errors = [
        (got - right).abs().max() / right.abs().max().clamp(min=torch.finfo(got.dtype).tiny)
        for got, right in zip(outputs, exact, strict=True)
    ]
    return float(torch.stack(errors).max())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--weights", default=HUB_MODEL, help="a Hugging Face name or a .safetensors file")
    add("--image", help="a photograph; default: one of scikit-learn's")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=DTYPES, default="f32")
    add("--layout", choices=("nhwc", "nchw"), default="nhwc")
    add("--batch", type=int, help="crops of the photograph; default: 4 on a CPU, 32 on a GPU")
    options = parser.parse_args()
    if options.batch is not None and options.batch < 1:
        parser.error("--batch must be 1 or more")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    return options


def main() -> int:
    options = parse_arguments()
    gpu, (dtype, tolerance) = options.device == "cuda", DTYPES[options.dtype]
    order = torch.channels_last if options.layout == "nhwc" else torch.contiguous_format
    images = photograph(options.image, batch=options.batch or (32 if gpu else 4))
    layers = trace(pretrained(options.weights).to(options.device), images.to(options.device))

    print(
        f"{'layer':<22}{'shape':<16}{'pass':<9}{'error':>8}{'ck_py':>11}{'PyTorch':>11}  instance"
    )
    totals: dict[str, list[float]] = {}
    wrong = 0
    for layer in layers:
        x, dy = (t.to(dtype).contiguous(memory_format=order) for t in (layer.x, layer.dy))
        peers = pytorch_calls(layer, x, dy)
        with torch.backends.cudnn.flags(enabled=False):
            exact = [call() for call in pytorch_calls(layer, x.double(), dy.double())]
        for (call, fields), peer, right in zip(our_calls(layer, x, dy), peers, exact, strict=True):
            result = call()
            error = error_of([getattr(result, field) for field in fields] or [result], right)
            wrong += not error <= tolerance
            ranking = ck.instances(call.func, *call.args, **call.keywords)
            chosen = min(ranking, key=lambda option: (not option.is_tuned, not option.is_default))
            name = call.func.__name__.removeprefix("batchnorm_")
            ours, theirs = seconds_of(call, gpu), seconds_of(peer, gpu)
            total = totals.setdefault(name, [0, 0])
            total[:] = total[0] + ours, total[1] + theirs
            print(
                f"{layer.name:<22}{'x'.join(map(str, x.shape)):<16}{name:<9}{error:8.0e}"
                f"{ours * 1e6:8.1f} µs{theirs * 1e6:8.1f} µs  {chosen.name}"
            )
    for name, (ours, theirs) in totals.items():
        print(f"{len(layers)} layers, {name}: {ours * 1e3:.2f} ms, PyTorch {theirs * 1e3:.2f} ms")
    print(f"{wrong} results are WRONG." if wrong else "Every result is correct.")
    return int(wrong > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError, ck.Error) as failure:
        sys.exit(f"{sys.argv[0]}: {failure}")

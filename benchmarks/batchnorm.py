"""A batchnorm case: its data, its float64 result, our call and the peers'."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ck_py as ck

from .cases import Case
from .work import DTYPES, Contender, Floor, Reference, Setting, Work, copies

_EPSILON = 1e-5
_MOMENTUM = 0.1
_aten = torch.ops.aten


class Batchnorm:
    def __init__(self, case: Case, setting: Setting) -> None:
        self.case, self.setting = case, setting
        self.backward = case.operation == "backward"
        self.training = case.operation != "infer"
        self.adds = case.fusion == "add"
        self.tensors_moved = 2 + self.backward + self.adds
        self.slots = setting.slots(case.bytes * self.tensors_moved)
        self.axes = (0, *range(2, len(case.shape)))
        self.spread = (1, -1) + (1,) * (len(case.shape) - 2)  # a per-channel tensor, against x
        self._generator = setting.generator()
        self._wide = torch.float64 if case.dtype == "f64" else torch.float32

        dtype = DTYPES[case.dtype]
        self.scale, self.bias = self._per_channel(0.5, 1.5), self._per_channel(-0.5, 0.5)
        self.running = self._per_channel(-1, 1), self._per_channel(0.5, 2)
        noise = self._noise()
        centre, deviation = self._per_channel(-1, 1), self._per_channel(0.5, 2)
        x = (noise * deviation.view(self.spread)).add_(centre.view(self.spread)).to(dtype)
        residual = self._noise().to(dtype) if self.adds else None
        # dy follows x a little, so that both of backward's sums matter.
        dy = self._noise().add_(noise.add_(1), alpha=0.25).to(dtype) if self.backward else None
        self.reference = self._solve(x, residual, dy)
        self.x = copies(x, self.slots)
        self.dy = [] if dy is None else copies(dy, self.slots)
        self.residual = [None] * self.slots if residual is None else copies(residual, self.slots)
        self.out = [torch.empty_like(x) for _ in range(self.slots)]
        self.masks: list[Any] = [None] * self.slots
        if self.backward and self.adds:
            self.masks = [
                ck.batchnorm_forward(
                    x, self.scale, self.bias, axis=1, activation="relu", residual=residual
                ).mask
                for _ in range(self.slots)
            ]

    def _per_channel(self, low: float, high: float) -> Tensor:
        values = torch.empty(self.case.shape[1], dtype=self._wide, device=self.setting.device)
        return values.uniform_(low, high, generator=self._generator)

    def _noise(self) -> Tensor:
        batch, channels, *sides = self.case.shape
        last = self.case.layout == "nhwc"
        shape = (batch, *sides, channels) if last else self.case.shape
        noise = torch.randn(
            shape, dtype=self._wide, device=self.setting.device, generator=self._generator
        )
        return noise.movedim(-1, 1) if last else noise

    def _solve(self, x: Tensor, residual: Tensor | None, dy: Tensor | None) -> Reference:
        """The result in float64. Also keeps the statistics for backward."""
        scale, bias = (tensor.double().view(self.spread) for tensor in (self.scale, self.bias))
        normal = x.to(torch.float64, copy=True)
        mean, var = (tensor.double().view(self.spread) for tensor in self.running)
        if self.training:
            mean = normal.mean(self.axes, keepdim=True)
        normal -= mean
        if self.training:
            var = normal.square().mean(self.axes, keepdim=True)
        inv_std = (var + _EPSILON).rsqrt()
        self.mean, self.inv_std = mean.flatten().to(self._wide), inv_std.flatten().to(self._wide)
        normal *= inv_std
        y = (normal * scale).add_(bias)
        if residual is not None:
            y += residual
        if dy is None:
            y = y.relu_() if self.case.fusion else y
            return Reference(y, mean, inv_std) if self.training else Reference(y)

        if self.case.fusion:  # rounding decides which side of ReLU's kink these fall on
            dy.masked_fill_(y.abs() < 1e-4 + 4 * torch.finfo(x.dtype).eps, 0)
        gated = dy.double() * (y > 0) if self.case.fusion else dy.double()
        dscale = (gated * normal).sum(self.axes, keepdim=True)
        dbias = gated.sum(self.axes, keepdim=True)
        count = x.numel() // len(self.scale)
        dx = normal.mul_(-dscale / count).add_(gated).sub_(dbias / count).mul_(scale * inv_std)
        return Reference(dx, dscale, dbias, *[gated] * self.adds)

    def _fresh_running(self) -> tuple[Tensor, Tensor]:
        return self.running[0].clone(), self.running[1].clone()

    # ---- Ours ----

    def _arguments(self, slot: int, fused: bool) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        arrays = (self.x[slot], self.scale, self.bias)
        options: dict[str, Any] = {"axis": 1, "activation": "relu" if fused else None}
        if self.backward:
            options |= {"mean": self.mean, "inv_std": self.inv_std}
            return (self.dy[slot], *arrays), options | {"mask": self.masks[slot] if fused else None}
        names = ("running_mean", "running_var") if self.training else ("mean", "var")
        options |= dict(zip(names, self.running, strict=True))
        return arrays, options | {"residual": self.residual[slot] if fused else None}

    def ours(self, instance: str | None, allocate: bool = False, fuse: bool = True) -> Contender:
        function = getattr(ck, f"batchnorm_{self.case.operation}")
        calls = [self._arguments(i, fuse and bool(self.case.fusion)) for i in range(self.slots)]

        def run(slot: int) -> Sequence[Any]:
            arrays, options = calls[slot]
            out = None if allocate else self.out[slot]
            result = function(*arrays, **options, out=out, instance=instance)
            if self.backward:
                return result.dx, result.dscale, result.dbias, *[result.dresidual] * self.adds
            return (result.y, result.mean, result.inv_std) if self.training else (result,)

        return run

    def floor(self) -> Floor:
        if self.tensors_moved == 2:
            return Floor(lambda slot: (self.out[slot].copy_(self.x[slot]),))
        other: Sequence[Any] = self.dy or self.residual
        return Floor(
            lambda slot: (torch.add(self.x[slot], other[slot], out=self.out[slot]),),
            self.tensors_moved / 3,
        )

    # ---- Peers ----

    def _finish(self, y: Tensor, residual: Tensor | None) -> Tensor:
        if residual is not None:
            y += residual
        return y.relu_() if self.case.fusion else y

    def _peer(
        self,
        forward: Callable[[Tensor], Sequence[Tensor]],
        backward: Callable[[Tensor, Tensor, Sequence[Tensor]], Sequence[Tensor]],
        wrap: Callable[[Any], Any] = lambda step: step,
    ) -> Contender:
        """Times only the case's pass, with the add and ReLU that a network would run beside it."""

        def forward_step(x: Tensor, residual: Tensor | None) -> Sequence[Tensor]:
            y, *saved = forward(x)
            return self._finish(y, residual), *(saved[:2] if self.training else ())

        def backward_step(dy: Tensor, x: Tensor, y: Tensor) -> Sequence[Tensor]:
            gated = _aten.threshold_backward(dy, y, 0) if self.case.fusion else dy
            return *backward(gated, x, saved), *[gated] * self.adds

        step = wrap(backward_step if self.backward else forward_step)
        if not self.backward:
            return lambda slot: step(self.x[slot], self.residual[slot])
        y, *saved = forward(self.x[0])
        ys = copies(self._finish(y, self.residual[0]), self.slots if self.case.fusion else 1)
        return lambda slot: step(self.dy[slot], self.x[slot], ys[slot % len(ys)])

    def pytorch(self, wrap: Callable[[Any], Any] = lambda step: step) -> Contender:
        """PyTorch's own kernels, called by name so that no vendor library stands in."""
        scale, bias, running = self.scale, self.bias, self._fresh_running()
        return self._peer(
            lambda x: torch.native_batch_norm(
                x, scale, bias, *running, self.training, _MOMENTUM, _EPSILON
            ),
            lambda dy, x, saved: _aten.native_batch_norm_backward(
                dy, x, scale, *running, *saved, True, _EPSILON, [True] * 3
            ),
            wrap,
        )

    def compiled(self) -> Contender:
        torch.compiler.reset()  # or it would stop compiling after a few shapes
        return self.pytorch(partial(torch.compile, dynamic=False, fullgraph=True))

    def cudnn(self) -> Contender | None:
        """cuDNN, or MIOpen on AMD, where PyTorch says that it is the one that ran."""
        scale, bias, running = self.scale, self.bias, self._fresh_running()

        def forward(x: Tensor) -> Any:
            return _aten._batch_norm_impl_index(
                x, scale, bias, *running, self.training, _MOMENTUM, _EPSILON, True
            )

        def backward(dy: Tensor, x: Tensor, saved: Sequence[Tensor]) -> Any:
            mean, inv_std, reserve, _ = saved
            return _aten._batch_norm_impl_index_backward(
                library, x, dy, scale, *running, mean, inv_std, True, _EPSILON, [True] * 3, reserve
            )

        library = forward(self.x[0])[-1]
        return self._peer(forward, backward) if library else None

    def numpy(self) -> Contender | None:
        if self.setting.gpu or self.case.fusion or self.case.dtype not in ("f32", "f64"):
            return None
        x, axes = self.x[0].numpy(), self.axes
        scale, bias, running_mean, running_var, saved_mean, saved_inv_std = (
            tensor.view(self.spread).numpy()
            for tensor in (self.scale, self.bias, *self.running, self.mean, self.inv_std)
        )

        def forward(slot: int) -> Sequence[Any]:
            mean = x.mean(axes, keepdims=True) if self.training else running_mean
            y = x - mean
            var = np.square(y).mean(axes, keepdims=True) if self.training else running_var
            inv_std = 1 / np.sqrt(var + _EPSILON)
            y *= scale * inv_std
            y += bias
            return (y, mean, inv_std) if self.training else (y,)

        def backward(slot: int) -> Sequence[Any]:
            dy, dx, count = self.dy[0].numpy(), x - saved_mean, x.size // scale.size
            dscale = (dy * dx).sum(axes, keepdims=True) * saved_inv_std
            dbias = dy.sum(axes, keepdims=True)
            dx *= -dscale * saved_inv_std / count
            dx += dy
            dx -= dbias / count
            dx *= scale * saved_inv_std
            return dx, dscale, dbias

        return backward if self.backward else forward

    def work(self) -> Work:
        arrays, options = self._arguments(0, bool(self.case.fusion))
        return Work(
            self.slots,
            self.reference,
            self.floor(),
            ck.instances(f"batchnorm_{self.case.operation}", *arrays, **options),
            self.ours,
            allocating=None if self.setting.gpu else partial(self.ours, allocate=True),
            unfused=self.ours(None, fuse=False) if self.case.fusion == "relu" else None,
            peers={
                "cudnn": self.cudnn,
                "pytorch": self.pytorch,
                "compile": self.compiled,
                "numpy": self.numpy,
            },
        )

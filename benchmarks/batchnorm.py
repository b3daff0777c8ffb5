"""A batchnorm case: its data, its float64 result, our call and the peers'."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ck_py as ck

from . import activations
from .cases import Case
from .work import DTYPES, Contender, Floor, Reference, Setting, Work, compiled, copies

EPSILON = 1e-5
_MOMENTUM = 0.1
_aten = torch.ops.aten

Calls = list[tuple[tuple[Tensor, ...], dict[str, Any]]]


class Batchnorm:
    name = "batchnorm"

    def __init__(self, case: Case, setting: Setting) -> None:
        self.case, self.setting = case, setting
        self.backward = case.operation == "backward"
        self.training = case.operation != "infer"
        self.adds = case.adds
        self.function = activations.twin(case.activation)
        self.slots = setting.slots(case.bytes * (2 + self.backward + self.adds))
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
        mean, var = (tensor.double() for tensor in self.running)
        if self.training:
            var, mean = self._moments(x)
        self._exact_statistics = mean, (var + EPSILON).rsqrt()
        self.mean, self.inv_std = (tensor.to(self._wide) for tensor in self._exact_statistics)
        if dy is not None and case.fusion:  # rounding decides which side of a kink these fall on
            z, reach = self._before_activation(x, residual), 1e-4 + 4 * torch.finfo(dtype).eps
            dy.masked_fill_(activations.near_kink(self.function, z, reach), 0)
        self.x = copies(x, self.slots)
        self.dy = [] if dy is None else copies(dy, self.slots)
        self.residual = [None] * self.slots if residual is None else copies(residual, self.slots)
        self.out = [torch.empty_like(x) for _ in range(self.slots)]

    def settings(self, case: Case) -> dict[str, Any]:
        """What our calls take beside the axis and the activation."""
        return {}

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.var_mean(x.double(), self.axes, correction=0)

    def _against_x(self, statistic: Tensor) -> Tensor:
        return statistic.view(self.spread)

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

    def _before_activation(self, x: Tensor, residual: Tensor | None) -> Tensor:
        gain = self._against_x(self.inv_std) * self.scale.view(self.spread)
        z = (x - self._against_x(self.mean)) * gain + self.bias.view(self.spread)
        return z if residual is None else z + residual

    def _solve(self) -> Reference:
        dy = self.dy[0] if self.dy else None
        return Reference(*self._exact_outputs(self.x[0], self.residual[0], dy))

    def _exact_outputs(
        self, x: Any, residual: Tensor | None, dy: Tensor | None
    ) -> Sequence[Tensor]:
        """In float64, for an x of any rank."""
        axes, spread = self.axes[: x.ndim - 1], self.spread[: x.ndim]
        scale, bias, mean, inv_std = (
            tensor.double().view(spread)
            for tensor in (self.scale, self.bias, *self._exact_statistics)
        )
        normal = (x - mean).mul_(inv_std)
        z = (normal * scale).add_(bias)
        if residual is not None:
            z += residual
        if dy is None:
            return self.function(z), *self._exact_statistics * self.training

        gated = activations.gradient(self.function, dy.double(), z)
        dscale = (gated * normal).sum(axes, keepdim=True)
        dbias = gated.sum(axes, keepdim=True)
        count = x.numel() // len(self.scale)
        dx = normal.mul_(-dscale / count).add_(gated).sub_(dbias / count).mul_(scale * inv_std)
        return dx, dscale.flatten(), dbias.flatten(), *[gated] * self.adds

    def _fresh_running(self) -> tuple[Tensor, Tensor]:
        return self.running[0].clone(), self.running[1].clone()

    # ---- Ours ----

    def _calls(self, case: Case) -> Calls:
        """Each slot's arguments, for this case or a baseline."""
        activation = activations.ours(case.activation, case.traced)
        calls = []
        for slot in range(self.slots):
            arrays: tuple[Tensor, ...] = (self.x[slot], self.scale, self.bias)
            options: dict[str, Any] = {"axis": 1, "activation": activation} | self.settings(case)
            residual: dict[str, Any] = {"residual": self.residual[slot]} if self.adds else {}
            if self.backward:
                forward = partial(getattr(ck, f"{self.name}_forward"), *arrays)
                mask = forward(**options | residual).mask if residual else None
                options |= {"mean": self.mean, "inv_std": self.inv_std}
                options |= residual if mask is None else {"mask": mask}
                arrays = (self.dy[slot], *arrays)
            elif case.groups:
                options |= residual
            else:
                names = ("running_mean", "running_var") if self.training else ("mean", "var")
                options |= dict(zip(names, self.running, strict=True)) | residual
            calls.append((arrays, options))
        return calls

    def _tensors_moved(self, calls: Calls) -> int:
        """Backward reads the residual again where no mask can serve."""
        return 2 + self.backward + self.adds + (self.backward and "residual" in calls[0][1])

    def ours(self, calls: Calls, instance: str | None, allocate: bool = False) -> Contender:
        function = getattr(ck, f"{self.name}_{self.case.operation}")

        def run(slot: int) -> Sequence[Any]:
            arrays, options = calls[slot]
            out = None if allocate else self.out[slot]
            result = function(*arrays, **options, out=out, instance=instance)
            if self.backward:
                return result.dx, result.dscale, result.dbias, *[result.dresidual] * self.adds
            return (result.y, result.mean, result.inv_std) if self.training else (result,)

        return run

    def floor(self, tensors_moved: int) -> Floor:
        if tensors_moved == 2:
            if self.setting.gpu:  # In a graph, `copy_` can be a fifth slower than a kernel.
                return Floor(lambda slot: (torch.neg(self.x[slot], out=self.out[slot]),))
            return Floor(lambda slot: (self.out[slot].copy_(self.x[slot]),))
        other: Sequence[Any] = self.dy or self.residual
        return Floor(
            lambda slot: (torch.add(self.x[slot], other[slot], out=self.out[slot]),),
            tensors_moved / 3,
        )

    # ---- Peers ----

    def _peer(
        self,
        forward: Callable[[Tensor], Sequence[Tensor]],
        backward: Callable[[Tensor, Tensor, Sequence[Tensor]], Sequence[Tensor]],
        fuses: bool = False,
    ) -> Contender:
        """Times only the case's pass, with the add and activation that would run beside it."""
        dtype, fused = self.x[0].dtype, bool(self.case.fusion)
        activate = activations.forward_kernels(self.function, self.x[0])
        if self.case.activation == "relu":
            activate = torch.relu_

        def forward_step(x: Tensor, residual: Tensor | None) -> Sequence[Tensor]:
            z, *saved = forward(x)
            if residual is not None:
                z += residual
            return activate(z) if fused else z, *(saved[:2] if self.training else ())

        def backward_step(dy: Tensor, x: Tensor, z: Tensor, y: Tensor) -> Sequence[Tensor]:
            if fused and fuses and not self.adds:  # a compiled network recomputes them from x
                z = self._before_activation(x, None).to(dtype)
                y = activate(z)
            gated = gate(dy, z, y)[0] if fused else dy
            return *backward(gated, x, saved), *[gated] * self.adds

        step: Callable[..., Sequence[Tensor]] = backward_step if self.backward else forward_step
        step = compiled(step) if fuses else step
        if not self.backward:
            return lambda slot: step(self.x[slot], self.residual[slot])
        gate: Any = activations.backward_kernels(self.function, self.x[0]) if fused else None
        z, *saved = forward(self.x[0])
        if self.residual[0] is not None:
            z += self.residual[0]
        zs, ys = (copies(t, self.slots) if fused else self.x for t in (z, self.function(z)))
        return lambda slot: step(self.dy[slot], self.x[slot], zs[slot], ys[slot])

    def pytorch(self, fuses: bool = False) -> Contender:
        """PyTorch's own kernels, called by name so that no vendor library stands in."""
        scale, bias, running = self.scale, self.bias, self._fresh_running()
        return self._peer(
            lambda x: torch.native_batch_norm(
                x, scale, bias, *running, self.training, _MOMENTUM, EPSILON
            ),
            lambda dy, x, saved: _aten.native_batch_norm_backward(
                dy, x, scale, *running, *saved, True, EPSILON, [True] * 3
            ),
            fuses,
        )

    def compiled(self) -> Contender:
        return self.pytorch(fuses=True)

    def cudnn(self) -> Contender | None:
        """cuDNN, or MIOpen on AMD, where PyTorch says that it is the one that ran."""
        scale, bias, running = self.scale, self.bias, self._fresh_running()

        def forward(x: Tensor) -> Any:
            return _aten._batch_norm_impl_index(
                x, scale, bias, *running, self.training, _MOMENTUM, EPSILON, True
            )

        def backward(dy: Tensor, x: Tensor, saved: Sequence[Tensor]) -> Any:
            mean, inv_std, reserve, _ = saved
            return _aten._batch_norm_impl_index_backward(
                library, x, dy, scale, *running, mean, inv_std, True, EPSILON, [True] * 3, reserve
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
            inv_std = 1 / np.sqrt(var + EPSILON)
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

    def peers(self) -> dict[str, Callable[[], Contender | None]]:
        return {
            "cudnn": self.cudnn,
            "pytorch": self.pytorch,
            "compile": self.compiled,
            "numpy": self.numpy,
        }

    def work(self) -> Work:
        calls = self._calls(self.case)
        arrays, options = calls[0]
        moved = self._tensors_moved(calls)

        def baseline(case: Case) -> Floor:
            others = self._calls(case)
            return Floor(self.ours(others, None), moved / self._tensors_moved(others))

        return Work(
            self.slots,
            self._solve(),
            self.floor(moved),
            ck.instances(f"{self.name}_{self.case.operation}", *arrays, **options),
            partial(self.ours, calls),
            allocating=None if self.setting.gpu else partial(self.ours, calls, allocate=True),
            baselines=baseline,
            peers=self.peers(),
        )

"""Batchnorm's launches on real tensors. A training step passes here twice a layer: keep it thin."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from .._activation import activation_of
from .._arrays.pytorch import DTYPE_NAMES, current_stream, device_of
from .._native import NativePlan, Operand, PlanCache, Problem, host_setting, plan_for
from ._checks import AnyActivation, check_call, mode_of, sum_dtype

# Of x, the weight, the bias and the residual.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_cache: "PlanCache[Kernels]" = PlanCache()


def memory_format_of(x: Tensor) -> torch.memory_format:
    """The layout that PyTorch's own batchnorm gives its result, which callers may `view`."""
    if x.is_contiguous():
        return torch.contiguous_format
    if x.dim() in _CHANNELS_LAST and x.is_contiguous(memory_format=_CHANNELS_LAST[x.dim()]):
        return _CHANNELS_LAST[x.dim()]
    return suggest_memory_format(x)


class Kernels:
    """The plans for calls that agree in all but their tensors' addresses and contents.

    Every full-size tensor is brought into one dense, aligned layout, as the fast tiles need.
    `statistics` is C means, C inverse deviations and, if synchronized, the count over all ranks.
    """

    traced = False

    def __init__(
        self,
        x: Tensor,
        per_channel: dict[str, Tensor | None],
        has_residual: bool,
        frozen: bool,
        activation: AnyActivation,
    ) -> None:
        self.frozen = frozen
        self.activation = activation_of(activation)
        self.is_empty = x.numel() == 0
        self._shape, self._dtype, self._device = x.shape, x.dtype, x.device
        self._gpu = x.device.index if x.is_cuda else None
        self.layout = memory_format_of(x)
        self._strides = torch.empty(x.shape, device="meta", memory_format=self.layout).stride()
        self._channels = x.shape[1] if x.dim() > 1 else 0
        self._sum_dtype = sum_dtype(x.dtype)
        self._row_bytes = self._channels * self._sum_dtype.itemsize
        self._has_residual = has_residual
        self._has_mask = has_residual and mode_of(self.activation) == "relu"
        self._mask_bytes = (x.numel() + 7) // 8
        self._given = {
            role: _operand(role, tensor.dtype, tensor.shape, tensor.stride())
            for role, tensor in per_channel.items()
            if tensor is not None
        }
        self._plans: dict[tuple[object, ...], NativePlan] = {}

    def forward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running: Sequence[Tensor],
        momentum: float,
        eps: float,
        for_backward: bool,
        partials: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Gives y, the statistics and the mask. `running` is previous, then next, statistics."""
        x = self._dense(x)
        y = self._like(x)
        addresses = [x.data_ptr(), y.data_ptr()]
        if weight is not None:
            addresses.append(weight.data_ptr())
        if bias is not None:
            addresses.append(bias.data_ptr())
        addresses += map(Tensor.data_ptr, running)
        if residual is not None:
            residual = self._dense(residual)
            addresses.append(residual.data_ptr())
        statistics = mask = None
        ranks = 0
        if partials is not None:
            ranks = partials.shape[0]
            addresses.append(partials.data_ptr())
        if for_backward:
            statistics = x.new_empty(2 * self._channels + (ranks > 0), dtype=self._sum_dtype)
            start = statistics.data_ptr()
            addresses += (start, start + self._row_bytes)
            if ranks:
                addresses.append(start + 2 * self._row_bytes)
            if self._has_mask:
                mask = x.new_empty(self._mask_bytes, dtype=torch.uint8)
                addresses.append(mask.data_ptr())
        key = ("forward", for_backward, ranks)
        plan = self._plans.get(key) or self._plan(key, self._forward_problem(for_backward, ranks))
        self._run(plan, addresses, (eps, momentum), x)
        return y, statistics, mask

    def backward(
        self,
        dy: Tensor,
        saved: Sequence[Any],
        wants_dx: bool,
        wants_sums: bool,
        totals: Tensor | None = None,
    ) -> Gradients:
        """`saved` is x, the weight, the bias, the statistics and the mask."""
        _, weight, bias, statistics, mask = saved
        x, dy = self._dense(saved[0]), self._dense(dy)
        addresses = self._backward_inputs(dy, x, saved)
        dx = dweight = dbias = dresidual = None
        if totals is not None:
            start = totals.data_ptr()
            count = statistics.data_ptr() + 2 * self._row_bytes
            addresses += (start, start + self._row_bytes, count)
        if wants_dx:
            dx = self._like(x)
            addresses.append(dx.data_ptr())
            if mask is not None:
                dresidual = self._like(x)
                addresses.append(dresidual.data_ptr())
        if wants_sums:
            if weight is not None:
                dweight = torch.empty_like(weight)
                addresses.append(dweight.data_ptr())
            if bias is not None:
                dbias = torch.empty_like(bias)
                addresses.append(dbias.data_ptr())
        key = (mask is not None, totals is not None, wants_dx, wants_sums)
        plan = self._plans.get(key) or self._plan(key, self._backward_problem(*key))
        self._run(plan, addresses, (), x)
        return dx, dweight, dbias, dresidual

    def moments(self, x: Tensor) -> Tensor:
        """This rank's row of the partials: C means, C variances and the count."""
        x = self._dense(x)
        row = x.new_full(
            (2 * self._channels + 1,), x.numel() // self._channels, dtype=self._sum_dtype
        )
        key = ("moments",)
        plan = self._plans.get(key) or self._plan(key, self._moments_problem())
        self._run(plan, [x.data_ptr(), row.data_ptr(), row.data_ptr() + self._row_bytes], (), x)
        return row

    def sums(self, dy: Tensor, saved: Sequence[Any]) -> Tensor:
        """This rank's dscale and dbias, as the rows of one tensor, for one collective."""
        x, dy = self._dense(saved[0]), self._dense(dy)
        sums = x.new_empty((2, self._channels), dtype=self._sum_dtype)
        addresses = self._backward_inputs(dy, x, saved)
        addresses += (sums.data_ptr(), sums.data_ptr() + self._row_bytes)
        key = ("sums", saved[4] is not None)
        plan = self._plans.get(key) or self._plan(key, self._sums_problem(key[1]))
        self._run(plan, addresses, (), x)
        return sums

    def _backward_inputs(self, dy: Tensor, x: Tensor, saved: Sequence[Any]) -> list[int]:
        _, weight, bias, statistics, mask = saved
        start = statistics.data_ptr()
        addresses = [x.data_ptr(), dy.data_ptr(), start, start + self._row_bytes]
        if weight is not None:
            addresses.append(weight.data_ptr())
        if bias is not None:
            addresses.append(bias.data_ptr())
        if mask is not None:
            addresses.append(mask.data_ptr())
        return addresses

    def _dense(self, tensor: Tensor) -> Tensor:
        strides = tensor.stride()
        if not tensor.data_ptr() & 15 and (
            strides == self._strides
            or all(
                size == 1 or stride == wanted
                for size, stride, wanted in zip(self._shape, strides, self._strides, strict=True)
            )
        ):
            return tensor
        return self._like(tensor).copy_(tensor)

    def _like(self, x: Tensor) -> Tensor:
        if x.stride() == self._strides and not self.is_empty:
            return torch.empty_like(x)  # the quickest allocation to call
        return x.new_empty_strided(self._shape, self._strides)

    def _run(
        self, plan: NativePlan, addresses: list[int], scalars: tuple[float, ...], x: Tensor
    ) -> None:
        if self._gpu is None:
            plan.run(addresses, scalars, 0, 0)
        elif plan.workspace_size:
            # The allocator reuses this only in stream order, so it may go once the work is queued.
            workspace = x.new_empty(plan.workspace_size, dtype=torch.uint8)
            plan.run(addresses, scalars, workspace.data_ptr(), current_stream(self._gpu))
        else:
            plan.run(addresses, scalars, 0, current_stream(self._gpu))

    # Each problem lists its operands in the order of the addresses above.

    def _plan(self, key: tuple[object, ...], problem: Problem) -> NativePlan:
        plan = self._plans[key] = plan_for(device_of(self._device), problem)
        return plan

    def _forward_problem(self, for_backward: bool, ranks: int) -> Problem:
        operands = [*self._full("x", "y"), *self._given.values()]
        if not self.frozen:
            for role in ("running_mean", "running_var"):
                if given := self._given.get(role):
                    operands.append(given._replace(role=f"next_{role}"))
        if self._has_residual:
            operands += self._full("residual")
        if ranks:
            width = 2 * self._channels + 1
            operands.append(_operand("partials", self._sum_dtype, (ranks, width), (width, 1)))
        if for_backward:
            operands += self._rows("mean", "inv_std")
            operands += [self._count()] * (ranks > 0) + [self._mask()] * self._has_mask
        return self._problem("batchnorm_forward", operands)

    def _backward_problem(self, mask: bool, totals: bool, dx: bool, sums: bool) -> Problem:
        operands = self._backward_operands(mask)
        if totals:
            operands += [*self._rows("total_dscale", "total_dbias"), self._count()]
        if dx:
            operands += self._full("dx", "dresidual") if mask else self._full("dx")
        if sums:
            for role in ("scale", "bias"):
                if given := self._given.get(role):
                    (row,) = self._rows(f"d{role}")
                    same = given.dtype == row.dtype
                    operands.append(row if same else self._row(row.role, self._dtype))
        return self._problem("batchnorm_backward", operands)

    def _sums_problem(self, mask: bool) -> Problem:
        operands = self._backward_operands(mask) + self._rows("dscale", "dbias")
        return self._problem("batchnorm_backward", operands)

    def _moments_problem(self) -> Problem:
        operands = self._full("x") + self._rows("mean", "var")
        return Problem("moments", tuple(operands), axes=(0, *range(2, len(self._shape))))

    def _backward_operands(self, mask: bool) -> list[Operand]:
        affine = [self._given[role] for role in ("scale", "bias") if role in self._given]
        operands = self._full("x", "dy") + self._rows("mean", "inv_std") + affine
        return operands + [self._mask()] * mask

    def _problem(self, operation: str, operands: list[Operand]) -> Problem:
        options = (("use_global_stats", int(self.frozen)),)
        return Problem(
            operation, tuple(operands), axes=(1,), options=options, activation=self.activation
        )

    def _full(self, *roles: str) -> list[Operand]:
        return [_operand(role, self._dtype, self._shape, self._strides) for role in roles]

    def _rows(self, *roles: str) -> list[Operand]:
        return [self._row(role, self._sum_dtype) for role in roles]

    def _row(self, role: str, dtype: torch.dtype) -> Operand:
        return _operand(role, dtype, (self._channels,), (1,))

    def _count(self) -> Operand:
        return _operand("total_count", self._sum_dtype, (1,), (1,))

    def _mask(self) -> Operand:
        return _operand("mask", torch.uint8, (self._mask_bytes,), (1,))


def _operand(
    role: str, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> Operand:
    byte_strides = tuple(stride * dtype.itemsize for stride in strides)
    return Operand(role, DTYPE_NAMES[dtype], tuple(shape), byte_strides)


def kernels_for(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    frozen: bool,
    activation: AnyActivation,
    synchronized: bool,
    checked: bool = False,
) -> Kernels:
    """The key holds all that the checks read, so a call that was accepted once skips them."""
    key = (
        (x.shape, x.stride(), x.dtype, x.device),
        weight is None or (weight.shape, weight.stride(), weight.dtype, weight.device),
        bias is None or (bias.shape, bias.stride(), bias.dtype, bias.device),
        residual is None or (residual.shape, residual.dtype, residual.device),
        mean is None or (mean.shape, mean.stride(), mean.dtype, mean.device),
        var is None or (var.shape, var.stride(), var.dtype, var.device),
        frozen,
        activation,
        synchronized,
        checked,
        host_setting(),
    )
    kernels = _cache.get(key)
    tracks_gradient = (mean is not None and mean.requires_grad) or (
        var is not None and var.requires_grad
    )
    if (kernels is None or tracks_gradient) and not checked:
        check_call(x, weight, bias, residual, mean, var, frozen, activation, synchronized)
    if kernels is None:
        per_channel = {"scale": weight, "bias": bias, "running_mean": mean, "running_var": var}
        kernels = Kernels(x, per_channel, residual is not None, frozen, activation)
        _cache.put(key, kernels)
    return kernels

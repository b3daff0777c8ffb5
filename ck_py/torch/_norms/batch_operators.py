"""Batchnorm's operators. Forward returns the next running statistics, since it may write none.

Exported programs hold these schemas, in which backward's `mask` is any gate.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, empty_like
from torch.library import custom_op

from .._activations import AnyActivation
from .._checks import sum_dtype
from .batch import BatchNorm, moments, sums
from .kernels import kernels_for
from .operators import (
    Four,
    activation_spelt,
    differentiate,
    fake_backward,
    fake_forward,
    remember,
    run_backward,
    run_forward,
)
from .shortcut import quick_operator


class _Pure(BatchNorm):
    roles = (*BatchNorm.roles, "next_running_mean", "next_running_var")

    def __init__(
        self, eps: float, activation: AnyActivation, frozen: bool, group: str | None
    ) -> None:
        super().__init__(eps, activation, frozen, group)
        self.written = ()


def _next_running(mean: Tensor | None, var: Tensor | None, frozen: bool) -> list[Tensor]:
    if frozen or mean is None or var is None:
        return []
    return [empty_like(mean.contiguous()), empty_like(var.contiguous())]


@quick_operator("ck_py::batch_norm_forward", lambda given: given[:7] + given[15:])
def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    partials: Tensor | None,
    group: str | None,
    frozen: bool,
    momentum: float,
    eps: float,
    mode: str,
    alpha: float | None,
    beta: float | None,
    gamma: float | None,
    valid: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gives y, the statistics, the mask, and the next running mean and variance."""
    mean = None if running_mean is None else running_mean.contiguous()
    var = None if running_var is None else running_var.contiguous()
    settings = (_Pure, eps, activation_spelt(mode, alpha, beta, gamma), frozen, group)
    updated = _next_running(mean, var, frozen)
    tensors = (x, weight, bias, residual, mean, var, valid, None, partials, *updated)
    next_mean, next_var = updated or (x.new_empty(0), x.new_empty(0))
    return *run_forward(settings, tensors, momentum), next_mean, next_var


def _norm_of(arguments: Sequence[Any]) -> BatchNorm:
    group, frozen, _, eps, *spelling = arguments[7:15]
    return BatchNorm(eps, activation_spelt(*spelling), frozen, group)


@_forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    norm, (x, _, _, residual, mean, var, partials) = _norm_of(arguments), arguments[:7]
    updated = _next_running(mean, var, norm.frozen) or (x.new_empty(0), x.new_empty(0))
    return *fake_forward(norm, x, residual, *["partials"] * (partials is not None)), *updated


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    remember(ctx, _norm_of(inputs), (*inputs[:6], inputs[15]), output)


_forward.register_autograd(differentiate, setup_context=_remember)


@quick_operator("ck_py::batch_norm_backward", lambda given: given[:7] + given[14:])
def _backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    mask: Tensor | None,
    totals: Tensor | None,
    wants_dx: bool,
    wants_sums: bool,
    frozen: bool,
    mode: str,
    alpha: float | None,
    beta: float | None,
    gamma: float | None,
    valid: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    settings = (BatchNorm, 0.0, activation_spelt(mode, alpha, beta, gamma), frozen, None)
    tensors: tuple[Any, ...] = (dy, totals, x, weight, bias, statistics, mask)
    tensors += () if valid is None else (valid,)
    return run_backward(settings, tensors, wants_dx, wants_sums)


@_backward.register_fake
def _(dy: Tensor, *arguments: Any) -> Four:
    norm = BatchNorm(0.0, None, False, None)
    return fake_backward(norm, (dy, None, *arguments[:5]), *arguments[6:8])


@custom_op("ck_py::batch_norm_moments", mutates_args=())
def _moments(x: Tensor, valid: Tensor | None = None) -> Tensor:
    return moments(kernels_for((BatchNorm, 0.0, None, False, None), (x,)), x, valid)


@_moments.register_fake
def _(x: Tensor, valid: Tensor | None = None) -> Tensor:
    return x.new_empty(2 * x.shape[1] + 1, dtype=sum_dtype(x.dtype))


@custom_op(
    "ck_py::batch_norm_sums",
    mutates_args=(),
    # PyTorch 2.6 cannot infer it.
    schema="(Tensor dy, Tensor?[] saved, str mode, float? alpha, float? beta, float? gamma) "
    "-> Tensor",
)
def _sums(
    dy: Tensor,
    saved: Sequence[Tensor | None],
    mode: str,
    alpha: float | None,
    beta: float | None,
    gamma: float | None,
) -> Tensor:
    settings = (BatchNorm, 0.0, activation_spelt(mode, alpha, beta, gamma), False, None)
    found: Tensor = sums(kernels_for(settings, saved[:3]), (dy, None, *saved))
    return found


@_sums.register_fake
def _(dy: Tensor, *_: Any) -> Tensor:
    return dy.new_empty((2, dy.shape[1]), dtype=sum_dtype(dy.dtype))

"""The norms as `torch.library` operators, for whatever traces PyTorch: compile, export, modes.

Operators with a gradient may neither write their arguments nor return None, so an absent result is
an empty tensor. Exported programs hold these schemas. `norm` is a `Norm`'s name, and `mode` may be
a user's function as text.
"""

import typing
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ... import Activation, Elementwise
from .._checks import sum_dtype
from .autograd import gradients
from .group import GroupNorm, InstanceNorm
from .kernels import checked_kernels, kernels_for, known_kernels
from .layer import LayerNorm, RMSNorm
from .norm import Norm, Settings, Tensors
from .shortcut import quick_operator
from .traced import Operators, gradients_given

_Integers = typing.Sequence[int]  # the one spelling from which PyTorch 2.6 infers a schema
Three = tuple[Tensor, Tensor, Tensor]
Four = tuple[Tensor, Tensor, Tensor, Tensor]

_NORMS = {kind.name: kind for kind in (GroupNorm, InstanceNorm, LayerNorm, RMSNorm)}


@lru_cache(maxsize=256)
def activation_spelt(
    mode: str, alpha: float | None, beta: float | None, gamma: float | None
) -> Activation | Elementwise | str | None:
    if "/" in mode:  # as in no built-in mode
        return Elementwise.parse(mode)
    if alpha is None and beta is None and gamma is None:  # a name is quicker to look up
        return None if mode == "identity" else mode
    return Activation(mode, alpha=alpha, beta=beta, gamma=gamma)


def run_forward(settings: Settings, tensors: Tensors, momentum: float = 0.0) -> Three:
    """Gives y, the statistics, and the mask or the sum."""
    kernels = known_kernels(settings, tensors) or checked_kernels(settings, tensors)
    y, x, _, _, statistics, gate = kernels.forward(tensors, momentum)[:6]
    if x is not tensors[0]:
        return y, statistics, x
    is_mask = gate is not None and gate is not tensors[3]
    return y, statistics, gate if is_mask else x.new_empty(0, dtype=torch.uint8)


def fake_forward(norm: Norm, x: Tensor, residual: Tensor | None, *roles: str) -> Three:
    statistics = x.new_empty(norm.statistics_length(x.shape, roles), dtype=sum_dtype(x.dtype))
    if residual is not None and norm.adds_first:
        return norm.empty_like(x), statistics, norm.empty_like(x)
    size = (x.numel() + 7) // 8 if residual is not None and norm.gate == "mask" else 0
    return norm.empty_like(x), statistics, x.new_empty(size, dtype=torch.uint8)


def run_backward(settings: Settings, tensors: Tensors, wants_dx: bool, wants_sums: bool) -> Four:
    found = kernels_for(settings, tensors[2:5]).backward(tensors, wants_dx, wants_sums)
    dx, dweight, dbias, dresidual = [tensors[2].new_empty(0) if t is None else t for t in found]
    return dx, dweight, dbias, dresidual


def fake_backward(norm: Norm, tensors: Tensors, wants_dx: bool, wants_sums: bool) -> Four:
    x, weight, bias = tensors[2:5]
    dx, dweight, dbias, dresidual = gradients_given(tensors, wants_dx, wants_sums)
    return (
        norm.empty_like(x) if dx else x.new_empty(0),
        weight.new_empty(weight.shape) if dweight else x.new_empty(0),
        bias.new_empty(bias.shape) if dbias else x.new_empty(0),
        norm.empty_like(x) if dresidual else x.new_empty(0),
    )


def remember(ctx: Any, norm: Norm, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
    ctx.steps = Operators(norm)
    ctx.save_for_backward(*ctx.steps.results(tensors, outputs)[1:])
    ctx.has_sum = norm.adds_first and tensors[3] is not None
    ctx.mark_non_differentiable(*outputs[1 : 2 if ctx.has_sum else None])


def differentiate(ctx: Any, dy: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
    found = gradients(ctx, dy, others[1] if ctx.has_sum else None)
    return found + (None,) * (len(ctx.needs_input_grad) - len(found))


def _settings(eps: float, norm: str, setting: Sequence[int], *spelling: Any) -> Settings:
    return _NORMS[norm], eps, activation_spelt(*spelling), tuple(setting)


def _norm(*options: Any) -> Norm:
    kind, *arguments = _settings(*options)
    norm: Norm = kind(*arguments)
    return norm


@quick_operator("ck_py::norm_forward", lambda given: given[:4])
def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    norm: str,
    setting: _Integers,
    mode: str,
    alpha: float | None,
    beta: float | None,
    gamma: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    settings = _settings(eps, norm, setting, mode, alpha, beta, gamma)
    return run_forward(settings, (x, weight, bias, residual))


@_forward.register_fake
def _(*arguments: Any) -> Three:
    return fake_forward(_norm(*arguments[4:]), arguments[0], arguments[3])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    remember(ctx, _norm(*inputs[4:]), inputs[:4], output)


_forward.register_autograd(differentiate, setup_context=_remember)


@quick_operator("ck_py::norm_backward", lambda given: given[:7])
def _backward(
    dy: Tensor,
    dsum: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    gate: Tensor | None,
    wants_dx: bool,
    wants_sums: bool,
    norm: str,
    setting: _Integers,
    mode: str,
    alpha: float | None,
    beta: float | None,
    gamma: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    settings = _settings(0.0, norm, setting, mode, alpha, beta, gamma)
    tensors = (dy, dsum, x, weight, bias, statistics, gate)
    return run_backward(settings, tensors, wants_dx, wants_sums)


@_backward.register_fake
def _(*arguments: Any) -> Four:
    return fake_backward(_norm(0.0, *arguments[9:]), arguments[:7], *arguments[7:9])

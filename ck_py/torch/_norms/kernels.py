"""A norm's launches on real tensors, and the calls that are known to need no checks."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._binding.plan import PlanCache
from ..._settings import host_setting
from .._checks import TensorMismatch, sum_dtype
from .._private import is_traced
from .known import Known
from .launch import Launch, launch_of
from .norm import Gradients, Layout, Norm, Results, Settings, Tensors
from .traced import Operators

_by_layout: "PlanCache[Kernels]" = PlanCache()
_checked: "Known[Kernels]" = Known()
_trusted: "Known[Kernels]" = Known()
# Those of an earlier call that was like this one, and so was neither refused nor traced.
known_kernels = _checked.find


class Kernels:
    """The launches for calls that agree in all but their tensors' addresses and contents."""

    traced = False

    def __init__(self, norm: Norm, tensors: Tensors) -> None:
        x = tensors[0]
        self.norm = norm
        self.strides: Sequence[int] = norm.empty_like(x, "meta").stride()
        self._full = Layout(tuple(x.shape), tuple(self.strides), x.dtype)
        self._kinds = _kinds(tensors[:3])
        self._launches: dict[Any, Launch] = {}
        self._backwards: Known[Launch] = Known()

    # At its first call, each of these two puts its launch in its own place.

    def forward(self, tensors: Tensors, momentum: float) -> Results:
        launch = vars(self)["forward"] = self._forward_launch(tensors, for_backward=True)
        return launch(tensors, momentum)

    def infer(self, tensors: Tensors, momentum: float) -> Results:
        launch = vars(self)["infer"] = self._forward_launch(tensors, for_backward=False)
        return launch(tensors, momentum)

    def _forward_launch(self, tensors: Tensors, for_backward: bool) -> Launch:
        norm, full = self.norm, self._full
        given = [*zip(norm.roles, tensors, strict=False)]
        roles = [role for role, tensor in given if tensor is not None]
        gate = norm.gate if "residual" in roles else None
        made = {"y": full}
        if "pre_add" in roles:
            made["x_sum"] = full
        if for_backward or "var" in norm.statistics:
            made["statistics"] = self.sums_layout(norm.statistics_length(full.shape, roles))
        if for_backward and gate == "mask":
            made["mask"] = Layout.dense(((tensors[0].numel() + 7) // 8,), torch.uint8)
        x = "x_sum" if "x_sum" in made else "x"
        results = ("y", x, "scale", "bias", "statistics", gate, *{"valid"}.intersection(roles))
        launch = launch_of(norm, "forward", full, given, made, results)

        def launch_and_track(tensors: Tensors, momentum: float) -> Results:
            results = launch(tensors, momentum)
            norm.track(tensors, results[4], momentum)
            return results

        return launch_and_track if norm.tracks else launch

    def backward(self, tensors: Tensors, wants_dx: bool, wants_sums: bool) -> Gradients:
        for is_like, launch in self._backwards.get((wants_dx, wants_sums), ()):
            if is_like(tensors):
                return launch(tensors)
        if is_traced(*tensors[:2]):  # though forward was not
            return Operators(self.norm, self.strides).backward(tensors, wants_dx, wants_sums)
        _, _, _, weight, bias, _, gate = tensors[:7]
        made = {"dx": self._full} if wants_dx else {}
        if wants_dx and gate is not None:
            made["dresidual"] = self._full
        for role, parameter in (("dscale", weight), ("dbias", bias)):
            if wants_sums and parameter is not None:
                made[role] = Layout.dense(parameter.shape, parameter.dtype)
        launch = self.backward_launch(tensors, made, ("dx", "dscale", "dbias", "dresidual"))
        self._backwards.note_under((wants_dx, wants_sums), tensors, launch)
        return launch(tensors)

    def backward_launch(
        self, tensors: Tensors, made: Mapping[str, Layout], results: Collection[str]
    ) -> Launch:
        if _kinds(tensors[2:5]) != self._kinds or tensors[5].dtype != sum_dtype(self._full.dtype):
            raise TensorMismatch(
                "a tensor that a norm saved has changed its dtype or device since forward; move or "
                "cast a model only between training steps"
            )
        norm = self.norm
        roles = ("dy", norm.gradient_role, "x", "scale", "bias", "statistics", norm.gate or "")
        given = [*zip((*roles, "valid"), tensors, strict=False)]
        return self.launch("backward", given, made, results)

    def launch(
        self,
        step: str,
        given: Sequence[tuple[str, Tensor | None]],
        made: Mapping[str, Layout],
        results: Collection[str],
    ) -> Launch:
        key = (step, *_layouts([tensor for _, tensor in given]), *made)
        if key not in self._launches:
            self._launches[key] = launch_of(self.norm, step, self._full, given, made, results)
        return self._launches[key]

    def sums_layout(self, *shape: int) -> Layout:
        return Layout.dense(shape, sum_dtype(self._full.dtype))


def _kinds(tensors: Tensors) -> list[object]:
    return [tensor is None or (tensor.dtype, tensor.device) for tensor in tensors]


def _layouts(tensors: Tensors) -> list[object]:
    return [tensor is None or (tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def kernels_for(settings: Settings, tensors: Tensors) -> Kernels:
    """For a call that needs no checks."""
    if (kernels := _trusted.find(settings, tensors)) is None:
        kernels = _shared_kernels(settings, tensors)
        _trusted.note(settings, tensors, kernels)
    return kernels


def _shared_kernels(settings: Settings, tensors: Tensors) -> Kernels:
    key = (settings, *_layouts(tensors), tensors[0].device, host_setting())
    return _by_layout.get(key) or _by_layout.put(key, Kernels(settings[0](*settings[1:]), tensors))


def checked_kernels(settings: Settings, tensors: Tensors) -> Kernels:
    """It also makes the call a known one."""
    settings[0](*settings[1:]).check(*tensors)
    kernels, x = _shared_kernels(settings, tensors), tensors[0]
    # Whether statistics may require a gradient depends on the grad mode, which no guard sees.
    is_unusual = x.numel() == 0 or any(t is not None and t.requires_grad for t in tensors[4:])
    if not (is_unusual or is_traced(*tensors)):
        _checked.note(settings, tensors, kernels)
    return kernels

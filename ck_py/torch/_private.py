"""Every private name of PyTorch that this package relies on, each behind a name of our own.

Allocation, streams and the check of tensors' layouts are shared with plain calls, and so are in
`ck_py._arrays.pytorch`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, _prims_common, distributed, nn
from torch._library import custom_ops
from torch.autograd import forward_ad
from torch.nn.modules import batchnorm, conv, instancenorm
from torch.nn.modules import module as hooks

BatchNorm = batchnorm._BatchNorm
InstanceNorm = instancenorm._InstanceNorm
LazyNorm = batchnorm._LazyNormBase
Convolution = conv._ConvNd
Operator = custom_ops.CustomOpDef

TORCH_FUNCTIONS = torch._C._VariableFunctions
suggest_memory_format = _prims_common.suggest_memory_format
# Its public twin first asks whether it has one tensor or several.
mark_written = torch._C._increment_version

REPLICATE = "_replicate_for_data_parallel"

_PLAIN_TYPES = (Tensor, nn.Parameter)


def is_recorded() -> bool:
    """Whether a graph is being built, which must hold operators with gradients of their own."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_exporting() -> bool:
    """Whether the graph being built is for TorchScript or ONNX, which run without ck_py."""
    if torch.compiler.is_compiling():
        return torch.onnx.is_in_onnx_export()
    return torch._C._is_tracing()


def is_transformed() -> bool:
    """Whether this is inside `torch.func`."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def is_traced(*tensors: Any) -> bool:
    """Whether an address may mean nothing, or something would miss a launch made behind it."""
    if is_recorded() or torch._C._len_torch_dispatch_stack() > 0:
        return True
    return not all(x is None or _is_plain(x) for x in tensors)


def _is_plain(x: Tensor) -> bool:
    return type(x) in _PLAIN_TYPES and not (
        x.is_meta
        or x.is_neg()
        or x._is_zerotensor()
        or torch._C._functorch.is_legacy_batchedtensor(x)  # dy, in a vectorized Jacobian
    )


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def version_of(x: Tensor) -> int | None:
    """How often it has been written in place, where that is counted."""
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply`, less the microseconds spent on functorch, and on finding its backward."""
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def intercept(operator: Operator, call: Callable[..., Any]) -> None:
    """Python's calls of the operator become `call(dispatch, arguments, options)`, where `dispatch`
    is what they called before."""
    dispatch = operator._opoverload._op

    class Intercepted:
        def __call__(self, /, *arguments: Any, **options: Any) -> Any:
            return call(dispatch, arguments, options)

        def __hash__(self) -> int:  # In some versions this is the operator's.
            return hash(dispatch)

    operator._opoverload._op = Intercepted()


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own dict: it keeps repeated and absent children, and writing it runs no hook."""
    return module._modules


def is_registered(module: nn.Module, name: str) -> bool:
    return name in module._modules or name in module._parameters or name in module._buffers


def is_ready(module: nn.Module, seen: set[int]) -> bool:
    """Whether a module that is being unpickled, and all below it, have their state."""
    seen.add(id(module))
    return "_modules" in vars(module) and all(
        child is None or id(child) in seen or is_ready(child, seen)
        for child in module._modules.values()
    )


def has_own_arithmetic(layer: nn.Module) -> bool:
    """Whether it is an instance norm that has replaced a step of PyTorch's forward."""
    return isinstance(layer, InstanceNorm) and not (
        type(layer)._apply_instance_norm is InstanceNorm._apply_instance_norm
        and type(layer)._handle_no_batch_input is InstanceNorm._handle_no_batch_input
    )


def is_unbatched(layer: Any, x: Tensor) -> bool:
    """Of an instance norm's input, whose rank this also checks."""
    layer._check_input_dim(x)
    return bool(x.dim() == layer._get_no_batch_dim())


def _rms_eps_follows_sums() -> bool:
    x = torch.full((1,), 1e-3, dtype=torch.float16, device="cpu")
    return bool(nn.functional.rms_norm(x, [1]) > 0.5)


# Older versions take the epsilon of the data's type, and newer ones that of its sums.
_NARROW_EPS = {} if _rms_eps_follows_sums() else {torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}


def default_rms_eps(x: Any) -> float:
    dtype: Any = getattr(x, "dtype", None)
    return 2.0**-52 if dtype == torch.float64 else _NARROW_EPS.get(dtype, 2.0**-23)


def parameters_of(layer: Any) -> tuple[Any, Any]:
    """A norm's weight and bias."""
    try:
        parameters = layer._parameters
        return parameters["weight"], parameters["bias"]
    except KeyError:
        return layer.weight, layer.bias


def weight_of(layer: Any) -> Any:
    try:
        return layer._parameters["weight"]
    except KeyError:
        return layer.weight


def tensors_of(layer: Any) -> tuple[Any, Any, Any, Any, Any]:
    """A norm's weight, bias, running mean and variance, and count of batches."""
    try:  # Module.__getattr__ would take a microsecond for each of these
        parameters, buffers = layer._parameters, layer._buffers
        weight, bias = parameters["weight"], parameters["bias"]
        mean, var = buffers["running_mean"], buffers["running_var"]
        return weight, bias, mean, var, buffers["num_batches_tracked"]
    except KeyError:  # pruned, parametrized, sharded or replicated
        mean, var = layer.running_mean, layer.running_var
        return layer.weight, layer.bias, mean, var, layer.num_batches_tracked


def buffers_of(layer: Any) -> tuple[Any, Any, Any, Any]:
    """A frozen batchnorm's weight, bias, mean and variance."""
    try:
        buffers = layer._buffers
        return buffers["weight"], buffers["bias"], buffers["running_mean"], buffers["running_var"]
    except KeyError:
        return layer.weight, layer.bias, layer.running_mean, layer.running_var


def is_plainly_called(module: nn.Module) -> bool:
    """Whether calling the module would run its forward and nothing else."""
    return type(module).__call__ is nn.Module.__call__ and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or module._compiled_call_impl is not None
    )


def group_named(name: str) -> Any:
    return distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


def all_gather(row: Tensor, ranks: int, group: str, traced: bool) -> Tensor:
    if traced:
        functional = torch.ops._c10d_functional
        rows: Tensor = functional.wait_tensor(functional.all_gather_into_tensor(row, ranks, group))
    else:
        rows = row.new_empty(ranks * row.numel())
        group_named(group)._allgather_base(rows, row).wait()
    return rows


def traced_all_reduce(values: Tensor, group: str) -> Tensor:
    functional = torch.ops._c10d_functional
    summed: Tensor = functional.wait_tensor(functional.all_reduce(values, "sum", group))
    return summed

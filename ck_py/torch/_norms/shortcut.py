"""Operators that compiled code calls at every step.

There the dispatcher finds nothing to do, and takes longer over that than the call does.
"""

from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled
from torch.library import custom_op
from torch.overrides import has_torch_function

from .._private import Operator, intercept, is_traced
from .known import Known
from .norm import Tensors


def quick_operator(
    name: str, tensors_among: Callable[[tuple[Any, ...]], Tensors]
) -> Callable[[Callable[..., Any]], Operator]:
    """`custom_op`, but plain tensors that need no gradient go straight to the function."""
    plain = Known[bool]()

    def is_plain(tensors: Tensors) -> bool:
        if not tensors or has_torch_function(tensors):
            return False
        if plain.find((), tensors):
            return True
        if tensors[0] is None or is_traced(*tensors):
            return False
        plain.note((), tensors, True)
        return True

    def define(function: Callable[..., Any]) -> Operator:
        def call(dispatch: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
            # Inductor gives `valid` by name.
            tensors = (*tensors_among(arguments), *options.values())
            is_direct = not is_grad_enabled() and is_plain(tensors)
            return (function if is_direct else dispatch)(*arguments, **options)

        operator = custom_op(name, function, mutates_args=())
        intercept(operator, call)
        return operator

    return define

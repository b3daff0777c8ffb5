"""Runs a call: finds its cached plan, allocates its outputs, and launches it."""

import re
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from ._arrays import INSPECTORS, NeedsConversionError, UnusableError, adapted, stream_for
from ._call import Call, Operation
from ._devices import HOST, Device
from ._errors import ArgumentError
from ._layout import alignment_of
from ._native import NativePlan, PlanCache, plan_for
from ._problem import Problem
from ._settings import host_setting

_DESCRIBE_ONLY = object()


class _DescribedError(Exception):
    """Carries a call's problem out to `describe_call`, before anything is allocated or run."""


class _Prepared:
    """Everything about a call that its signature decides."""

    def __init__(self, operation: Operation, call: Call, plan: NativePlan) -> None:
        self.operation = operation
        self.plan = plan
        self.adapter = call.adapter
        self.device = call.x.device
        self.on_host = self.device == HOST
        self.written = call.written
        self.argument_names = call.argument_names
        self.allocators = call.allocators
        self.operand_addresses = itemgetter(*call.slots)
        # `run` ends its arrays with a None. Picking that last keeps a single result in a tuple.
        self.results = itemgetter(*(-1 if slot is None else slot for slot in call.results), -1)
        self.allocate_workspace = None
        if plan.workspace_size and not self.on_host:
            size = (plan.workspace_size,)
            self.allocate_workspace = call.adapter.allocator(self.device, "u8", size, (1,))

    def run(self, arrays: Sequence[Any], addresses: list[int], scalars: Sequence[Any]) -> Any:
        for slot, owner in self.written:
            if not owner.is_writable(arrays[slot]):
                name = self.operation.arrays[slot]
                raise ArgumentError(f"{name} is read-only; it must be writable")
        adapter, plan = self.adapter, self.plan
        outputs = [allocate() for allocate in self.allocators]
        addresses += map(adapter.address, outputs)
        workspace = self.allocate_workspace() if self.allocate_workspace else None
        if plan.poisons:
            for array in outputs if workspace is None else (*outputs, workspace):
                adapter.poison(array)
        try:
            plan.run(
                self.operand_addresses(addresses),
                scalars,
                0 if workspace is None else adapter.address(workspace),
                0 if self.on_host else adapter.current_stream(self.device.ordinal),
            )
        except ArgumentError as error:
            raise _reworded(error, self.argument_names) from None
        except (TypeError, ValueError, OverflowError, RuntimeError):
            require_numbers(self.operation.scalars, scalars)
            raise
        if workspace is not None:
            adapter.retire_workspace(workspace, self.device.ordinal)
        for slot, owner in self.written:
            owner.mark_written(arrays[slot])
        return self.results((*arrays, *outputs, None))


_prepared: PlanCache[_Prepared] = PlanCache()


def execute(
    operation: Operation,
    arrays: Sequence[Any],
    settings: tuple[Hashable, ...],
    scalars: Sequence[Any],
    instance: object,
    stream: Any,
) -> Any:
    """Returns the results in the order that the operation declares them, and then a None."""
    signature: list[Hashable] = [operation, settings, instance, host_setting()]
    addresses = []
    try:
        for array in arrays:
            if array is None:
                signature.append(None)
                addresses.append(0)
            else:
                layout, address = INSPECTORS[type(array)](array)
                signature.append(layout)
                addresses.append(address)
        bits = 16
        for address in addresses[: operation.full_size]:
            bits |= address
        signature.append(bits & -bits)
        key = tuple(signature)
        try:
            prepared = _prepared.get(key)
        except TypeError:  # Describing the call names the argument that cannot be hashed.
            prepared = None
        if prepared is None:
            prepared = _prepare(operation, arrays, settings, instance, alignment_of(bits))
            _prepared.put(key, prepared)
    except UnusableError as error:
        raise ArgumentError(f"{operation.arrays[len(addresses)]} {error}") from None
    except NeedsConversionError:
        prepared = None
    if prepared is None:
        return _execute_converted(operation, arrays, settings, scalars, instance, stream)
    if stream is None or prepared.on_host:
        return prepared.run(arrays, addresses, scalars)
    with prepared.adapter.on_stream(prepared.device.ordinal, stream):
        return prepared.run(arrays, addresses, scalars)


def _prepare(
    operation: Operation,
    arrays: Sequence[Any],
    settings: tuple[Hashable, ...],
    instance: Any,
    alignment: int,
) -> _Prepared:
    call = Call(operation, arrays)
    problem = operation.describe(call, *settings)._replace(alignment=alignment)
    if instance is _DESCRIBE_ONLY:
        raise _DescribedError(call.x.device, problem)
    try:
        return _Prepared(operation, call, plan_for(call.x.device, problem, instance))
    except ArgumentError as error:
        raise _reworded(error, call.argument_names) from None


def _reworded(error: ArgumentError, argument_names: dict[str, str]) -> ArgumentError:
    """The C interface speaks of roles, such as `y`, where the caller passed `out`."""
    message = re.sub(r"\w+", lambda word: argument_names.get(word[0], word[0]), str(error))
    return ArgumentError(message, error.status)


def _execute_converted(
    operation: Operation,
    arrays: Sequence[Any],
    settings: tuple[Hashable, ...],
    scalars: Sequence[Any],
    instance: object,
    stream: Any,
) -> Any:
    """Runs on views of DLPack producers, and on copies of byte-swapped arrays."""
    handle = stream_for(arrays[0], stream)
    stand_ins: dict[int, Any] = {}  # by id, so that `out is x` still holds
    for name, array in zip(operation.arrays, arrays, strict=True):
        try:
            if array is not None and id(array) not in stand_ins:
                stand_ins[id(array)] = _in_native_order(adapted(array, handle))
        except UnusableError as error:
            raise ArgumentError(f"{name} {error}") from None
    converted = [stand_ins.get(id(array)) for array in arrays]
    results = execute(operation, converted, settings, scalars, instance, stream)
    originals = {}
    for name, array, stand_in in zip(operation.arrays, arrays, converted, strict=True):
        if stand_in is not array:
            originals[id(stand_in)] = array
            may_be_written = name == "out" or name.startswith("running_")
            if may_be_written and isinstance(array, np.ndarray) and array.flags.writeable:
                array[...] = stand_in
    return [originals.get(id(result), result) for result in results]


def _in_native_order(array: Any) -> Any:
    if not isinstance(array, np.ndarray) or array.dtype.isnative:
        return array
    copy = array.astype(array.dtype.newbyteorder("="))
    copy.flags.writeable = array.flags.writeable
    return copy


def require_numbers(names: Sequence[str], values: Sequence[Any]) -> None:
    """`names` belong to the last of `values`."""
    for name, value in zip(reversed(names), reversed(values), strict=False):
        try:
            type(value).__float__(value)
        except (AttributeError, TypeError, ValueError, OverflowError, RuntimeError):
            raise ArgumentError(f"{name} is {value!r}; it must be a number") from None


def describe_call(
    function: Callable[..., object], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Device, Problem]:
    """The problem that `function(*args, **kwargs)` would plan for."""
    try:
        function(*args, **kwargs | {"instance": _DESCRIBE_ONLY})
    except _DescribedError as described:
        device, problem = described.args
        return device, problem
    raise AssertionError(f"{function.__name__} made no plan")

"""A plan, and its execution."""

from collections.abc import Mapping
from typing import Any

from .._arrays import (
    ADAPTERS,
    INSPECTORS,
    NeedsConversionError,
    UnusableError,
    stream_for,
    stream_handle,
)
from .._devices import HOST, device_for, local_target, parse_device
from .._errors import ArgumentError, Status
from .._instances import candidates_for
from .._library import library_on
from .._native import plan_for
from .._problem import Candidate
from .._tuning import time_instances
from ._buffers import Slot, TensorSlot, WorkspaceSlot, host_number
from ._parameters import SCALARS, Parameters, read


class Plan:
    """An operation with its instance chosen. It never changes, so threads may share it.

    `device` is `cpu`, `cuda:N` or `hip:N`; the default is the first GPU, or else the CPU.
    `benchmarking` times the instances on scratch buffers and records the fastest, unless this
    problem has a record already. `alignment` is what the address of every tensor shaped like `x`
    is a multiple of.
    """

    def __init__(
        self,
        parameters: Parameters,
        *,
        device: Any = None,
        instance: str | None = None,
        benchmarking: bool = False,
        alignment: int = 16,
    ) -> None:
        if type(alignment) is not int or not 0 < alignment < 2**31:
            raise ArgumentError(f"alignment is {alignment!r}; it must be a power of two")
        if benchmarking and instance is not None:
            raise ArgumentError("both instance and benchmarking choose the instance; give one")
        self._problem, tensors, outputs, scalars = read(parameters, alignment)
        self._device = (
            (device_for(local_target()) or HOST) if device is None else parse_device(device)
        )
        self._library = library_on(self._device)
        if benchmarking and not any(c.is_tuned and not c.refusal for c in self.instances()):
            time_instances(self._library, self._device, self._problem, record=True)
        self._native = plan_for(self._device, self._problem, instance, self._library)

        self._uids = [tensor.uid for tensor in tensors.values()]
        self._slots: list[Slot] = [
            TensorSlot(uid, operand, self._device, operand.role in outputs)
            for uid, operand in zip(self._uids, self._problem.operands, strict=True)
        ]
        self._workspace = WorkspaceSlot(self.workspace_size, self._device)
        self._slots.append(self._workspace)
        self._names = {described.uid: name for name, described in (scalars | tensors).items()}
        self._scalars = list((SCALARS | dict(self._problem.scalars)).values())
        self._late_scalars = [(list(SCALARS).index(n), n, s.uid) for n, s in scalars.items()]

    @property
    def instance(self) -> str:
        return self._native.instance

    @property
    def workspace_size(self) -> int:
        """In bytes. The workspace may hold garbage, and serves one execution at a time."""
        return self._native.workspace_size

    def __repr__(self) -> str:
        return f"<Plan {self.instance} on {self._device}>"

    def instances(self) -> tuple[Candidate, ...]:
        """All instances for this plan's problem, as `ck_py.instances` lists them."""
        return candidates_for(self._library, self._device, self._problem)

    def execute(
        self,
        buffers: Mapping[int, Any],
        workspace: Any = None,
        stream: Any = None,
        *,
        workspace_size: int | None = None,
    ) -> None:
        """Queues the work. It allocates no array and does not wait, so a graph can capture it.

        `buffers` maps each tensor's UID to an array or an address, and each scalar's to a number.
        Arrays are checked against their descriptions; addresses are trusted, and so is a
        workspace's, unless `workspace_size` gives its bytes. `stream` defaults to the current one
        of the library that x's buffer is from.
        """
        scalars = self._scalars
        try:
            given = [buffers[uid] for uid in self._uids]
            if self._late_scalars:
                scalars = scalars.copy()
                for place, name, uid in self._late_scalars:
                    value = buffers[uid]
                    scalars[place] = (
                        value if type(value) is float else host_number(name, uid, value)
                    )
        except (LookupError, TypeError):
            raise self._missing(buffers) from None
        if workspace is None or (type(workspace) is int and not workspace):
            workspace = workspace_size = 0
        if workspace_size is not None:
            self._workspace.require_size(workspace_size)
        given.append(workspace)

        addresses, written, views = [], [], []
        for slot, buffer in zip(self._slots, given, strict=False):
            if type(buffer) is int and 0 <= buffer < 2**64:
                addresses.append(buffer)
                continue
            try:
                layout, address = INSPECTORS[type(buffer)](buffer)
                adapter = slot.accepted.get(layout)
            except (UnusableError, NeedsConversionError):
                adapter = None
            if adapter is None:
                if buffer is None:
                    raise self._missing(buffers)
                buffer, address, adapter = slot.accept(buffer, stream_for(given[0], stream))
                views.append(buffer)  # A DLPack view must live until the launch.
            if slot.is_output and adapter is not None:
                if not adapter.is_writable(buffer):
                    raise slot.mismatch("is read-only; it must be writable")
                written.append((adapter, buffer))
            addresses.append(address)

        handle = 0 if self._device is HOST else self._stream(given[0], stream)
        self._native.run(addresses, scalars, addresses[-1], handle)
        for adapter, buffer in written:
            adapter.mark_written(buffer)

    def _stream(self, x: Any, stream: Any) -> int:
        if stream is not None:
            return stream_handle(stream)
        adapter = ADAPTERS.get(type(x))
        return 0 if adapter is None else adapter.current_stream(self._device.ordinal)

    def _missing(self, buffers: object) -> ArgumentError:
        if not isinstance(buffers, Mapping):
            return ArgumentError(f"buffers is a {type(buffers).__name__}; it must be a dict by UID")
        absent = (
            f"{uid} ({name})" for uid, name in self._names.items() if buffers.get(uid) is None
        )
        return ArgumentError(
            f"buffers has nothing for UID {', '.join(absent)}", Status.BUFFER_MISSING
        )

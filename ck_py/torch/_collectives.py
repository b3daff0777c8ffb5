"""Synchronized batchnorm's two collectives. Groups go by name, which a graph can hold."""

from typing import Any

import torch
from torch import Tensor, distributed


def group_to_synchronize(process_group: Any) -> str | None:
    """The group's name, or None if there is no other rank to meet."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    group = distributed.group.WORLD if process_group is None else process_group
    if distributed.get_world_size(group) <= 1:
        return None
    name: str = group.group_name  # type: ignore[union-attr]
    return name


def _group_named(name: str) -> Any:
    return distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _size_of(name: str) -> int:
    return int(_group_named(name).size())


def gather(row: Tensor, group: str, traced: bool) -> Tensor:
    """Every rank's row, stacked."""
    ranks = _size_of(group)
    if traced:
        functional = torch.ops._c10d_functional
        rows: Tensor = functional.wait_tensor(functional.all_gather_into_tensor(row, ranks, group))
    else:
        rows = row.new_empty(ranks * row.numel())
        _group_named(group)._allgather_base(rows, row).wait()
    return rows.view(ranks, -1)


def total(values: Tensor, group: str, traced: bool) -> Tensor:
    """The sum over all ranks, in a new tensor."""
    if traced:
        functional = torch.ops._c10d_functional
        summed: Tensor = functional.wait_tensor(functional.all_reduce(values, "sum", group))
    else:
        summed = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(summed, group=_group_named(group))
    return summed

"""Patterns of communication that the algorithms share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from flink_gpu.compute.linalg.block_math import HOST
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.distributed.collectives import Group, Reduction

T = TypeVar("T")
Entries = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def reduce_integer(group: Group, value: int, op: Reduction = "sum") -> int:
    return int(group.all_reduce(torch.tensor([value]), op))


def agree(group: Group, decision: object) -> bool:
    """Return rank 0's decision. Ranks on unlike hardware may round differently, and must not part ways."""
    return bool(group.broadcast(torch.tensor([int(bool(decision))])))


def in_step(group: Group, items: Iterable[T], nothing: T) -> Iterator[T]:
    """Yield `items`, then `nothing` until every rank has run out, so that the loop may call collectives."""
    items = iter(items)
    while True:
        item = next(items, nothing)
        if not reduce_integer(group, item is not nothing, "max"):
            return
        yield item


def send(group: Group, bounds: list[int], places: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Send row i of each tensor to the rank whose `bounds` hold `places[i]`.

    Return the places and the rows that arrive here.
    """
    tensors = (places, *tensors)
    if group.size == 1:
        return list(tensors)
    owners = torch.bucketize(places, torch.tensor(bounds[1:-1]), right=True)
    order = owners.argsort(stable=True)
    counts = torch.bincount(owners, minlength=group.size).tolist()
    return [torch.cat(group.all_to_all(tensor[order.to(tensor.device)].split(counts))) for tensor in tensors]


def collect_rows(
    group: Group, entries: Iterable[Entries], bounds: list[int], columns: int, dtype: torch.dtype
) -> Csr:
    """Deal (rows, columns, values) out by row: rank r gets rows `bounds[r]` up to `bounds[r + 1]`.

    The result is on the host, and its repeated entries are still apart.
    """
    no_indices = torch.empty(0, dtype=torch.int64)
    nothing = (no_indices, no_indices, torch.empty(0, dtype=dtype))
    received = [list(nothing)]
    for part in in_step(group, entries, nothing):
        row, column, value = (tensor.to(HOST, like.dtype) for tensor, like in zip(part, nothing, strict=True))
        received.append(send(group, bounds, row, column, value))
    row, column, value = (torch.cat(tensors) for tensors in zip(*received, strict=True))
    start, stop = bounds[group.rank : group.rank + 2]
    return Csr.from_entries(row - start, column, value, (stop - start, columns))

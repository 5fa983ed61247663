"""Numbers the distinct ids of all ranks from 0, in ascending order, the same way on every rank."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from flink_gpu.checks import holds_strings
from flink_gpu.compute.linalg.sparse import index_type
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError
from flink_gpu.storage.table_rows import StoredRows

# Integer ids are tensors, on the device. Strings are Arrow arrays.
IdArray = Any


@dataclass(frozen=True)
class Dictionary:
    """`ids[code]` is the id that `encode` turns into `code`. `encode` takes only ids that were seen."""

    ids: pa.Array
    encode: Callable[[IdArray], torch.Tensor]

    def __len__(self) -> int:
        return len(self.ids)


def build_dictionary(
    group: Group, device: torch.device, read: Callable[[], Iterable[IdArray]], strings: bool
) -> Dictionary:
    """Collect the ids that `read` yields, on every rank. It is called more than once."""
    return _of_strings(group, device, read) if strings else _of_integers(group, device, read)


def _of_strings(group: Group, device: torch.device, read: Callable[[], Iterable[IdArray]]) -> Dictionary:
    def distinct(parts: Iterable[pa.Array]) -> pa.Array:
        return pc.unique(
            pa.chunked_array([part.cast(pa.large_string()) for part in parts], pa.large_string())
        )

    ids = distinct(group.all_gather_objects(distinct(pc.unique(part) for part in read()))).sort()

    def encode(part: pa.Array) -> torch.Tensor:
        codes = pc.index_in(part.cast(pa.large_string()), value_set=ids)
        return torch.tensor(codes.to_numpy(), device=device)

    return Dictionary(ids, encode)


def _of_integers(group: Group, device: torch.device, read: Callable[[], Iterable[IdArray]]) -> Dictionary:
    own = [(*map(int, part.aminmax()), len(part)) for part in read() if len(part)]
    ranges = [found for ranks in group.all_gather_objects(own) for found in ranks] or [(0, -1, 0)]
    lows, highs, counts = zip(*ranges, strict=True)
    low, span = min(lows), max(highs) - min(lows) + 1
    if span > 2 * sum(counts) + 1024:
        nothing = torch.empty(0, dtype=torch.int64, device=device)
        own_ids = torch.cat([nothing, *(part.unique() for part in read())]).unique()
        ids = torch.cat(group.all_gather(own_ids)).unique()
        small = index_type(len(ids)) == torch.int32
        return Dictionary(
            pa.array(ids.cpu().numpy()), lambda part: torch.searchsorted(ids, part.long(), out_int32=small)
        )

    # The ids are packed closely enough for a table to replace sorting and searching.
    def shifted(part: torch.Tensor) -> torch.Tensor:
        return part.long() - low if low else part.long()

    present = torch.zeros(span, dtype=torch.uint8, device=device)
    for part in read():
        present.index_fill_(0, shifted(part), 1)
    ids = (group.all_reduce(present, "max") if span else present).nonzero()[:, 0] + low
    kind = index_type(len(ids))
    if len(ids) == span:
        return Dictionary(pa.array(ids.cpu().numpy()), lambda part: shifted(part).to(kind))
    codes = (present.cumsum(0) - 1).to(kind)
    return Dictionary(pa.array(ids.cpu().numpy()), lambda part: codes.index_select(0, shifted(part)))


def read_ids(table: StoredRows, column: str) -> Iterator[IdArray]:
    """Yield a column of ids, block by block. A NULL is an error."""
    if not holds_strings(table.schema, column, "an id"):
        yield from (part for (part,) in table.tensors([column]))
        return
    for batch in table.arrow([column]):
        if batch.column(0).null_count:
            raise DataError(
                f"Column {column!r} holds a NULL, where an id is needed.\n"
                f"Filter on {column} IS NOT NULL first."
            )
        yield batch.column(0)

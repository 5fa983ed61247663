"""The sources that a worker reads itself, a share at a time: persisted blocks and files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import pyarrow as pa

from flink_gpu.runtime.batches import Batch
from flink_gpu.runtime.casting import to_arrow_batch
from flink_gpu.runtime.types import schema_from_json
from flink_gpu.worker.context import Context
from flink_gpu.worker.functions import unpickle
from flink_gpu.worker.naming import NamedSource

Spec = Mapping[str, Any]


class Source(Protocol):
    def read(self, ticket: Spec) -> Iterator[Batch]:
        """The rows of `ticket["share"]`, one of `ticket["shares"]` that together hold each row once."""

    def held(self) -> list[float]:
        """How much of each share is cached in this worker."""


def open_source(spec: Spec, context: Context, shrinks: int = 1) -> Source | None:
    """The source, or None where rows come through the ring or not at all. `shrinks` is the first stage's."""
    kinds: dict[str, Callable[[Spec, Context], Source]] = {
        "blocks": partial(BlockSource, shrinks=shrinks),
        "files": FileSource,
        "named": NamedSource,
    }
    return kinds[spec["kind"]](spec, context) if spec["kind"] not in ("ring", "none") else None


def _rows_per_batch(context: Context, rows: int, size: int) -> int:
    fitting = context.batch_bytes * rows // max(size, 1)
    return max(1, min(fitting, context.options["gpu.batch.max-rows"]))


class BlockSource:
    """`columns` of the persisted `table`, which a ticket may name instead of the plan."""

    def __init__(self, spec: Spec, context: Context, shrinks: int) -> None:
        self._spec, self._context, self._shrinks = spec, context, shrinks
        self._columns = [column["name"] for column in spec["columns"]]

    def read(self, ticket: Spec) -> Iterator[Batch]:
        table = self._context.open_table(ticket.get("table") or self._spec["table"])
        for batch, block in table.share(ticket["share"], ticket["shares"]).batches(self._columns):
            yield from batch.pieces(_rows_per_batch(self._context, block.rows, block.bytes // self._shrinks))

    def held(self) -> list[float]:
        if "table" not in self._spec:
            return []
        table, shares = self._context.open_table(self._spec["table"]), self._spec["shares"]
        return [table.share(share, shares).cached_fraction() for share in range(shares)]


class FileSource:
    """`columns` of the files that the pickled `scan` describes."""

    def __init__(self, spec: Spec, context: Context) -> None:
        self._context = context
        self._scan = unpickle(context.blobs[spec["scan"]])
        self._schema = schema_from_json(spec["columns"])

    def read(self, ticket: Spec) -> Iterator[Batch]:
        splits = self._scan.splits
        owners = assign_splits([split.size for split in splits], ticket["shares"])
        for split, owner in zip(splits, owners, strict=True):
            if owner == ticket["share"]:
                for batch in self._scan.read(split, list(self._schema)):
                    yield from self._pieces(batch)

    def held(self) -> list[float]:
        return []

    def _pieces(self, batch: pa.RecordBatch) -> Iterator[Batch]:
        typed = Batch.from_arrow(self._schema, to_arrow_batch(batch, self._schema))
        return typed.pieces(_rows_per_batch(self._context, batch.num_rows, batch.nbytes))


def assign_splits(sizes: list[int], shares: int) -> list[int]:
    """Each split's share. Shares are runs of about equal size, so their order is the files'."""
    weights = [max(size, 1) for size in sizes]
    total = sum(weights)
    return [
        (2 * end - weight) * shares // (2 * total)
        for end, weight in zip(accumulate(weights), weights, strict=True)
    ]

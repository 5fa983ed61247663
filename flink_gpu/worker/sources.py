"""The sources that a worker reads itself, a share at a time: persisted blocks and files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from flink_gpu.runtime.batches import ColumnBatch, DenseColumn
from flink_gpu.runtime.casting import to_arrow_batch
from flink_gpu.runtime.types import parse_type, schema_from_json
from flink_gpu.storage.predicates import Predicate
from flink_gpu.storage.runs import Run
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.worker.functions import unpickle
from flink_gpu.worker.naming import NamedSource
from flink_gpu.worker.plan import SCAN_POSITION
from flink_gpu.worker.session import Session
from flink_gpu.worker.stages import StageRunner

Spec = Mapping[str, Any]
# A run of a narrow column has tens of millions of rows, and a function may make a vector for each.
_MOST_WHOLE_ROWS = 1 << 20


class Source(Protocol):
    def read(self, ticket: Spec) -> Iterator[ColumnBatch]:
        """The rows of `ticket["share"]`, one of `ticket["shares"]` that together hold each row once."""


def open_source(spec: Spec, context: Session, stages: Sequence[StageRunner]) -> Source | None:
    """The source that feeds `stages`, or None where rows come through the ring or not at all."""
    kinds: dict[str, Callable[[Spec, Session], Source]] = {
        "blocks": partial(BlockSource, stages=stages),
        "files": FileSource,
        "named": NamedSource,
        "empty": lambda *_: EmptySource(),
    }
    return kinds[spec["kind"]](spec, context) if spec["kind"] not in ("ring", "none") else None


class EmptySource:
    """For a session that is only opened to learn where it would run."""

    def read(self, ticket: Spec) -> Iterator[ColumnBatch]:
        return iter(())


class BlockSource:
    """`columns` of the persisted `table`, which a ticket may name instead of the plan.

    A scan's ticket says how many of its share's rows to `skip`. Its plan may have a `filter` or a `limit`.
    """

    def __init__(self, spec: Spec, context: Session, stages: Sequence[StageRunner]) -> None:
        self._spec, self._context, self._stages = spec, context, stages
        self._columns = [column["name"] for column in spec["columns"]]

    def read(self, ticket: Spec) -> Iterator[ColumnBatch]:
        table = self._context.open_table(ticket.get("table") or self._spec["table"])
        share = table.share(ticket["share"], ticket["shares"])
        rows = share.slice(share.start + ticket.get("skip", 0), share.stop)
        if self._spec.get("filter"):
            yield from self._filtered(rows, share.start)
            return
        if self._spec.get("limit") is not None:
            rows = rows.slice(rows.start, max(rows.start, min(rows.stop, share.start + self._spec["limit"])))
        for run in rows.batches(self._columns, self._on_device):
            yield from run.pieces(self._most_rows(run))

    def _filtered(self, rows: StoredRows, first_row: int) -> Iterator[ColumnBatch]:
        """The other columns are only read for blocks in which a row passes."""
        predicate = Predicate(self._spec["filter"], rows.schema)
        columns = [name for name in self._columns if name != SCAN_POSITION]
        for run in rows.batches(list(dict.fromkeys([*columns, *predicate.columns])), one_by_one=True):
            self._context.check_cancelled()
            if not predicate.may_hold_in(run.blocks[0].block):
                continue
            passing = np.flatnonzero(predicate.passes(run.arrow))
            if len(passing):
                chosen = run.select(columns).columns
                if len(passing) < run.rows:
                    chosen = {name: column.take(passing) for name, column in chosen.items()}
                resume = DenseColumn(parse_type("BIGINT"), passing + (run.first_row + 1 - first_row))
                yield from ColumnBatch({**chosen, SCAN_POSITION: resume}, len(passing)).pieces(
                    self._most_rows(run)
                )

    def _on_device(self) -> list[str]:
        """The table's columns that stages read on the device."""
        stored, wanted = set(self._columns), []
        for runner in self._stages:
            wanted += [name for name in runner.device_inputs if name in stored]
            stored -= runner.stage.outputs.keys()
        return list(dict.fromkeys(wanted))

    def _most_rows(self, run: Run) -> int:
        """What lies on the device goes through whole, but for limits that the user has set."""
        context, first = self._context, self._stages[0].stage if self._stages else None
        size = run.stored_bytes // (first.shrinks if first else 1)
        is_resident = first and all(run.columns[name].on_device() is not None for name in first.inputs)
        given = context.options.given
        if not is_resident or "gpu.batch.size" in given:
            return context.rows_per_batch(run.rows, size)
        return context.options["gpu.batch.max-rows"] if "gpu.batch.max-rows" in given else _MOST_WHOLE_ROWS

    def held(self) -> list[float]:
        """How much of each share is cached in this worker."""
        if "table" not in self._spec:
            return []
        table, shares = self._context.open_table(self._spec["table"]), self._spec["shares"]
        return [table.share(share, shares).cached_fraction() for share in range(shares)]


class FileSource:
    """`columns` of the files that the pickled `scan` describes."""

    def __init__(self, spec: Spec, context: Session) -> None:
        self._context = context
        self._scan = unpickle(context.blobs[spec["scan"]])
        self._schema = schema_from_json(spec["columns"])

    def read(self, ticket: Spec) -> Iterator[ColumnBatch]:
        splits = self._scan.splits
        owners = assign_splits([split.size for split in splits], ticket["shares"])
        for split, owner in zip(splits, owners, strict=True):
            if owner == ticket["share"]:
                for batch in self._scan.read(split, list(self._schema)):
                    yield from self._pieces(batch)

    def _pieces(self, batch: pa.RecordBatch) -> Iterator[ColumnBatch]:
        typed = ColumnBatch.from_arrow(self._schema, to_arrow_batch(batch, self._schema))
        return typed.pieces(self._context.rows_per_batch(batch.num_rows, batch.nbytes))


def assign_splits(sizes: list[int], shares: int) -> list[int]:
    """Each split's share. Shares are runs of about equal size, so their order is the files'."""
    weights = [max(size, 1) for size in sizes]
    total = sum(weights)
    return [
        (2 * end - weight) * shares // (2 * total)
        for end, weight in zip(accumulate(weights), weights, strict=True)
    ]

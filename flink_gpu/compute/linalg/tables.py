"""Matrices from a gang's inputs, and into its outputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from flink_gpu.checks import holds_strings
from flink_gpu.compute.linalg.block_math import HOST, Shelf, Tile
from flink_gpu.compute.linalg.exchange import Entries, collect_rows, reduce_integer
from flink_gpu.compute.linalg.expression import MatrixSource, Node
from flink_gpu.compute.linalg.row_matrix import RowLayout, RowMatrix, zip_rows
from flink_gpu.compute.linalg.sparse import Csr, index_type
from flink_gpu.compute.lists import to_offsets
from flink_gpu.distributed.collectives import Group
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import DataError
from flink_gpu.runtime.batches import arrow_from_dense, dense_view
from flink_gpu.runtime.shares import even_bounds
from flink_gpu.storage.table_rows import StoredRows


def read_matrix(gang: Gang, node: Node) -> RowMatrix:
    """This rank's rows of the matrix that a source node describes."""
    source: MatrixSource = node.detail
    table, dtype = gang.inputs[source.name], getattr(torch, node.dtype)
    if source.form == "entries":
        return _read_entries(gang, table, node, dtype)
    index = source.index
    layout = RowLayout(
        gang.group, gang.device, table.rows, None if index is None else lambda: _index(table, index)
    )
    if source.form == "sparse rows":
        return _read_sparse_rows(table, layout, node, dtype)

    def read() -> Iterator[torch.Tensor]:
        for (block,) in table.tensors(source.fields, whole_runs=True):
            yield (block if block.dim() == 2 else block[:, None]).to(dtype)

    own = [block.shape[1] for block in itertools.islice(read(), 1)]
    widths = [width for ranks in gang.group.all_gather_objects(own) for width in ranks] or [
        node.shape[1] or 0
    ]
    if other := [width for width in widths if width != widths[0]]:
        raise DataError(
            f"Column {source.fields[0]!r} holds a vector of {other[0]} values after vectors of {widths[0]}.\n"
            f"Filter on CARDINALITY({source.fields[0]})."
        )
    return RowMatrix(layout, widths[0], dtype, False, read)


def _index(table: StoredRows, column: str) -> pa.Array:
    kind = pa.large_string() if holds_strings(table.schema, column, "index") else pa.int64()
    # Each part is copied, so that it does not keep its whole block in memory.
    parts = [pa.concat_arrays([batch.column(0).cast(kind)]) for batch in table.arrow([column])]
    return pa.concat_arrays([pa.array([], kind), *parts])


def _size(group: Group, column: str, indices: Iterator[torch.Tensor], declared: int | None) -> int:
    """Check a column of indices from 0, and return the size that they index."""
    ranges = [tuple(map(int, part.aminmax())) for part in indices if len(part)] or [(0, -1)]
    low = reduce_integer(group, min(low for low, _ in ranges), "min")
    high = reduce_integer(group, max(high for _, high in ranges), "max")
    if low < 0 or (declared is not None and high >= declared):
        limit = "" if declared is None else f" and end at {declared - 1:,}"
        raise DataError(
            f"Column {column!r} holds the index {low if low < 0 else high:,}, but they start at 0{limit}."
        )
    if high >= 2**31:
        raise DataError(
            f"Column {column!r} holds the index {high:,}, and a matrix has fewer than 2^31 rows and "
            "columns.\n"
            "Number the distinct values from 0 first."
        )
    return high + 1 if declared is None else declared


def _read_entries(gang: Gang, table: StoredRows, node: Node, dtype: torch.dtype) -> RowMatrix:
    fields = node.detail.fields
    count, columns = (
        _size(gang.group, name, (part for (part,) in table.tensors([name])), declared)
        for name, declared in zip(fields[:2], node.shape, strict=True)
    )
    entries: Iterator[Entries] = ((row, column, value) for row, column, value in table.tensors(fields))
    own = collect_rows(gang.group, entries, even_bounds(count, gang.group.size), columns, dtype)
    return RowMatrix.of(own.summed(), RowLayout.even(gang.group, gang.device, count))


def _read_sparse_rows(table: StoredRows, layout: RowLayout, node: Node, dtype: torch.dtype) -> RowMatrix:
    names = node.detail.fields
    found = (_elements(batch.column(0), names[0]) for batch in table.arrow(names[:1]))
    columns = _size(layout.group, names[0], found, node.shape[1])
    shelf: Shelf[Csr] = Shelf(layout.device)
    start = table.start
    for batch in table.arrow(names):
        indices, values = (_elements(batch.column(name), name) for name in names)
        lengths, others = (pc.list_value_length(batch.column(name)).to_numpy() for name in names)
        if (unequal := np.flatnonzero(lengths != others)).size:
            row = unequal[0]
            raise DataError(
                f"Row {start + row:,} has {lengths[row]} values in {names[0]!r} but {others[row]} in "
                f"{names[1]!r}.\n"
                "Each index needs exactly one value."
            )
        kind = index_type(len(values), columns)
        offsets = torch.from_numpy(to_offsets(lengths)).to(kind)
        shelf.add(Csr(offsets, indices.to(kind), values.to(dtype), columns).summed())
        start += batch.num_rows
    return RowMatrix(layout, columns, dtype, True, shelf.__iter__)


def _elements(lists: pa.Array, column: str) -> torch.Tensor:
    elements = lists.flatten()
    if lists.null_count or elements.null_count:
        raise DataError(f"Column {column!r} holds a NULL.\nUse empty arrays for a row of zeros.")
    return torch.tensor(dense_view(elements))


def write_matrix(gang: Gang, rows: RowMatrix, form: str) -> None:
    """Write the output "matrix" in a form of `Matrix.to_table`. A dense matrix's zeros are not entries."""
    index = rows.layout.own_index()
    for ids, block in itertools.chain([(index[:0], rows.no_rows())], zip_rows([index], rows)):
        gang.write("matrix", pa.table(_columns(ids, block.to(HOST), form)))


def _columns(ids: pa.Array, block: Tile, form: str) -> dict[str, Any]:
    if not isinstance(block, Csr):
        if form == "rows":
            return {"id": ids, "vector": arrow_from_dense(block.numpy())}
        block = Csr.from_scipy(block.numpy())
    if form == "entries":
        rows = ids.take(block.entry_rows().numpy())
        columns, entries = block.indices.long().numpy(), block.values.numpy()
        return {"row_index": rows, "column_index": columns, "entry": entries}
    offsets = pa.array(block.offsets.int().numpy())
    indices, entries = (
        pa.ListArray.from_arrays(offsets, part.numpy()) for part in (block.indices.int(), block.values)
    )
    return {"id": ids, "indices": indices, "entries": entries}

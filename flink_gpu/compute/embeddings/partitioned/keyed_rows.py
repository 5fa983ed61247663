"""The rows that preprocessing groups and sorts, each made from a batch of the user's rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.edges import as_names, checked_weights, name_columns
from flink_gpu.compute.embeddings.partitioned.graph import SPLITS
from flink_gpu.errors import DataError

NAMES = pa.schema({"key": pa.int64(), "name": pa.string(), "degree": pa.int64()})
FEATURES = pa.schema({"key": pa.int64(), "vector": pa.list_(pa.float32())})
SHUFFLE_BITS = 41
_BATCH_ROWS = 1 << 18
# A longer name comes from a file that was cut at the wrong places.
LONGEST_NAME = 1 << 20


def in_batches(tables: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[pa.Table]:
    for table in map(pa.table, tables):
        yield from (table.slice(start, _BATCH_ROWS) for start in range(0, len(table), _BATCH_ROWS))


def name_rows(edges: pa.Table, salt: int) -> pa.Table:
    """The distinct names of some edges, with their counts. A relation's key is inverted, to sort first."""
    heads, relations, tails = name_columns(edges)
    parts = []
    for is_relation, names in enumerate([pa.chunked_array([heads, tails]), relations]):
        distinct, counts = pc.value_counts(names).flatten()
        found = keys.name_keys(_short(distinct), salt)
        parts.append(
            pa.table([~found if is_relation else found, distinct.cast(pa.string()), counts], NAMES.names)
        )
    return pa.concat_tables(parts)


def node_rows(nodes: pa.Table, salt: int) -> pa.Table:
    """Nodes as `name_rows` gives them, so that those without an edge get a row too."""
    names = _short(_ids(nodes))
    degrees = np.zeros(len(names), np.int64)
    return pa.table([keys.name_keys(names, salt), names.cast(pa.string()), degrees], NAMES.names)


def feature_rows(nodes: pa.Table, salt: int) -> pa.Table:
    nodes = nodes.filter(nodes["vector"].is_valid())
    vectors = nodes["vector"].cast(FEATURES.field("vector").type, safe=False)
    return pa.table([keys.name_keys(_ids(nodes), salt), vectors], FEATURES.names)


def edge_rows(edges: pa.Table, split: str, partitions: int, salt: int, is_weighted: bool) -> pa.Table:
    """Edges as keys. `place` sorts them by split, then by bucket, and then at random."""
    heads, relations, tails = name_columns(edges)
    encoded = pc.dictionary_encode(relations)
    columns = {
        "head": keys.name_keys(heads, salt),
        "relation": keys.name_keys(encoded.dictionary, salt)[encoded.indices.to_numpy()],
        "tail": keys.name_keys(tails, salt),
    }
    if is_weighted:
        columns["weight"] = checked_weights(edges) if split == "train" else np.ones(edges.num_rows)
    i, j = (keys.partition_of(columns[end], partitions) for end in ("head", "tail"))
    bucket = (SPLITS.index(split) * partitions + i) * partitions + j
    place = bucket << SHUFFLE_BITS | keys.combine(*columns.values()) >> (63 - SHUFFLE_BITS)
    return pa.table({"place": place, **columns})


def _ids(nodes: pa.Table) -> pa.Array:
    if nodes["id"].null_count:
        raise DataError("Column 'id' of nodes is NULL in some rows. Filter on id IS NOT NULL.")
    return as_names(nodes["id"])


def _short(names: pa.Array) -> pa.Array:
    lengths = pc.binary_length(names).to_numpy()
    if lengths.max(initial=0) > LONGEST_NAME:
        start = pc.utf8_slice_codeunits(names[int(lengths.argmax())], 0, 40).as_py()
        raise DataError(
            f"The name that begins {start!r} has {lengths.max():,} bytes, and a partitioned graph takes at "
            f"most {LONGEST_NAME:,}. Check the file's separator and quotes, or shorten it with SHA256()."
        )
    return names

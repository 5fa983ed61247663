"""`knn`: the nearest rows of a persisted table, for a batch or streaming table or a DataStream of queries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyflink.table import Table

from flink_gpu.checks import check_choice, check_count, refuse_taken
from flink_gpu.compute.linalg import batch_functions
from flink_gpu.compute.linalg.inputs import METRICS
from flink_gpu.errors import UsageError
from flink_gpu.operators.algorithms import column_type, narrowed, too_small_for_a_gpu
from flink_gpu.operators.flow import (
    BlockInput,
    Placement,
    RowInput,
    TableOrStream,
    add_stage,
    persisted_source,
    schema_of_table,
    unplanned_flow,
)
from flink_gpu.operators.persistence import persist
from flink_gpu.runtime.types import Schema, SqlType, parse_type, schema_to_json, select_columns
from flink_gpu.storage.key_search import require_comparable
from flink_gpu.storage.predicates import Predicate, Tree
from flink_gpu.worker.plan import Stage

Names = str | Sequence[str] | Mapping[str, str]


def knn(
    queries: TableOrStream,
    corpus: Table,
    k: int = 10,
    metric: str = "cosine",
    *,
    vector: str = "vector",
    corpus_vector: str | None = None,
    corpus_id: str = "id",
    match: Names = (),
    where: str | None = None,
    columns: Names = (),
    device: str | None = None,
) -> TableOrStream:
    """Each query's `k` exact neighbours: its own columns, plus `neighbor`, `score` and `neighbor_rank`.

    The queries are lazy and may be a stream. The corpus is persisted now, unless it is already, and may be
    larger than the device. Rank 1 is the best, and of equal scores the corpus's earlier row wins. A query
    that is NULL, holds NaN or finds nothing keeps one row, with NULLs.

    Args:
        metric: `"cosine"` or `"dot"`, where the largest score is the best, or `"l2"`, the Euclidean distance.
        vector: The queries' column of vectors, and the corpus's unless `corpus_vector` is given.
        corpus_id: The corpus's column that `neighbor` repeats. It may be of any type.
        match: Columns in which a neighbour must equal its query, such as `["tenant"]`. Where the names
            differ, `{"query's column": "corpus's column"}`.
        where: A condition in SQL that a neighbour must meet, such as `"year >= 2020"`. Like `match`, it
            applies before the `k` best are chosen.
        columns: More of the neighbour's columns to return. To rename them, `{"new name": "corpus's column"}`.
    """
    corpus_vector, matched, returned = corpus_vector or vector, _by_name(match), _by_name(columns)
    column_type(queries, vector, "arrays of numbers", "vector")
    column_type(corpus, corpus_vector, "arrays of numbers", "corpus_vector")
    id_type = column_type(corpus, corpus_id, None, "corpus_id")
    own, stored = schema_of_table(queries), schema_of_table(corpus)
    _check_match(matched, own, stored)
    tree = None if where is None else _parsed(where)
    tested = [] if tree is None else Predicate(tree, stored).columns
    read = select_columns(stored, [corpus_id, corpus_vector, *matched.values(), *tested, *returned.values()])

    outputs = {
        "neighbor": _nullable(id_type),
        "score": parse_type("DOUBLE"),
        "neighbor_rank": parse_type("INT"),
    }
    if taken := [name for name in returned if name in outputs or name in own]:
        raise UsageError(
            f"The result already has a column {taken[0]!r}. Give the neighbour's another name, as in "
            f"columns={{'neighbor_{taken[0]}': {returned[taken[0]]!r}}}."
        )
    refuse_taken(own, outputs, "queries", "knn")
    constants = {
        "vector": corpus_vector,
        "id": corpus_id,
        "k": check_count(k, "k"),
        "metric": check_choice(metric, "metric", METRICS),
        "match": list(matched.values()),
        "where": tree,
        "columns": list(returned.values()),
    }
    Placement(device)
    if persisted_source(corpus) is None:
        _refuse_followed(corpus)
        corpus = persist(narrowed(corpus, read))
    source = persisted_source(corpus)
    assert source is not None
    stage = Stage(
        name="knn",
        inputs=[vector, *matched],
        outputs=outputs | {name: _nullable(stored[column]) for name, column in returned.items()},
        shape="expand",
        library="torch",
        function=batch_functions.neighbors,
        constants=constants,
        tables={"corpus": _reference(source, read)},
        trusted=True,
        exact=list(matched),
    )
    # A table that is followed may grow to any size.
    reason = too_small_for_a_gpu([corpus]) if source.refresh is None else None
    return add_stage(queries, stage, Placement(device, stay_on_cpu=reason))


def _by_name(names: Names) -> dict[str, str]:
    names = [names] if isinstance(names, str) else names
    return dict(names) if isinstance(names, Mapping) else {name: name for name in names}


def _nullable(type_: SqlType) -> SqlType:
    return parse_type(type_.text.removesuffix(" NOT NULL"))


def _parsed(where: object) -> Tree:
    from flink_gpu.storage.predicate_text import parse_predicate

    if not isinstance(where, str):
        raise UsageError(
            f'where is a condition in SQL, such as "year >= 2020", not a {type(where).__name__}.'
        )
    return parse_predicate(where)


def _check_match(matched: Mapping[str, str], own: Schema, stored: Schema) -> None:
    if len(set(matched.values())) < len(matched):
        raise UsageError(f"match names a column of the corpus twice: {list(matched.values())}. Remove one.")
    for name, column in matched.items():
        ours, theirs = require_comparable(own, name), require_comparable(stored, column)
        if ours.arrow != theirs.arrow and not all(pa.types.is_integer(t.arrow) for t in (ours, theirs)):
            raise UsageError(
                f"The queries' column {name!r} is {ours.text}, but the corpus's {column!r} is {theirs.text}. "
                "Cast it, so that they can be matched."
            )


def _reference(source: BlockInput, read: Schema) -> dict[str, Any]:
    reference = source.readable().reference
    if source.name is not None:
        declared = {name: _nullable(type_) for name, type_ in read.items()}
        reference.update(name=source.name, refresh=source.refresh, declared=schema_to_json(declared))
    return reference


def _refuse_followed(corpus: Table) -> None:
    """A copy of a table with `refresh` would never see a new version."""
    flow = unplanned_flow(corpus)
    source = flow.sessions[0].source
    is_followed = isinstance(source, BlockInput) and source.refresh is not None
    if isinstance(source, RowInput) and source.table is not None:
        is_followed = flow.bridge.jvm.sql.cache.SnapshotTable.isFollowedIn(source.table.getQueryOperation())
    if is_followed:
        raise UsageError(
            "The corpus is made from a table with refresh=, and would be a copy that never changes. Pass "
            "that table itself, with where= and columns=, or leave refresh= out."
        )

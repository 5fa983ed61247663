"""`VECTOR_SEARCH` over a persisted table. The Java side is `sql/cache/Search.java`."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute.linalg.filtered import search_stored
from flink_gpu.compute.linalg.stored_corpus import StoredCorpus
from flink_gpu.storage.key_search import require_comparable
from flink_gpu.storage.predicates import Tree, as_array, stored_value
from flink_gpu.storage.table_rows import StoredRows


def search(
    k: torch.Tensor,
    queries: torch.Tensor,
    matches: pa.Array,
    *,
    corpus: StoredRows,
    vector: str,
    returned: Sequence[str],
    metric: str,
    where: str | None,
) -> pa.Array:
    """Gives each query a list of its neighbours, best first: the `returned` columns, then the score.

    `matches` has, as JSON, the literal that a query's neighbours have in each of some columns.
    """
    stored = StoredCorpus(corpus, vector, metric, None if where is None else _parsed(where))
    most = min(int(k[0]), max(1, corpus.rows))  # k is a literal, so it is the same in every row.
    scores, positions = np.empty((len(queries), most)), np.empty((len(queries), most), np.int64)
    wanted = [json.loads(text) for text in matches.to_pylist()]
    by_columns = defaultdict(list)
    for row, literals in enumerate(wanted):
        by_columns[tuple(literals)].append(row)
    for names, rows in by_columns.items():
        match = {name: _column(corpus, name, [wanted[row][name] for row in rows]) for name in names}
        own = queries if len(rows) == len(queries) else queries[rows]
        scores[rows], positions[rows] = search_stored(own, stored, most, match)
    filled = positions >= 0
    columns = [*(stored.take(name, positions[filled]) for name in returned), pa.array(scores[filled])]
    found = pa.StructArray.from_arrays(columns, [f"f{index}" for index in range(len(columns))])
    return pa.ListArray.from_arrays(np.append(0, filled.sum(axis=1).cumsum()).astype(np.int32), found)


def _column(corpus: StoredRows, name: str, literals: list[Any]) -> pa.Array:
    type_ = require_comparable(corpus.schema, name)
    return as_array([stored_value(literal, name, type_) for literal in literals], type_)


@lru_cache(maxsize=64)
def _parsed(where: str) -> Tree:
    from flink_gpu.storage.predicate_text import parse_predicate

    return parse_predicate(where)

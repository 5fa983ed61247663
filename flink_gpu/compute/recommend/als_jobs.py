"""ALS on tables. A model is two of them, "users" and "items": id, vector and bias, in order of id."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from flink_gpu.checks import holds_strings
from flink_gpu.compute.bundles import Bundle
from flink_gpu.compute.linalg.block_math import Shelf
from flink_gpu.compute.linalg.exchange import Entries, collect_rows
from flink_gpu.compute.linalg.ids import build_dictionary, read_ids
from flink_gpu.compute.recommend.als import AlsSettings, als
from flink_gpu.compute.recommend.als_files import from_bundle, matrix_of
from flink_gpu.compute.recommend.specs import kind_of
from flink_gpu.compute.recommend.top_items import top_items
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import DataError, UsageError
from flink_gpu.runtime.batches import arrow_from_dense
from flink_gpu.runtime.shares import even_bounds, share_bounds
from flink_gpu.runtime.types import arrow_schema, select_columns
from flink_gpu.storage.table_rows import StoredRows


def fit(gang: Gang, user: str, item: str, rating: str | None, **settings: Any) -> float:
    """Train on the ratings in "input", write the model and the pairs "seen", and return its mean.

    With no `rating`, a row is 1.
    """
    table, group = gang.inputs["input"], gang.group
    users, items = (
        build_dictionary(
            group, gang.device, partial(read_ids, table, name), holds_strings(table.schema, name, "an id")
        )
        for name in (user, item)
    )
    entries: Shelf[Entries] = Shelf(gang.device)
    ratings = table.tensors([rating]) if rating else None
    for user_ids, item_ids in zip(read_ids(table, user), read_ids(table, item), strict=True):
        values = next(ratings)[0] if ratings else torch.ones(len(user_ids))
        entries.add((users.encode(user_ids), items.encode(item_ids), values))
    factors = als(group, gang.device, entries.__iter__, (len(users), len(items)), AlsSettings(**settings))
    sides = {
        "users": (users.ids, factors.users, factors.user_biases),
        "items": (items.ids, factors.items, factors.item_biases),
    }
    for name, (ids, vectors, biases) in sides.items():
        own = slice(*share_bounds(len(ids), group.rank, group.size))
        columns = [ids[own], arrow_from_dense(vectors[own].cpu().numpy()), biases[own].cpu().numpy()]
        gang.write(name, pa.table(columns, names=["id", "vector", "bias"]))
    gang.write("seen", arrow_schema(select_columns(table.schema, [user, item])).empty_table())
    for pairs in table.arrow([user, item]):
        gang.write("seen", pairs)
    return factors.mean


class _Vectors:
    """All users or all items. `features` has a last row for ids that the model does not know.

    The dot product of a user's features and an item's is the score less the mean, which would round it.
    """

    def __init__(
        self, table: StoredRows | pa.Table, device: torch.device, *, are_users: bool = False
    ) -> None:
        side = table if isinstance(table, pa.Table) else table.slice(0, table.total_rows).to_arrow()
        self.ids = side["id"].combine_chunks()
        self._sorted = self.ids.to_numpy(zero_copy_only=False)
        rows = np.column_stack([matrix_of(side), side["bias"].to_numpy()])
        known = torch.from_numpy(np.pad(rows, [(0, 1), (0, 0)])).to(device)
        vectors, biases, ones = known[:, :-1], known[:, -1:], torch.ones_like(known[:, -1:])
        self.features = torch.cat([vectors, ones, biases] if are_users else [vectors, biases, ones], dim=1)

    def codes(self, ids: pa.Array) -> torch.Tensor:
        """The row of `features` for each id. NULL is unknown."""
        encoded = pc.dictionary_encode(ids)
        wanted, unknown = encoded.dictionary.to_numpy(zero_copy_only=False), len(self.ids)
        places = np.searchsorted(self._sorted, wanted)
        inside = np.flatnonzero(places < unknown)
        places[inside[self._sorted[places[inside]] != wanted[inside]]] = unknown
        return torch.from_numpy(np.append(places, unknown)[encoded.indices.fill_null(-1).to_numpy()])


class PairScorer:
    """The stage that scores (user, item) pairs."""

    def __init__(
        self, users: StoredRows | pa.Table, items: StoredRows | pa.Table, mean: float, device: torch.device
    ) -> None:
        self._users, self._items = _Vectors(users, device, are_users=True), _Vectors(items, device)
        self._mean = mean

    def __call__(self, user_ids: pa.Array, item_ids: pa.Array) -> pa.Array:
        users, items = self._users, self._items
        scores = (users.features[users.codes(user_ids)] * items.features[items.codes(item_ids)]).sum(dim=1)
        missing = pc.or_(user_ids.is_null(), item_ids.is_null())
        return pa.array(scores.cpu().numpy() + self._mean, mask=missing.to_numpy(zero_copy_only=False))


def declared_predictor(bundle: Bundle, inputs: pa.Schema, device: torch.device) -> Callable[..., pa.Array]:
    """For SQL and Java. The inputs are the user and the item: by their names, or else in that order."""
    factors = from_bundle(bundle)
    users, items = factors.tables["users"], factors.tables["items"]
    step = -1 if inputs.names == [factors.item_column, factors.user_column] else 1
    kinds = [kind_of(side["id"].type) for side in (users, items)]
    if list(map(kind_of, inputs.types))[::step] != kinds:
        raise UsageError(f"An ALS model takes a user and an item. This one's are {' and '.join(kinds)}.")
    predictor = PairScorer(users, items, factors.mean, device)
    return lambda *ids: predictor(*ids[::step])


def recommend(gang: Gang, user: str, item: str, mean: float, k: int, wanted: Sequence[Any] | None) -> None:
    """Write the best items of the `wanted` users, or of all, but for the pairs in the input "seen"."""
    users = _Vectors(gang.inputs["users"], gang.device, are_users=True)
    items = _Vectors(gang.inputs["items"], gang.device)
    chosen = torch.arange(len(users.ids)) if wanted is None else users.codes(pa.array(wanted, users.ids.type))
    if wanted and (chosen == len(users.ids)).any():
        raise DataError(
            f"The model has no user {wanted[int(chosen.argmax())]!r}: they had no ratings in training."
        )
    chosen = chosen.unique()
    bounds = even_bounds(len(chosen), gang.group.size)
    own = chosen[bounds[gang.group.rank] : bounds[gang.group.rank + 1]]

    def seen_entries() -> Iterator[Entries]:
        places = torch.full((len(users.ids) + 1,), -1).index_copy_(0, chosen, torch.arange(len(chosen)))
        for batch in gang.inputs["seen"].arrow([user, item]):
            rows, columns = places[users.codes(batch.column(user))], items.codes(batch.column(item))
            known = (rows >= 0) & (columns < len(items.ids))
            yield rows[known], columns[known], torch.ones(int(known.sum()))

    seen = None
    if "seen" in gang.inputs:
        seen = collect_rows(gang.group, seen_entries(), bounds, len(items.ids), torch.float32)
    nothing = (own[:0], own[:0], torch.empty(0, dtype=torch.float32), own[:0])
    ranked = top_items(users.features[own], items.features[:-1], k, seen)
    for rows, columns, scores, ranks in itertools.chain([nothing], ranked):
        pairs = [users.ids.take(own[rows].numpy()), items.ids.take(columns.numpy())]
        values = [*pairs, scores.numpy() + mean, ranks.int().numpy()]
        gang.write("result", pa.table(values, names=[user, item, "score", "item_rank"]))

"""The stage that finds each user's best items by the vectors of two towers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute.bundles import Bundle
from flink_gpu.compute.linalg.filtered import search_stored
from flink_gpu.compute.linalg.stored_corpus import StoredCorpus
from flink_gpu.compute.recommend.columns import keys_of
from flink_gpu.compute.recommend.serving import Predictor
from flink_gpu.kernels.category_keys import mix
from flink_gpu.storage.table_rows import StoredRows

_FOUND_AT_ONCE = 1 << 20


class SeenPairs:
    """The pairs of a user and an item that must not be recommended, as sorted hashes."""

    def __init__(self, batches: Iterable[pa.RecordBatch] = ()) -> None:
        users, pairs = [np.zeros(0, np.uint64)], [np.zeros(0, np.uint64)]
        for batch in batches:
            user_keys, item_keys = map(keys_of, batch.drop_null().columns)
            users.append(user_keys)
            pairs.append(_pair_keys(user_keys, item_keys))
        self._pairs, firsts = np.unique(np.concatenate(pairs), return_index=True)
        self._users = np.sort(np.concatenate(users)[firsts])

    def counts(self, users: np.ndarray) -> np.ndarray:
        return self._users.searchsorted(users, "right") - self._users.searchsorted(users)

    def has(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        wanted = _pair_keys(users, items)
        return self._pairs.searchsorted(wanted, "right") > self._pairs.searchsorted(wanted)


class BestItems:
    """`columns` are the user's, with the id first. `items` has `id` and `vector`."""

    def __init__(
        self, columns: Sequence[str], device: torch.device, model: Bundle, seen: SeenPairs, k: int
    ) -> None:
        self._tower, self._device, self._seen, self._k = (
            Predictor(columns, device, model, side=0),
            device,
            seen,
            k,
        )

    def __call__(self, *columns: pa.Array, items: StoredRows) -> tuple[np.ndarray | pa.Array, ...]:
        """Each item's user, id, score and rank. A user for whom none is left keeps one row, of NULLs."""
        vectors, users = self._tower.outputs(*columns).to(self._device), keys_of(columns[0])
        corpus, parts = StoredCorpus(items, "vector", "dot", None), [np.zeros((4, 0))]
        # A search goes as deep as the user has seen items, so users of about the same depth go together.
        depths = np.minimum(
            1 << np.ceil(np.log2(self._k + self._seen.counts(users))).astype(np.int64), max(corpus.rows, 1)
        )
        for depth in np.unique(depths).tolist():
            (alike,) = np.nonzero(depths == depth)
            for rows in np.array_split(alike, min(len(alike), -(-len(alike) * depth // _FOUND_AT_ONCE))):
                scores, positions = search_stored(vectors[rows], corpus, depth, {})
                found = keys_of(corpus.take("id", positions.ravel())).reshape(positions.shape)
                is_new = (positions >= 0) & ~self._seen.has(users[rows, None], found)
                ranks = is_new.cumsum(1)
                owners, places = np.nonzero(is_new & (ranks <= self._k))
                parts.append(
                    np.stack([rows[owners], *(each[owners, places] for each in (positions, scores, ranks))])
                )
        answered = np.concatenate(parts, axis=1)
        lonely = np.setdiff1d(np.arange(len(users)), answered[0])
        table = np.concatenate([answered, np.stack([lonely, *[np.full(len(lonely), -1)] * 3])], axis=1)
        parents, positions, scores, ranks = table[:, np.argsort(table[0], kind="stable")]
        is_missing, ids = positions < 0, corpus.take("id", positions.astype(np.int64))
        figures = (
            pa.array(each, mask=is_missing) for each in (scores.astype(np.float32), ranks.astype(np.int32))
        )
        return parents.astype(np.int64), ids, *figures


def _pair_keys(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return mix(mix(users + np.uint64(1)) + items)

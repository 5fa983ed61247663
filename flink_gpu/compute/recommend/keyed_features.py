"""Features whose sparse values become keys of one shared vocabulary, and not yet rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.compute.recommend import columns
from flink_gpu.compute.recommend.features import FIRST_VALUE_ROW, NULL_ROW, UNSEEN_ROW, Features
from flink_gpu.compute.recommend.specs import Bucketed, Sparse
from flink_gpu.compute.recommend.stream_vocabulary import keys_for
from flink_gpu.compute.recommend.table_specs import EmbeddingTable
from flink_gpu.kernels.category_keys import Coded, hash_to_rows

_NULL = np.array([0x4E554C4C_4B455953], np.uint64)


class KeyedFeatures(Features):
    """A call gives int64 keys where `Features` gives rows. `with_rows` makes rows of them."""

    table_rows = 1
    """The size of the vocabulary, which the owner sets."""

    @staticmethod
    def with_rows(encoded: Mapping[str, Any], find: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
        """`find` is called once, with all keys in one uint64 array."""
        ids, lists = (
            np.asarray(encoded["ids"]),
            {n: each for n, each in encoded.items() if n.endswith(".ids")},
        )
        parts = [ids.reshape(-1), *(np.asarray(values) for values, _ in lists.values())]
        rows = find((np.concatenate(parts) if lists else parts[0]).view(np.uint64))
        singles, *others = np.split(rows, np.cumsum([len(part) for part in parts[:-1]], dtype=np.int64))
        found = {
            name: (own, offsets) for own, (name, (_, offsets)) in zip(others, lists.items(), strict=True)
        }
        return {**encoded, **found, "ids": singles.reshape(ids.shape)}

    def arranged(self, tables: dict[str, EmbeddingTable]) -> dict[str, EmbeddingTable]:
        """Deep tables of one width share their rows, and so do the wide ones."""
        owners: dict[tuple[int, bool], str] = {}
        for name, table in tables.items():
            owner = owners.setdefault((table.dim, table.input is None), name)
            tables[name] = dataclasses.replace(
                table, rows=self.table_rows, shares=None if owner == name else owner
            )
        return tables

    def keys_of_rows(self, fitted: Features) -> Iterator[tuple[Sparse, np.ndarray]]:
        """For each feature that was fitted on a table, the key of each row, or 0 for unseen values."""
        for spec in self.specs.sparse:
            keys, null = (
                partial(keys_for, self._numbers[spec.name]),
                keys_for(self._numbers[spec.name], _NULL),
            )
            if isinstance(spec, Bucketed) or spec.hash_buckets is not None:
                yield (
                    spec,
                    np.concatenate(
                        [null, keys(np.arange(fitted.tables()[spec.name].rows - 1, dtype=np.uint64))]
                    ),
                )
            else:
                assert (NULL_ROW, UNSEEN_ROW, FIRST_VALUE_ROW) == (0, 1, 2)
                yield spec, np.concatenate([null, 0 * null, keys(columns.keys_of(fitted.known[spec.name]))])

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {spec.name: number for number, spec in enumerate(self.specs.sparse, 1)}

    def _matrix(self, singles: Sequence[Coded], rows: int) -> np.ndarray:
        return np.stack([each.decoded() for each in singles], 1) if singles else np.empty((rows, 0), np.int64)

    def _encode(self, spec: Sparse, values: pa.Array) -> Coded:
        number, buckets = self._numbers[spec.name], getattr(spec, "hash_buckets", None)

        def convert(hashes: np.ndarray) -> np.ndarray:
            chosen = hashes if buckets is None else hash_to_rows(hashes, buckets, 0).astype(np.uint64)
            return keys_for(number, chosen).view(np.int64)

        return columns.by_key(values, convert, keys_for(number, _NULL).view(np.int64)[0])

"""Writing a preprocessed graph from sorted rows, with at most two partitions in memory."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from flink_gpu.compute.embeddings import folder, keys
from flink_gpu.compute.embeddings.edges import as_names, name_part
from flink_gpu.compute.embeddings.partitioned import rows
from flink_gpu.compute.embeddings.partitioned.graph import EDGES_PER_FILE, SPLITS, PartitionedGraph
from flink_gpu.errors import DataError
from flink_gpu.runtime.batches import IrregularVectorError, dense_view

Batches = Iterable[pa.RecordBatch]


class KeyCollisionError(Exception):
    """Two names have one key. Another salt separates them."""


def write_graph(
    path: Path, partitions: int, salt: int, names: Batches, edges: Batches, features: Batches | None = None
) -> None:
    """Write a graph from rows that are sorted: `names` and `features` by key, and `edges` by place."""
    folder.prepare(path, folder.GRAPH)
    with folder.writer(path, folder.GRAPH):
        writer = _Writer(path, partitions, salt)
        try:
            writer.write_names(names)
            writer.write_features(features)
            writer.write_edges(edges)
        except BaseException:
            writer.abandon()
            raise
        writer.commit()


def preprocess_arrow(
    edges: pa.Table,
    path: Path,
    partitions: int,
    *,
    validation: pa.Table | None = None,
    test: pa.Table | None = None,
    nodes: pa.Table | None = None,
    salt: int = 0,
) -> PartitionedGraph:
    """The same graph as the Flink job writes, from tables that fit in this process."""
    named = [rows.name_rows(edges, salt), *([] if nodes is None else [rows.node_rows(nodes, salt)])]
    names = pa.concat_tables(named).group_by(["key", "name"]).aggregate([("degree", "sum")])
    names = pa.table({"key": names["key"], "name": names["name"], "degree": names["degree_sum"]})
    placed = [
        rows.edge_rows(table, split, partitions, salt, "weight" in edges.column_names)
        for split, table in zip(SPLITS, (edges, validation, test), strict=True)
        if table is not None
    ]
    features = None
    if nodes is not None and "vector" in nodes.column_names:
        features = rows.feature_rows(nodes, salt).sort_by("key").to_batches()
    sorted_edges = pa.concat_tables(placed).sort_by("place").to_batches()
    write_graph(path, partitions, salt, names.sort_by("key").to_batches(), sorted_edges, features)
    return PartitionedGraph(path)


class _Writer:
    def __init__(self, path: Path, partitions: int, salt: int) -> None:
        self._path, self._partitions, self._salt = path, partitions, salt
        self._files: dict[str, folder.Entry] = {}
        self._before = {file.name for file in path.iterdir()}
        self._sizes = np.zeros(partitions, np.int64)
        self._bucket_sizes = np.zeros((len(SPLITS), partitions, partitions), np.int64)
        self._unseen = dict.fromkeys(SPLITS, 0)
        self._relation_keys = self._relation_ids = np.zeros(0, np.int64)
        self._feature_dim = self._edge_hashes = 0
        self._weight_sums: list[float] = []

    def write_names(self, names: Batches) -> None:
        def home(batch: pa.RecordBatch) -> np.ndarray:
            found = batch["key"].to_numpy()
            return np.where(found < 0, 0, 1 + keys.partition_of(found, self._partitions))

        for at, table in enumerate(_groups(names, home, 1 + self._partitions, rows.NAMES)):
            found, texts = table["key"].to_numpy().copy(), as_names(table["name"])
            if (found[1:] == found[:-1]).any():
                raise KeyCollisionError
            if at == 0:
                self._write_relations(~found[::-1], texts[::-1])
                continue
            self._sizes[at - 1] = len(found)
            numbers = {"keys": found, "degrees": table["degree"].to_numpy().copy()}
            self._write(f"entities-{at - 1:05}", numbers | name_part(texts))
        if not len(self._relation_keys):
            raise DataError("There are no edges to train on. Check the file or the query's filter.")
        if self._sizes.sum() < 2:
            raise DataError("The edges name only one entity, so there is nothing to rank it against.")
        if self._sizes.max() >= 2**31:
            raise DataError(f"A partition would hold {self._sizes.max():,} entities. Use more partitions.")

    def write_features(self, features: Batches | None) -> None:
        if features is None:
            return

        def home(batch: pa.RecordBatch) -> np.ndarray:
            self._feature_dim = self._feature_dim or len(batch["vector"][0])
            return keys.partition_of(batch["key"].to_numpy(), self._partitions)

        for partition, table in enumerate(_groups(features, home, self._partitions, rows.FEATURES)):
            vectors = np.zeros((self._sizes[partition], self._feature_dim), np.float32)
            places = keys.find(self._keys(partition), table["key"].to_numpy())
            if (places[1:] == places[:-1]).any():
                raise DataError("An id is in nodes more than once. Keep one row for each.")
            done = 0
            for chunk in filter(len, table["vector"].chunks):
                vectors[places[done : done + len(chunk)]] = self._dense(chunk)
                done += len(chunk)
            self._write(f"features-{partition:05}", {"vectors": vectors})

    def write_edges(self, edges: Batches) -> None:
        writers = {split: _EdgeFiles(split, self._write) for split in SPLITS}
        held: dict[int, np.ndarray] = {}
        for code, batch in _runs(edges, lambda batch: batch["place"].to_numpy() >> rows.SHUFFLE_BITS):
            at, i, j = map(int, np.unravel_index(code, self._bucket_sizes.shape))
            held = {p: held[p] if p in held else self._keys(p) for p in {i, j}}
            relations = keys.find(self._relation_keys, batch["relation"].to_numpy())
            triples = np.empty((len(batch), 3), np.int32)
            triples[:, 0] = keys.find(held[i], batch["head"].to_numpy())
            triples[:, 1] = np.where(relations < 0, -1, self._relation_ids[relations])
            triples[:, 2] = keys.find(held[j], batch["tail"].to_numpy())
            columns = {"triples": triples}
            if triples.min() < 0:
                if at == 0:
                    raise DataError("The edges changed while they were read. Persist them first.")
                columns["triples"] = triples[(triples >= 0).all(1)]
            if at == 0 and "weight" in batch.schema.names:
                columns["weights"] = batch["weight"].to_numpy()
                # Scaled down, so that huge weights have a sum.
                self._weight_sums.append(float((columns["weights"] / 2**64).sum()))
            self._unseen[SPLITS[at]] += len(batch) - len(columns["triples"])
            self._bucket_sizes[at, i, j] += len(columns["triples"])
            self._edge_hashes += int(keys.combine(batch["place"].to_numpy()).view(np.uint64).sum())
            writers[SPLITS[at]].add(columns)
        for writer in writers.values():
            writer.flush()
        if self._weight_sums and not any(self._weight_sums):
            raise DataError("Column 'weight' is 0 in every edge. Drop the column to weigh all edges alike.")
        self._write("counts", {"entities": self._sizes, **dict(zip(SPLITS, self._bucket_sizes, strict=True))})

    def commit(self) -> None:
        counts = dict(zip(SPLITS, self._bucket_sizes.sum((1, 2)).tolist(), strict=True))
        # Edges of one place may come in either order, so their files' checksums would not do.
        checksums = [entry["sha256"] for name, entry in self._files.items() if not name.startswith(SPLITS)]
        mean_weight = math.fsum(self._weight_sums) / counts["train"] * 2**64
        description = {
            "partitions": self._partitions,
            "entities": int(self._sizes.sum()),
            "relations": len(self._relation_keys),
            "edges": counts,
            "unseen": self._unseen,
            "salt": self._salt,
            "feature_dim": self._feature_dim,
            "mean_weight": float(f"{mean_weight:.6g}") if self._weight_sums else None,
            "edges_per_file": EDGES_PER_FILE,
            "fingerprint": hashlib.sha256(f"{checksums}{self._edge_hashes % 2**64}".encode()).hexdigest(),
        }
        folder.commit(self._path, description, self._files, folder.GRAPH)

    def abandon(self) -> None:
        folder.sweep(self._path, [{"name": name} for name in self._before])

    def _write_relations(self, relation_keys: np.ndarray, names: pa.Array) -> None:
        order = pc.sort_indices(names).to_numpy()
        self._relation_keys, self._relation_ids = relation_keys, np.argsort(order)
        self._write("relations", name_part(names.take(order)))

    def _dense(self, vectors: pa.Array) -> np.ndarray:
        try:
            values = dense_view(vectors)
        except IrregularVectorError:
            values = None
        if values is None or values.shape[1] != self._feature_dim or not np.isfinite(values).all():
            raise DataError(
                f"Every vector of nodes must hold {self._feature_dim} finite numbers, as the first one does. "
                "Filter the others out."
            )
        return values

    def _keys(self, partition: int) -> np.ndarray:
        path = self._path / self._files[f"entities-{partition:05}"]["name"]
        return folder.map_file(path)["keys"].numpy()

    def _write(self, name: str, arrays: Mapping[str, Any]) -> None:
        tensors = {key: torch.as_tensor(value) for key, value in arrays.items()}
        self._files[name] = folder.write_part(self._path, name, tensors, folder.GRAPH)


class _EdgeFiles:
    """Cuts a split's edges into files of `EDGES_PER_FILE`."""

    def __init__(self, split: str, write: Any) -> None:
        self._split, self._write = split, write
        self._gathered: list[dict[str, np.ndarray]] = []
        self._edges = self._files = 0

    def add(self, columns: dict[str, np.ndarray]) -> None:
        while len(columns["triples"]):
            room = EDGES_PER_FILE - self._edges
            self._gathered.append({name: column[:room].copy() for name, column in columns.items()})
            self._edges += len(self._gathered[-1]["triples"])
            columns = {name: column[room:] for name, column in columns.items()}
            if self._edges == EDGES_PER_FILE:
                self.flush()

    def flush(self) -> None:
        if self._gathered:
            joined = {name: np.concatenate([g[name] for g in self._gathered]) for name in self._gathered[0]}
            self._write(f"{self._split}-{self._files:06}", joined)
            self._gathered, self._edges, self._files = [], 0, self._files + 1


def _runs(batches: Batches, code_of: Any) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Cut batches wherever the ascending `code_of(batch)` changes."""
    last = -1
    for batch in filter(len, batches):
        codes = code_of(batch)
        bounds = [0, *(np.flatnonzero(np.diff(codes)) + 1).tolist(), len(codes)]
        for start, stop in itertools.pairwise(bounds):
            assert codes[start] >= last, "Flink's sorted rows arrived out of order"
            last = int(codes[start])
            yield last, batch.slice(start, stop - start)


def _groups(batches: Batches, code_of: Any, count: int, schema: pa.Schema) -> Iterator[pa.Table]:
    """A table for each code below `count`, with or without rows."""
    runs = _runs(batches, code_of)
    run = next(runs, None)
    for code in range(count):
        gathered = []
        while run is not None and run[0] == code:
            gathered.append(run[1])
            run = next(runs, None)
        yield pa.Table.from_batches(gathered) if gathered else schema.empty_table()

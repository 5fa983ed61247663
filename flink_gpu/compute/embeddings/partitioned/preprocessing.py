"""Writing a preprocessed graph. Every rank of a gang takes a share of each step, in bounded memory."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from safetensors.torch import load_file

from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.edges import as_names, name_part
from flink_gpu.compute.embeddings.partitioned import keyed_rows
from flink_gpu.compute.embeddings.partitioned.graph import EDGES_PER_FILE, GRAPH, SPLITS
from flink_gpu.compute.embeddings.partitioned.spill import LEAST_KEY, SortedSpill, Spill, by_key
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError
from flink_gpu.runtime.batches import IrregularVectorError, dense_view
from flink_gpu.storage.part_folders import Entry

Read = Callable[[], Iterable[pa.Table]]
"""Gives this rank's rows, in batches, and the same each time."""
Partitions = int | Callable[[int], int]
"""A number, or a function of the number of entities."""

_ENDS = ("head", "relation", "tail")


@dataclass(frozen=True)
class GraphSource:
    edges: Read
    held_out: Sequence[tuple[str, Read]] = ()
    """Each with its split."""
    nodes: Read = tuple
    is_weighted: bool = False
    has_features: bool = False


def write_graph(
    group: Group, path: Path, source: GraphSource, partitions: Partitions, first_salt: int = 0
) -> None:
    """Replace the graph in `path`, a folder that all ranks see."""
    with ExitStack() as stack:
        stack.enter_context(GRAPH.writing(path))
        if group.rank == 0:
            GRAPH.at(path).prepare()
            # Other ranks may still be writing when one fails, so a gang's client tidies up after it.
            if group.size == 1:
                stack.enter_context(GRAPH.at(path).tidied_on_failure())
            stack.enter_context(GRAPH.at(path).locked())
        group.barrier()
        writers = (_Writer(group, path, source, salt) for salt in itertools.count(first_salt))
        writer = next(each for each in writers if each.write_names(partitions))
        writer.write_features()
        writer.write_edges()
        if group.rank == 0:
            writer.commit()
    group.barrier()


class _Writer:
    """Its `write_` methods are collectives, after which every rank knows all that was written."""

    def __init__(self, group: Group, path: Path, source: GraphSource, salt: int) -> None:
        self._group, self._path, self._source, self._salt = group, path, source, salt
        self._files: dict[str, Entry] = {}
        self._unshared: dict[str, Entry] = {}
        self._feature_dim = self._edge_hashes = 0
        self._weight_sums: list[float] = []
        self._unseen = np.zeros(len(SPLITS), np.int64)

    def write_names(self, partitions: Partitions) -> bool:
        """False means that two names have one key. Another salt separates them."""
        named = itertools.chain(
            (keyed_rows.name_rows(edges, self._salt) for edges in self._source.edges()),
            (keyed_rows.node_rows(nodes, self._salt) for nodes in self._source.nodes()),
        )
        collisions = []

        def distinct(repeated: SortedSpill) -> Iterator[pa.Table]:
            for _, table in repeated.own_ranges():
                summed = table.group_by(["key", "name"], use_threads=False).aggregate([("degree", "sum")])
                collisions.append(pc.count_distinct(summed["key"]).as_py() < len(summed))
                yield summed.select(["key", "name", "degree_sum"]).rename_columns(keyed_rows.NAMES.names)

        with ExitStack() as stack:
            with SortedSpill(self._group, self._path, named) as repeated:
                names = stack.enter_context(SortedSpill(self._group, self._path, distinct(repeated)))
            if any(self._group.all_gather_objects(any(collisions))):
                return False
            if (relations := names.between(LEAST_KEY, -1)) is None:
                raise DataError("There are no edges to train on. Check the file or the query's filter.")
            if (entities := names.rows - len(relations)) < 2:
                raise DataError("The edges name only one entity, so there is nothing to rank it against.")
            self._partitions = partitions(entities) if callable(partitions) else partitions
            self._write_relations(by_key(relations)[::-1])
            self._write_entities(names)
        return True

    def write_features(self) -> None:
        if not self._source.has_features:
            return
        given = (keyed_rows.feature_rows(nodes, self._salt) for nodes in self._source.nodes())
        with SortedSpill(self._group, self._path, given) as features:
            for first in features.read(features.pieces[:1]):
                self._feature_dim = len(first["vector"][0])
            for partition, table in self._own_partitions(features, keyed_rows.FEATURES):
                vectors = np.zeros((self._sizes[partition], self._feature_dim), np.float32)
                places = keys.find(self._keys(partition), table["key"].to_numpy())
                if len(np.unique(places)) < len(places):
                    raise DataError("An id is in nodes more than once. Keep one row for each.")
                done = 0
                for chunk in filter(len, table["vector"].chunks):
                    vectors[places[done : done + len(chunk)]] = self._dense(chunk)
                    done += len(chunk)
                self._write(f"features-{partition:05}", {"vectors": vectors})
        self._share_files()

    def write_edges(self) -> None:
        source, partitions = self._source, self._partitions
        self._bucket_sizes = np.zeros((len(SPLITS), partitions, partitions), np.int64)
        placed = (
            keyed_rows.edge_rows(edges, split, partitions, self._salt, source.is_weighted)
            for split, read in [("train", source.edges), *source.held_out]
            for edges in read()
        )
        with ExitStack() as stack:
            # Where a file begins is only known once the edges with unseen names have been left out.
            with SortedSpill(self._group, self._path, placed) as by_place:
                numbered = stack.enter_context(Spill(self._group, self._path, self._numbered(by_place)))
            self._cut_files(numbered)
        self._bucket_sizes, self._unseen = map(self._sum, (self._bucket_sizes, self._unseen))
        self._edge_hashes = sum(self._group.all_gather_objects(self._edge_hashes))
        self._weight_sums = [*itertools.chain(*self._group.all_gather_objects(self._weight_sums))]
        if source.is_weighted and not any(self._weight_sums):
            raise DataError("Column 'weight' is 0 in every edge. Drop the column to weigh all edges alike.")
        self._share_files()

    def commit(self) -> None:
        self._write("counts", {"entities": self._sizes, **dict(zip(SPLITS, self._bucket_sizes, strict=True))})
        self._files |= self._unshared
        counts = dict(zip(SPLITS, self._bucket_sizes.sum((1, 2)).tolist(), strict=True))
        # Edges of one place may come in either order, so their files' checksums would not do.
        checksums = [entry["sha256"] for name, entry in self._files.items() if not name.startswith(SPLITS)]
        mean_weight = math.fsum(self._weight_sums) / counts["train"] * 2**64
        description = {
            "partitions": self._partitions,
            "entities": int(self._sizes.sum()),
            "relations": len(self._relation_keys),
            "edges": counts,
            "unseen": dict(zip(SPLITS, self._unseen.tolist(), strict=True)),
            "salt": self._salt,
            "feature_dim": self._feature_dim,
            "mean_weight": float(f"{mean_weight:.6g}") if self._weight_sums else None,
            "edges_per_file": EDGES_PER_FILE,
            "fingerprint": hashlib.sha256(f"{checksums}{self._edge_hashes % 2**64}".encode()).hexdigest(),
        }
        GRAPH.at(self._path).commit(description, self._files)

    def _write_relations(self, relations: pa.Table) -> None:
        names = as_names(relations["name"])
        order = pc.sort_indices(names).to_numpy()
        self._relation_keys, self._relation_ids = ~relations["key"].to_numpy(), np.argsort(order)
        if self._group.rank == 0:
            self._write("relations", name_part(names.take(order)))
        self._share_files()

    def _write_entities(self, names: SortedSpill) -> None:
        sizes = np.zeros(self._partitions, np.int64)
        for partition, unsorted in self._own_partitions(names, keyed_rows.NAMES):
            if (size := len(unsorted)) >= 2**31:
                raise DataError(f"A partition would hold {size:,} entities. Use more partitions.")
            order = np.argsort(unsorted["key"].to_numpy())
            numbers = {f"{name}s": unsorted[name].to_numpy()[order] for name in ("key", "degree")}
            self._write(
                f"entities-{partition:05}", numbers | name_part(as_names(unsorted["name"]).take(order))
            )
            sizes[partition] = size
        self._sizes = self._sum(sizes)
        self._share_files()

    def _own_partitions(self, spill: SortedSpill, schema: pa.Schema) -> Iterator[tuple[int, pa.Table]]:
        for partition in range(self._group.rank, self._partitions, self._group.size):
            found = spill.between(*keys.range_of(partition, self._partitions))
            yield partition, schema.empty_table() if found is None else found

    def _numbered(self, by_place: SortedSpill) -> Iterator[tuple[tuple[int, int], pa.Table]]:
        """This rank's ranges of edges in order, with rows for keys, and tagged with split and number."""
        for number, unsorted in by_place.own_ranges():
            table = by_key(unsorted)
            edges = {name: table[name].to_numpy() for name in table.column_names}
            self._edge_hashes += int(keys.combine(edges["place"]).view(np.uint64).sum())
            buckets = edges["place"] >> keyed_rows.SHUFFLE_BITS
            columns = dict(zip(_ENDS, self._rows_of(buckets, edges), strict=True))
            is_seen = np.minimum.reduce(list(columns.values())) >= 0
            splits = buckets // self._partitions**2
            self._unseen += np.bincount(splits[~is_seen], minlength=len(SPLITS))
            if self._unseen[0]:
                raise DataError("The edges changed while they were read. Persist them first.")
            self._bucket_sizes.reshape(-1)[:] += np.bincount(
                buckets[is_seen], minlength=self._bucket_sizes.size
            )
            if "weight" in edges:
                columns["weight"] = edges["weight"]
                # Scaled down, so that huge weights have a sum.
                self._weight_sums.append(float((edges["weight"][splits == 0] / 2**64).sum()))
            for split in range(splits[0], splits[-1] + 1):
                if (is_kept := is_seen & (splits == split)).any():
                    yield (split, number), pa.table(columns).filter(is_kept)

    def _rows_of(self, buckets: np.ndarray, edges: Mapping[str, np.ndarray]) -> np.ndarray:
        """The heads, relations and tails as numbers, or -1. A bucket needs only its two partitions."""
        found = np.empty((3, len(buckets)), np.int32)
        relations = keys.find(self._relation_keys, edges["relation"])
        found[1] = np.where(relations < 0, -1, self._relation_ids[relations])
        held: dict[int, np.ndarray] = {}
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(buckets)) + 1), len(buckets)]):
            _, i, j = map(int, np.unravel_index(buckets[start], self._bucket_sizes.shape))
            held = {p: held[p] if p in held else self._keys(p) for p in {i, j}}
            found[0, start:stop] = keys.find(held[i], edges["head"][start:stop])
            found[2, start:stop] = keys.find(held[j], edges["tail"][start:stop])
        return found

    def _cut_files(self, numbered: Spill) -> None:
        for at, split in enumerate(SPLITS):
            pieces = sorted(
                (piece for piece in numbered.pieces if piece.tag[0] == at), key=lambda piece: piece.tag
            )
            starts = np.cumsum([0, *(piece.rows for piece in pieces)])
            for file in range(self._group.rank, -(-starts[-1] // EDGES_PER_FILE), self._group.size):
                start = file * EDGES_PER_FILE
                first = starts.searchsorted(start, "right") - 1
                last = starts.searchsorted(start + EDGES_PER_FILE)
                table = pa.Table.from_batches(list(numbered.read(pieces[first:last])))
                table = table.slice(start - starts[first], EDGES_PER_FILE)
                arrays = {"triples": np.stack([table[end].to_numpy() for end in _ENDS], axis=1)}
                if self._source.is_weighted and split == "train":
                    arrays["weights"] = table["weight"].to_numpy().copy()
                self._write(f"{split}-{file:06}", arrays)

    def _dense(self, vectors: pa.Array) -> np.ndarray:
        try:
            values = dense_view(vectors)
        except IrregularVectorError:
            values = None
        if values is None or values.shape[1] != self._feature_dim or not np.isfinite(values).all():
            raise DataError(
                f"Every vector of nodes must hold {self._feature_dim} finite numbers, as one of them does. "
                "Filter the others out."
            )
        return values

    def _keys(self, partition: int) -> np.ndarray:
        path = self._path / self._files[f"entities-{partition:05}"]["name"]
        return load_file(path)["keys"].numpy()

    def _write(self, name: str, arrays: Mapping[str, Any]) -> None:
        tensors = {key: torch.as_tensor(value) for key, value in arrays.items()}
        self._unshared[name] = GRAPH.at(self._path).add(name, tensors)

    def _share_files(self) -> None:
        """The fingerprint depends on the order of the files: by step, and then by name."""
        written = self._group.all_gather_objects(self._unshared)
        self._files |= sorted(entry for own in written for entry in own.items())
        self._unshared = {}

    def _sum(self, counts: np.ndarray) -> np.ndarray:
        return self._group.all_reduce(torch.from_numpy(counts)).numpy()

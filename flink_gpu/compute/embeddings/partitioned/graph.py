"""Reading a preprocessed graph, a partition or a bucket at a time. docs/large-graphs.md gives the format."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.checks import check_count
from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.edges import Vocabulary, part_names
from flink_gpu.compute.embeddings.partitioned.ordering import Bucket
from flink_gpu.storage.part_folders import FolderKind

SPLITS = ("train", "validation", "test")
MOST_PARTITIONS = 1024
EDGES_PER_FILE = 1 << 20
GRAPH = FolderKind(
    formats=("flink-gpu-graph",),
    manifest="graph.json",
    noun="graph",
    description="a preprocessed graph",
    writer="embeddings.preprocess",
    repair="Restore it from a copy, or preprocess again.",
)


class Edges(NamedTuple):
    triples_T3: Tensor
    """int32. Heads and tails are rows of their own partitions."""
    weights_T: Tensor | None
    """float32, with a mean of 1 over the training edges."""


class PartitionedGraph:
    """Entities are in the order of their keys. An entity's id is its partition's start plus its row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._contents = contents = GRAPH.at(path).open()
        contents.check_sizes()
        manifest = contents.manifest
        with contents.interpreting():
            counts = contents.part("counts")
            self.sizes: list[int] = counts["entities"].tolist()
            self.bucket_sizes = {split: counts[split].numpy().copy() for split in SPLITS}
            """For each split, the edges in each bucket, as a P by P matrix."""
            self.salt = check_count(manifest["salt"], "salt", 0)
            self.fingerprint = str(manifest["fingerprint"])
            self.unseen = {split: check_count(manifest["unseen"][split], split, 0) for split in SPLITS}
            """How many edges were left out, because training has none with one of their names."""
            self.feature_dim = check_count(manifest["feature_dim"], "feature_dim", 0)
            self._mean_weight = None if manifest["mean_weight"] is None else float(manifest["mean_weight"])
            self._edges_per_file = check_count(manifest["edges_per_file"], "edges_per_file")
            if any(sizes.shape != (len(self.sizes),) * 2 for sizes in self.bucket_sizes.values()):
                raise ValueError
            self.name_bytes = sum(contents.files[f"entities-{p:05}"]["bytes"] for p in range(len(self.sizes)))
        self.partitions = len(self.sizes)
        self.starts = [0, *itertools.accumulate(self.sizes)]
        self.entities = self.starts[-1]
        self.edge_counts = {split: int(sizes.sum()) for split, sizes in self.bucket_sizes.items()}
        self._firsts = {
            split: sizes.cumsum().reshape(sizes.shape) - sizes for split, sizes in self.bucket_sizes.items()
        }

    @property
    def validates(self) -> bool:
        return bool(self.edge_counts["validation"] or self.unseen["validation"])

    @cached_property
    def relations(self) -> Vocabulary:
        return Vocabulary(self._names("relations"))

    @cached_property
    def has_loops(self) -> bool:
        """Whether a training edge leads from a node to itself."""
        pieces = self.pieces("train", buckets=[(p, p) for p in range(self.partitions)])
        return any(bool((triples_T3[:, 0] == triples_T3[:, 2]).any()) for _, triples_T3 in pieces)

    def training_edges(self) -> tuple[Tensor, Tensor]:
        """All of them with their weights, for a graph that fits in memory."""
        buckets = [(i, j) for i, j in np.argwhere(self.bucket_sizes["train"]).tolist()]
        triples_T3 = self.triples(buckets, self.starts)
        weights = [weights for bucket in buckets if (weights := self.bucket(bucket).weights_T) is not None]
        return triples_T3, torch.cat(weights) if weights else torch.ones(len(triples_T3))

    def entity_part(self, partition: int) -> dict[str, Tensor]:
        """`keys`, `degrees` in the training edges, and the names as `name_offsets` and `name_bytes`."""
        return self._part(f"entities-{partition:05}", "keys", self.sizes[partition])

    def names(self, partition: int) -> pa.Array:
        return self._names(f"entities-{partition:05}")

    def features(self, partition: int) -> Tensor:
        """float32 rows of `feature_dim`, which are 0 for an entity that was given none."""
        return self._part(f"features-{partition:05}", "vectors", self.sizes[partition])["vectors"]

    def ids(self, names: Any) -> Tensor:
        """Each name's id, or -1."""
        wanted = keys.name_keys(names, self.salt)
        ids = np.full(len(wanted), -1)
        for partition, places in keys.by_home(keys.partition_of(wanted, self.partitions)):
            rows = keys.find(self.entity_part(partition)["keys"].numpy(), wanted[places])
            ids[places] = np.where(rows < 0, -1, rows + self.starts[partition])
        return torch.from_numpy(ids)

    def bucket(self, bucket: Bucket, split: str = "train", start: int = 0, stop: int | None = None) -> Edges:
        """A bucket's edges, or a range of them. Their order is random, so a range is a fair sample."""
        first = int(self._firsts[split][bucket])
        at, end = first + start, first + (int(self.bucket_sizes[split][bucket]) if stop is None else stop)
        triples_T3 = torch.empty((end - at, 3), dtype=torch.int32)
        is_weighted = self._mean_weight is not None and split == "train"
        weights_T = torch.empty(end - at, dtype=torch.float32) if is_weighted else None
        while at < end:
            file, row = divmod(at, self._edges_per_file)
            rows = min(self._edges_per_file, self.edge_counts[split] - file * self._edges_per_file)
            part, count = self._part(f"{split}-{file:06}", "triples", rows), min(end - at, rows - row)
            filled = slice(at - first - start, at - first - start + count)
            triples_T3.numpy()[filled] = part["triples"].numpy()[row : row + count]
            if weights_T is not None:
                with self._contents.interpreting():
                    weights_T.numpy()[filled] = part["weights"].numpy()[row : row + count] / self._mean_weight
            at += count
        # Kernels take ids on trust.
        limits = self.sizes[bucket[0]], len(self.relations), self.sizes[bucket[1]]
        unsigned = triples_T3.numpy().view(np.uint32)
        if len(unsigned) and any(unsigned[:, column].max() >= limit for column, limit in enumerate(limits)):
            raise self._contents.damaged()
        return Edges(triples_T3, weights_T)

    def triples(self, buckets: Sequence[Bucket], starts: Any, split: str = "train") -> Tensor:
        """The int64 edges of `buckets`, where partition p's entities count from `starts[p]`."""
        shifted = [
            self.bucket((i, j), split).triples_T3 + torch.tensor([starts[i], 0, starts[j]])
            for i, j in buckets
        ]
        return torch.cat([torch.empty((0, 3), dtype=torch.int64), *shifted])

    def pieces(
        self, split: str, most_edges: int = 1 << 18, buckets: Sequence[Bucket] = ()
    ) -> Iterator[tuple[Bucket, Tensor]]:
        """All of a split, or of some of its `buckets`, in pieces."""
        for i, j in buckets or np.argwhere(self.bucket_sizes[split]).tolist():
            size = int(self.bucket_sizes[split][i, j])
            for start in range(0, size, most_edges):
                yield (i, j), self.bucket((i, j), split, start, min(start + most_edges, size)).triples_T3

    def named_edges(self, split: str) -> Iterator[pa.Table]:
        """All of a split in pieces, with names."""
        for bucket, triples_T3 in self.pieces(split):
            heads, relations, tails = triples_T3.numpy().T
            head_names, tail_names = (self.names(partition) for partition in bucket)
            columns = [head_names.take(heads), self.relations.names.take(relations), tail_names.take(tails)]
            yield pa.table(columns, ["head", "relation", "tail"])

    def _names(self, name: str) -> pa.Array:
        part = self._contents.part(name)
        with self._contents.interpreting():
            return part_names(part)

    def _part(self, name: str, tensor: str, rows: int) -> dict[str, Tensor]:
        part = self._contents.part(name)
        if tensor not in part or len(part[tensor]) != rows:
            raise self._contents.damaged()
        return part

"""A model that stays in its folder, and answers from one shard of entities at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.edges import part_names
from flink_gpu.compute.embeddings.model import Trained
from flink_gpu.storage.part_folders import Contents


@dataclass(frozen=True, kw_only=True)
class StoredEmbeddings(Trained):
    """Shard p holds the entities of partition p, in the order of their keys."""

    contents: Contents
    sizes: Sequence[int]
    salt: int

    @property
    def shard_sizes(self) -> Sequence[int]:
        return self.sizes

    def shard(self, number: int) -> tuple[np.ndarray, Tensor]:
        part, rows = self.contents.part(f"entities-{number:05}"), self.sizes[number]
        with self.contents.interpreting():
            if part["vectors"].shape != (rows, self.config.dim) or len(part["keys"]) != rows:
                raise self.contents.damaged()
        return part["keys"].numpy(), part["vectors"]

    def shard_names(self, number: int) -> pa.Array:
        with self.contents.interpreting():
            return part_names(self.contents.part(f"entities-{number:05}"))

    def keys_of(self, names: pa.Array | Sequence[Any]) -> np.ndarray:
        if not isinstance(names, pa.Array):
            names = pa.array([None if name is None else str(name) for name in names], pa.large_string())
        return keys.keys_or_nulls(names, self.salt)

    def gather(self, wanted: np.ndarray) -> tuple[Tensor, np.ndarray]:
        vectors, is_found = np.zeros((len(wanted), self.config.dim), np.float32), np.zeros(len(wanted), bool)
        for number, places in keys.by_home(self.home(wanted.clip(0))):
            shard_keys, shard_vectors = self.shard(number)
            rows = keys.find(shard_keys, wanted[places])
            is_found[places] = rows >= 0
            vectors[places[rows >= 0]] = shard_vectors.numpy()[rows[rows >= 0]]
        return torch.from_numpy(vectors).to(self.device), is_found

    def home(self, wanted: np.ndarray) -> np.ndarray:
        return keys.partition_of(wanted, len(self.sizes))

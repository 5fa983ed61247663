"""A trained node classifier. Its entities' vectors are the classes' logits, mapped from their files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.checks import check_count
from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.edges import Vocabulary, part_names
from flink_gpu.compute.embeddings.export import vector_table
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig
from flink_gpu.compute.embeddings.gnn.labels import LabelPieces, Labels
from flink_gpu.compute.embeddings.history import ClassifierEpoch
from flink_gpu.compute.embeddings.model_files import (
    CLASSIFICATION,
    MODEL,
    model_description,
    model_parts,
    read_history,
)
from flink_gpu.errors import UsageError
from flink_gpu.storage.part_folders import Contents, Parts
from flink_gpu.storage.paths import AnyPath


@dataclass(frozen=True, kw_only=True)
class ClassifierMetrics:
    accuracy: float
    macro_f1: float
    """The mean F1 of the classes that are among the true or the predicted labels."""
    nodes: int
    unseen: int
    """How many labels were left out, because the graph lacks their node."""


class ClassLookup:
    """Maps ids to their most probable class and its probability, or to NULLs. It holds 16 bytes a node."""

    def __init__(
        self, salt: int, node_keys: np.ndarray, best: pa.DictionaryArray, probabilities: pa.Array
    ) -> None:
        self._salt, self._keys, self._best, self._probabilities = salt, node_keys, best, probabilities

    def __call__(self, ids: pa.Array) -> tuple[pa.Array, pa.Array]:
        rows = _find(self._keys, ids, self._salt)
        places = pa.array(rows, mask=rows < 0)
        return self._best.take(places).dictionary_decode(), self._probabilities.take(places)


class NodeClasses:
    """It stays usable when its folder is replaced or removed."""

    def __init__(self, path: AnyPath) -> None:
        def read(contents: Contents) -> tuple[Contents, Parts]:
            if contents.manifest.get("task") != CLASSIFICATION:
                raise UsageError(f"{path} holds a model for link prediction, not a node classifier.")
            return contents, {name: contents.part(name) for name in model_parts(contents)}

        contents, parts = MODEL.at(path).read(read)
        manifest, self._contents, self._parts = contents.manifest, contents, parts
        with contents.interpreting():
            self.config = ClassifierConfig(**manifest["config"])
            self.history, self.run = read_history(manifest, ClassifierEpoch), dict(manifest["run"].items())
            self.classes = Vocabulary(part_names(parts["classes"]))
            self.labels = self.classes.names.cast(pa.int64() if manifest["integer_labels"] else pa.string())
            self._salt = check_count(manifest["entity_keys"]["salt"], "salt", 0)
            self._shards = [parts[name] for name in manifest["entity_shards"]]
            for shard in self._shards:
                rows = len(shard["keys"])
                vectors, offsets = shard["vectors"], shard["name_offsets"]
                if vectors.shape != (rows, len(self.classes)) or len(offsets) != rows + 1:
                    raise ValueError
            # Partitions are ranges of keys, so all keys ascend.
            self._keys = np.concatenate([shard["keys"].numpy() for shard in self._shards])
            if (np.diff(self._keys) <= 0).any():
                raise ValueError
        self.nodes = len(self._keys)

    def save(self, path: AnyPath) -> None:
        MODEL.at(path).write(model_description(self._contents), self._parts)

    def evaluate(self, labels: LabelPieces) -> ClassifierMetrics:
        truth = Labels.read(
            labels, lambda names: torch.from_numpy(_find(self._keys, names, self._salt)), "test"
        )
        starts = accumulate((len(shard["keys"]) for shard in self._shards), initial=0)
        predicted_U = torch.cat(
            [
                shard["vectors"][truth.nodes_U[truth.span(start, start + len(shard["keys"]))] - start].argmax(
                    1
                )
                for shard, start in zip(self._shards, starts, strict=False)
            ]
        )
        every = Vocabulary.of(self.classes.names, truth.classes.names)
        true_U, predicted_U = truth.numbered_as(every), every.encode(self.classes.names)[predicted_U]
        hits_K = true_U[true_U == predicted_U].bincount(minlength=len(every)).double()
        mentions_K = torch.cat([true_U, predicted_U]).bincount(minlength=len(every))
        return ClassifierMetrics(
            accuracy=hits_K.sum().item() / len(true_U),
            macro_f1=(2 * hits_K / mentions_K)[mentions_K > 0].mean().item(),
            nodes=len(true_U),
            unseen=truth.unseen,
        )

    def lookup_arguments(self) -> dict[str, Any]:
        """What `ClassLookup` takes."""
        best = [shard["vectors"].softmax(1).max(1) for shard in self._shards]
        classes = torch.cat([part.indices.int() for part in best]).numpy()
        return {
            "salt": self._salt,
            "node_keys": self._keys,
            "best": pa.DictionaryArray.from_arrays(classes, self.labels),
            "probabilities": pa.array(torch.cat([part.values for part in best]).numpy()),
        }

    def tables(self) -> Iterator[pa.Table]:
        """Every node's `id`, `prediction`, `probability` and `probabilities`, a partition at a time."""
        for shard in self._shards:
            if len(shard["keys"]):
                probabilities_NK = shard["vectors"].softmax(1)
                best = probabilities_NK.max(1)
                with self._contents.interpreting():
                    names = part_names(shard)
                rows = vector_table(names, probabilities_NK.numpy()).rename_columns(["id", "probabilities"])
                rows = rows.add_column(1, "prediction", self.labels.take(best.indices.numpy()))
                yield rows.add_column(2, "probability", pa.array(best.values.numpy()))


def _find(node_keys: np.ndarray, ids: pa.Array, salt: int) -> np.ndarray:
    return keys.find(node_keys, keys.keys_or_nulls(ids, salt))

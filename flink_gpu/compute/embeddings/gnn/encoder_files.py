"""An encoder in a model's folder: the key `encoder` of its manifest, and the parts `encoder` and `inputs-N`.

The folder's entities are the encoder's outputs, so using a model needs none of this. Going on from it does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.gnn.config import EncoderConfig
from flink_gpu.compute.embeddings.gnn.encoder import Encoder
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph, whole_number
from flink_gpu.errors import DataError, UsageError
from flink_gpu.storage import part_folders
from flink_gpu.storage.paths import AnyPath

CLASSIFICATION = "node_classification"
# An encoder of this version has the weight `feature_bounds` too.
_BOUNDED_VERSION = 2
_SHAPING_SETTINGS = ("encoder", "layers", "hidden_dim", "embedding_dim", "heads", "residual")

Part = tuple[str, Mapping[str, Tensor]]


def describe(encoder: Encoder, graph: PartitionedGraph) -> dict[str, Any]:
    settings = {name: getattr(encoder.config, name) for name in EncoderConfig.names()}
    shape = {"features": graph.feature_dim, "outputs": len(encoder.layers[-1].bias)}
    shape |= {} if encoder.feature_bounds is None else {"version": _BOUNDED_VERSION}
    return {"encoder": {"settings": settings, **shape, "salt": graph.salt, "partitions": graph.partitions}}


def weights_part(encoder: Encoder) -> Part:
    # The parameters share one table, which safetensors refuses.
    return "encoder", {name: value.clone() for name, value in encoder.state_dict().items()}


def inputs_part(graph: PartitionedGraph, partition: int, learned_ND: Tensor) -> Part:
    return f"inputs-{partition:05}", {"keys": graph.entity_part(partition)["keys"], "vectors": learned_ND}


def copy_into(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    """Raises KeyError or ValueError where they do not match."""
    for name, target in targets.items():
        if sources[name].shape != target.shape:
            raise ValueError(name)
        target.copy_(sources[name])


def copy_weights(encoder: Encoder, weights: Mapping[str, Tensor]) -> None:
    encoder.expect_bounds("feature_bounds" in weights)
    copy_into(encoder.state_dict(), weights)


class StoredEncoder:
    def __init__(self, path: AnyPath) -> None:
        self.contents = contents = part_folders.Contents(path)
        if "encoder" not in contents.manifest:
            raise UsageError(
                f"{path} holds plain embeddings, without an encoder. To build on its vectors, pass "
                "model.entities(t_env) as features."
            )
        self.is_classifier = contents.manifest.get("task") == CLASSIFICATION
        weights = contents.part("encoder")
        with contents.interpreting():
            facts = contents.manifest["encoder"]
            self.config = EncoderConfig(**facts["settings"])
            self._features, outputs, self._salt = (
                whole_number(facts[key]) for key in ("features", "outputs", "salt")
            )
            self._partitions = whole_number(facts["partitions"], least=1)
            # Nothing is allocated until the manifest's sizes are known to be the file's.
            with torch.device("meta"):
                self.encoder = Encoder(self.config, self._features, outputs, is_classifier=self.is_classifier)
                self.encoder.expect_bounds(facts.get("version") == _BOUNDED_VERSION)
            shapes = [
                {name: value.shape for name, value in part.items()}
                for part in (weights, self.encoder.state_dict())
            ]
            hops = len(self.config.neighbors or ())
            if shapes[0] != shapes[1] or not self.config.encoder or hops != self.config.layers:
                raise ValueError
            self.encoder.load_state_dict(
                {name: value.float().clone() for name, value in weights.items()}, assign=True
            )

    def check_features(self, graph: PartitionedGraph) -> None:
        if graph.feature_dim != self._features:
            raise DataError(
                f"The encoder was trained on {self._features or 'no'} features of a node, and this graph has "
                f"{graph.feature_dim or 'none'}. Pass features of the same kind."
            )

    def check_shape(self, config: EncoderConfig) -> None:
        stored, given = dataclasses.asdict(self.config), dataclasses.asdict(config)
        if changes := [
            f"{name}={stored[name]!r}" for name in _SHAPING_SETTINGS if stored[name] != given[name]
        ]:
            raise UsageError(
                f"The encoder in {self.contents.folder} has {', '.join(changes)}. Use the same layers."
            )

    def fill_inputs(self, graph: PartitionedGraph, partition: int, learned_ND: Tensor) -> None:
        """Overwrite the rows of the nodes that the stored model knows."""
        wanted = keys.name_keys(graph.names(partition), self._salt)
        for part, places in self._homes(wanted):
            with self.contents.interpreting():
                if part["vectors"].shape != (len(part["keys"]), learned_ND.shape[1]):
                    raise ValueError
                rows = keys.find(part["keys"].numpy(), wanted[places])
                found_ND = part["vectors"][torch.from_numpy(rows[rows >= 0])]
            learned_ND[torch.from_numpy(places[rows >= 0]).to(learned_ND.device)] = found_ND.to(learned_ND)

    def _homes(self, wanted: np.ndarray) -> Iterator[tuple[dict[str, Tensor], np.ndarray]]:
        homes = keys.partition_of(wanted, self._partitions)
        for home in np.unique(homes).tolist():
            yield self.contents.part(f"inputs-{home:05}"), np.flatnonzero(homes == home)

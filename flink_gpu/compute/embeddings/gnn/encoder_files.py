"""An encoder in a model's folder: the key `encoder` of its manifest, and the parts `encoder` and `inputs-N`.

The folder's entities are the encoder's outputs, so using a model needs none of this. Going on from it does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flink_gpu.checks import check_count
from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.gnn.config import EncoderConfig
from flink_gpu.compute.embeddings.gnn.encoder import Encoder
from flink_gpu.compute.embeddings.model_files import CLASSIFICATION, MODEL, copy_into
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.snapshots import NamedPart
from flink_gpu.errors import DataError, UsageError
from flink_gpu.storage.paths import AnyPath

# An encoder of this version has the weight `feature_bounds` too.
_BOUNDED_VERSION = 2
_SHAPING_SETTINGS = ("encoder", "layers", "hidden_dim", "embedding_dim", "heads", "residual")


def describe(encoder: Encoder, graph: PartitionedGraph) -> dict[str, Any]:
    settings = {name: getattr(encoder.config, name) for name in EncoderConfig.names()}
    shape = {"features": graph.feature_dim, "outputs": len(encoder.layers[-1].bias)}
    shape |= {} if encoder.feature_bounds is None else {"version": _BOUNDED_VERSION}
    return {"encoder": {"settings": settings, **shape, "salt": graph.salt, "partitions": graph.partitions}}


def weights_part(encoder: Encoder) -> NamedPart:
    # The parameters share one table, which safetensors refuses.
    return "encoder", {name: value.clone() for name, value in encoder.state_dict().items()}


def inputs_part(graph: PartitionedGraph, partition: int, learned_ND: Tensor) -> NamedPart:
    return f"inputs-{partition:05}", {"keys": graph.entity_part(partition)["keys"], "vectors": learned_ND}


def copy_weights(encoder: Encoder, weights: Mapping[str, Tensor]) -> None:
    encoder.expect_bounds("feature_bounds" in weights)
    copy_into(encoder.state_dict(), weights)


class StoredEncoder:
    def __init__(self, path: AnyPath) -> None:
        self.contents = contents = MODEL.at(path).open()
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
                check_count(facts[key], key, 0) for key in ("features", "outputs", "salt")
            )
            self._partitions = check_count(facts["partitions"], "partitions")
            # Nothing is allocated until the manifest's sizes are known to be the file's.
            with torch.device("meta"):
                self.encoder = Encoder(self.config, self._features, outputs, is_classifier=self.is_classifier)
                self.encoder.expect_bounds(facts.get("version") == _BOUNDED_VERSION)
            both = weights, self.encoder.state_dict()
            shapes = [{name: value.shape for name, value in part.items()} for part in both]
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
        for home, places in keys.by_home(keys.partition_of(wanted, self._partitions)):
            part = self.contents.part(f"inputs-{home:05}")
            with self.contents.interpreting():
                if part["vectors"].shape != (len(part["keys"]), learned_ND.shape[1]):
                    raise ValueError
                rows = keys.find(part["keys"].numpy(), wanted[places])
                found_ND = part["vectors"][torch.from_numpy(rows[rows >= 0])]
            learned_ND[torch.from_numpy(places[rows >= 0]).to(learned_ND.device)] = found_ND.to(learned_ND)

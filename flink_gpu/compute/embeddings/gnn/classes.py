"""Node classification: a softmax over the encoder's outputs at the labelled nodes."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.edges import name_part
from flink_gpu.compute.embeddings.gnn.classifier import NodeClasses
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig, EncoderConfig
from flink_gpu.compute.embeddings.gnn.labels import LabelPieces, Labels
from flink_gpu.compute.embeddings.gnn.network import Network, OutputsOf
from flink_gpu.compute.embeddings.gnn.regions import Region
from flink_gpu.compute.embeddings.history import ClassifierEpoch
from flink_gpu.compute.embeddings.model_files import CLASSIFICATION
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.placement import Budget
from flink_gpu.compute.fitting.settings import Settings
from flink_gpu.errors import DataError, UsageError
from flink_gpu.storage.part_folders import Contents, Parts
from flink_gpu.storage.paths import AnyPath

_LABEL_BYTES = 48


class ClassObjective:
    is_classifier = True

    def __init__(
        self,
        graph: PartitionedGraph,
        config: ClassifierConfig,
        labels: LabelPieces,
        validation: LabelPieces | None = None,
    ) -> None:
        self.graph = graph
        self._labels = known = Labels.read(labels, graph.ids, "labels")
        self._validation = held_out = (
            None if validation is None else Labels.read(validation, graph.ids, "validation")
        )
        if len(known.classes) < 2:
            raise DataError(
                f"Every labelled node has the label {known.classes.names[0].as_py()[:80]!r}. "
                "Label some nodes of another class."
            )
        if held_out is not None and (shared := int(torch.isin(held_out.nodes_U, known.nodes_U).sum())):
            raise DataError(
                f"{shared:,} validation nodes are in labels too, so their accuracy would mean nothing. "
                "Remove them from one of the two."
            )
        self.examples, self.outputs = len(known.nodes_U), len(known.classes)
        self.validates = held_out is not None
        config = config.for_nodes(self.examples, has_features=graph.feature_dim > 0)
        self._config = config = dataclasses.replace(config, partitions=graph.partitions)
        self.encoder: EncoderConfig = config
        self.config = config.training()
        self.settings: Sequence[Settings] = [config]
        self.seeds = min(config.batch_size or 1, self.examples)
        digest = hashlib.sha256(graph.fingerprint.encode())
        for part in filter(None, (known, held_out)):
            for tensor in (part.nodes_U, part.classes_U, *name_part(part.classes.names).values()):
                digest.update(tensor.numpy().tobytes())
        self.fingerprint = digest.hexdigest()

    def reserve(self, budget: Budget) -> int:
        return _LABEL_BYTES * (self.examples + (len(self._validation.nodes_U) if self._validation else 0))

    def open(self, network: Network) -> None:
        self._network = network
        self.loss = torch.zeros((), dtype=torch.float64, device=network.device)

    def steps(self, seed: int) -> Generator[float, None, None]:
        """Each epoch deals the partitions into bufferfuls anew, so a node meets other neighbours.

        A batch may span several of them, which makes a step the same at any buffer size.
        """
        network, labels, device = self._network, self._labels, self._network.device
        generator = torch.Generator(device).manual_seed(seed)
        order = np.random.default_rng(seed).permutation(self.graph.partitions).tolist()
        states = [sorted(order[at : at + network.capacity]) for at in range(0, len(order), network.capacity)]
        states = [state for state in states if any(len(labels.nodes_U[self._span(labels, p)]) for p in state)]
        batch_size = math.ceil(self.examples / math.ceil(self.examples / self.seeds))
        pending = 0
        for region in network.visit(states):
            rest_U2 = self._labelled(region).to(device)
            rest_U2 = rest_U2[torch.randperm(len(rest_U2), generator=generator, device=device)]
            while len(rest_U2):
                nodes_U, classes_U = rest_U2[: batch_size - pending].T
                rest_U2 = rest_U2[batch_size - pending :]
                loss = cross_entropy(network.encode(nodes_U, generator), classes_U, reduction="sum")
                network.backward(loss)
                self.loss += loss.detach()
                pending += len(nodes_U)
                if pending == batch_size:
                    network.step(pending)
                    pending = 0
                yield len(nodes_U)
        if pending:
            network.step(pending)

    def record(self, measured: Mapping[str, Any], outputs_of: OutputsOf | None) -> ClassifierEpoch:
        if outputs_of is None or self._validation is None:
            return ClassifierEpoch(**measured)
        held_out, right, loss = self._validation, 0, 0.0
        classes_U = held_out.numbered_as(self._labels.classes)
        for partition in range(self.graph.partitions):
            span = self._span(held_out, partition)
            rows_U = (held_out.nodes_U[span] - self.graph.starts[partition]).to(self._network.device)
            logits_UK = outputs_of(partition)[rows_U].cpu()
            right += int((logits_UK.argmax(1) == classes_U[span]).sum())
            loss += cross_entropy(
                logits_UK.double(), classes_U[span], ignore_index=-1, reduction="sum"
            ).item()
        nodes = len(classes_U)
        return ClassifierEpoch(**measured, accuracy=right / nodes, validation_loss=loss / nodes)

    def work(self) -> str:
        return (
            f"a {self.encoder.encoder} encoder and {self.examples:,} labels on {self.graph.entities:,} nodes"
        )

    def facts(self) -> dict[str, Any]:
        return {
            "labelled_nodes": self.examples,
            "classes": self.outputs,
            "unseen_labels": self._labels.unseen + (self._validation.unseen if self._validation else 0),
        }

    def description(self) -> dict[str, Any]:
        config = dataclasses.asdict(self._config)
        return {"task": CLASSIFICATION, "config": config, "integer_labels": self._labels.are_integers}

    def parts(self) -> Parts:
        return {"classes": name_part(self._labels.classes.names)}

    def optimizer_state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, checkpoint: Contents) -> tuple[ClassifierEpoch, ...]:
        with checkpoint.interpreting():
            return model_files.read_history(checkpoint.manifest, ClassifierEpoch)

    def adopt(self, path: AnyPath) -> None:
        if not NodeClasses(path).classes.names.equals(self._labels.classes.names):
            raise UsageError(f"{path} has other classes than these labels, so it cannot start this run.")

    def _span(self, labels: Labels, partition: int) -> slice:
        return labels.span(*self.graph.starts[partition : partition + 2])

    def _labelled(self, region: Region) -> Tensor:
        """The region's labelled nodes, each beside its class."""
        labels, parts = self._labels, []
        for partition, start in region.starts.items():
            span = self._span(labels, partition)
            nodes_U = labels.nodes_U[span] + (start - self.graph.starts[partition])
            parts.append(torch.stack([nodes_U, labels.classes_U[span]], 1))
        return torch.cat(parts)

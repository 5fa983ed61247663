"""What the training loop asks of link prediction and of node classification."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gnn.config import EncoderConfig
from flink_gpu.compute.embeddings.gnn.network import Network, OutputsOf
from flink_gpu.compute.embeddings.history import GraphEpoch
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.placement import Budget
from flink_gpu.compute.fitting.settings import Settings
from flink_gpu.storage.part_folders import Contents, Parts
from flink_gpu.storage.paths import AnyPath


class Objective(Protocol):
    graph: PartitionedGraph
    config: TrainingConfig
    encoder: EncoderConfig
    settings: Sequence[Settings]
    """Those that the model records."""
    is_classifier: bool
    validates: bool
    fingerprint: str
    """Changes with any data that training or validation reads."""
    outputs: int
    """The floats that the encoder gives a node."""
    seeds: int
    """The most nodes that a step encodes."""
    examples: int
    """The edges or labelled nodes of an epoch."""
    loss: Tensor
    """The sum of the steps' losses, which the loop reads and sets back to zero."""

    def reserve(self, budget: Budget) -> int:
        """Fit validation to the budget, and return the bytes that the task needs beside the network."""

    def open(self, network: Network) -> None:
        """Allocate the task's own parameters. The methods below come after this."""

    def steps(self, seed: int) -> Generator[float, None, None]:
        """Train an epoch, yielding each step's number of examples."""

    def record(self, measured: Mapping[str, Any], outputs_of: OutputsOf | None) -> GraphEpoch:
        """The epoch's record, validated if there are outputs."""

    def work(self) -> str:
        """What is trained, in words."""

    def facts(self) -> dict[str, Any]: ...

    def description(self) -> dict[str, Any]:
        """What it adds to the manifest."""

    def parts(self) -> Parts: ...

    def optimizer_state(self) -> dict[str, Tensor]: ...

    def restore(self, checkpoint: Contents) -> tuple[GraphEpoch, ...]:
        """Take `parts` from a checkpoint of this run, and return its history."""

    def adopt(self, path: AnyPath) -> None:
        """Take `parts` from another model, or refuse it."""

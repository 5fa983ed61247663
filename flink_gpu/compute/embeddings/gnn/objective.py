"""What the training loop asks of link prediction and of node classification."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from torch import Tensor

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.epochs import History
from flink_gpu.compute.embeddings.gnn.config import EncoderConfig
from flink_gpu.compute.embeddings.gnn.network import Network, OutputsOf
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.placement import Budget
from flink_gpu.storage import part_folders
from flink_gpu.storage.paths import AnyPath


class Objective(Protocol):
    graph: PartitionedGraph
    config: TrainingConfig
    encoder: EncoderConfig
    history: History
    is_classifier: bool
    validates: bool
    fingerprint: str
    """Changes with any data that training or validation reads."""
    outputs: int
    """The floats that the encoder gives a node."""
    seeds: int
    """The most nodes that a step encodes."""
    examples: int
    """The terms of an epoch's loss."""
    loss: Tensor
    """The sum of the steps' losses, which the loop reads and sets back to zero."""

    def reserve(self, budget: Budget) -> int:
        """Fit validation to the budget, and return the bytes that the task needs beside the network."""

    def open(self, network: Network) -> None:
        """Allocate the task's own parameters. The methods below come after this."""

    def steps(self, seed: int) -> Iterator[float]:
        """Train an epoch, yielding each step's number of examples."""

    def record(self, measured: Mapping[str, Any], outputs_of: OutputsOf | None) -> Any:
        """The epoch's entry in `history`, validated if there are outputs."""

    def settings(self) -> dict[str, Any]: ...

    def facts(self) -> dict[str, Any]: ...

    def describe(self, facts: Mapping[str, Any]) -> dict[str, Any]: ...

    def parts(self) -> part_folders.Parts: ...

    def optimizer_state(self) -> dict[str, Tensor]: ...

    def restore(self, checkpoint: part_folders.Contents) -> None:
        """Take `parts` and the history from a checkpoint of this run."""

    def adopt(self, path: AnyPath) -> None:
        """Take `parts` from another model, or refuse it."""

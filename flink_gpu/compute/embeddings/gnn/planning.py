"""What an encoder needs of memory, and the placement that follows from it."""

from __future__ import annotations

import dataclasses
import math
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gnn.config import EncoderConfig
from flink_gpu.compute.embeddings.partitioned import placement
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.placement import Budget, BufferPlan, Footprint
from flink_gpu.compute.embeddings.partitioned.swapping import DiskStore, MemoryStore, PartitionStore
from flink_gpu.errors import OutOfMemoryError

# At the peak of sorting an edge into both of its ends' lists, beside the edges in training.
_EDGE_BYTES = 160
# Matrices with a row for each node: of a region during inference, and of a layer during a step.
_INFERENCE_COPIES, _STEP_COPIES = 6, 4
_INFERENCE_SHARE = 8


class OutputShelf:
    """A float32 matrix of `width` columns for each partition, wherever `store` keeps them."""

    def __init__(self, sizes: list[int], width: int, store: PartitionStore, device: torch.device) -> None:
        self._sizes, self._width, self._store, self._device = sizes, width, store, device

    def put(self, partition: int, rows_ND: Tensor) -> None:
        assert rows_ND.shape == (self._sizes[partition], self._width)
        self._store.write(partition, {"rows": rows_ND.contiguous()})

    def get(self, *partitions: int) -> Tensor:
        sizes = [self._sizes[partition] for partition in partitions]
        rows_ND = torch.empty((sum(sizes), self._width), dtype=torch.float32, device=self._device)
        for partition, part in zip(partitions, rows_ND.split(sizes), strict=True):
            self._store.read(partition, {"rows": part})
        return rows_ND


@dataclass(frozen=True)
class MemoryPlan:
    plan: BufferPlan
    group: int
    """How many partitions make a region of inference."""
    device: torch.device
    swap_folder: Path

    def store(self, row_bytes: int, *, uncached: bool = True) -> PartitionStore:
        if self.plan.placement != "disk":
            return MemoryStore(self.device if self.plan.placement == "device" else torch.device("cpu"))
        extents = {partition: size * row_bytes for partition, size in enumerate(self.plan.sizes)}
        return DiskStore(self.swap_folder, extents, uncached=uncached)

    def shelf(self, width: int, stack: ExitStack) -> OutputShelf:
        # Inference reads a partition once for each region, so the operating system may cache it.
        store = stack.enter_context(closing(self.store(4 * width, uncached=False)))
        return OutputShelf(list(self.plan.sizes), width, store, self.device)


def stored_row_bytes(config: TrainingConfig, encoder: EncoderConfig, outputs: int) -> int:
    """A node's learned input, its optimizer state, its degree, and each layer's message and output."""
    learned = encoder.embedding_dim or 0
    trained = TrainingConfig(model="dot", dim=learned or 1, optimizer=config.optimizer).row_bytes
    return (trained if learned else 0) + 4 * (1 + 2 * sum(encoder.widths(0, outputs)[1:]))


def lay_out(
    graph: PartitionedGraph,
    config: TrainingConfig,
    encoder: EncoderConfig,
    *,
    outputs: int,
    seeds: int,
    task_bytes: int,
    budget: Budget,
    device: torch.device,
    swap_folder: Path,
) -> MemoryPlan:
    """The largest buffer that fits with its neighbour lists, where a step encodes `seeds` nodes."""
    widths = encoder.widths(graph.feature_dim, outputs)
    partitions, largest, edges = graph.partitions, max(graph.sizes), graph.edge_counts["train"]

    def list_bytes(held: int) -> int:
        return math.ceil(_EDGE_BYTES * edges * min(held / partitions, 1) ** 2)

    def inference_bytes(group: int) -> int:
        rows = 4 * largest * (group * _INFERENCE_COPIES * max(widths[1:]) + widths[0])
        return rows + list_bytes(2 * group) * (encoder.heads or 1)

    def step_bytes(held: int) -> int:
        nodes, total = seeds, seeds * outputs
        for fanout, width in zip(encoder.neighbors or (), widths[-2::-1], strict=True):
            nodes = min(nodes * (1 + (fanout if fanout > 0 else held * largest)), held * largest)
            total += nodes * width
        return 4 * _STEP_COPIES * total

    room = (budget.device or budget.host) // _INFERENCE_SHARE
    group = max((group for group in range(1, partitions + 1) if inference_bytes(group) <= room), default=1)
    # Two matrices a layer, each with its gradient, and Adam's state and work.
    weight_bytes = 4 * 2 * 8 * sum(map(math.prod, pairwise(widths)))

    def attempt(capacity: int) -> MemoryPlan:
        work = max(step_bytes(capacity), inference_bytes(group))
        footprint = Footprint(
            learned_row_bytes=stored_row_bytes(config, encoder, outputs),
            constant_row_bytes=4 * graph.feature_dim,
            fixed_bytes=task_bytes + weight_bytes + list_bytes(capacity) + work,
            name_bytes=graph.name_bytes,
        )
        fixed = config if capacity == 1 else dataclasses.replace(config, buffer_partitions=capacity)
        return MemoryPlan(placement.choose(fixed, graph.sizes, footprint, budget), group, device, swap_folder)

    if config.buffer_partitions or partitions == 1 or config.placement == "device":
        return attempt(config.buffer_partitions or partitions)
    for capacity in [*([] if config.placement else [partitions]), *range(partitions // 2, 2, -1)]:
        with suppress(OutOfMemoryError):
            return attempt(capacity)
    return attempt(2)

"""An encoder with its inputs, which stay in a partition buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.epochs import epoch_seed
from flink_gpu.compute.embeddings.gnn.encoder import Encoder, EncoderOptimizer
from flink_gpu.compute.embeddings.gnn.layerwise import Layerwise
from flink_gpu.compute.embeddings.gnn.neighborhoods import NeighborSampler
from flink_gpu.compute.embeddings.gnn.planning import MemoryPlan
from flink_gpu.compute.embeddings.gnn.regions import Region
from flink_gpu.compute.embeddings.partitioned.buffer import PartitionBuffer, buffer_rows
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.swapping import Tables
from flink_gpu.kernels.sparse_update import SparseOptimizer

FEATURES, LEARNED = "features", "learned"
OutputsOf = Callable[[int], Tensor]


class Network:
    """`config` gives the optimizer of the learned inputs. `stack` closes the buffer and the shelves."""

    def __init__(
        self,
        graph: PartitionedGraph,
        encoder: Encoder,
        config: TrainingConfig,
        layout: MemoryPlan,
        stack: ExitStack,
    ) -> None:

        self.graph, self.encoder, self.device = graph, encoder, layout.device
        self.plan, self.capacity = layout.plan, layout.plan.capacity
        self._config, self._optimizer = config, EncoderOptimizer(encoder)
        self.state = {f"encoder.{name}": value for name, value in self._optimizer.state.items()}
        """The optimizers' tensors that have no row for each node."""
        self.start: Callable[[int, Tables], None] = self.start_at_random
        """Fills a partition's learned tables when they are first needed."""

        rows, width = buffer_rows(graph.sizes, self.capacity), encoder.config.embedding_dim or 0
        self._tables: dict[str, Tensor] = {}
        self.learns_inputs = width > 0
        if self.learns_inputs:
            assert config.learning_rate
            table = self._tables[LEARNED] = torch.zeros((rows, width), device=self.device)
            self._inputs = SparseOptimizer(table, config.optimizer, config.learning_rate, native=config.fused)
            for name, value in self._inputs.state.items():
                (self._tables if value.dim() else self.state)[f"{LEARNED}.{name}"] = value
        store = layout.store(sum(4 * table.shape[1] for table in self._tables.values()))
        if graph.feature_dim:
            self._tables[FEATURES] = torch.empty((rows, graph.feature_dim), device=self.device)
        self.buffer = stack.enter_context(
            PartitionBuffer(graph.sizes, self.capacity, self._tables, store, self._fill, read_only=[FEATURES])
        )
        self._inference = Layerwise(graph, encoder, layout, stack)
        self._sampled: tuple[int, ...] = ()

    def visit(self, states: Sequence[Sequence[int]]) -> Iterator[Region]:
        """Bring each set of partitions into the buffer. `encode` then takes that region's node numbers."""
        for at in self.buffer.visit(states):
            region = Region(self.graph, states[at], self.device)
            self._rows_N = self.buffer.row_numbers(region.partitions)
            if region.partitions != self._sampled:
                self._sampled = region.partitions
                self._degrees_N = self._inference.degrees(*region.partitions)
                self._sampler = NeighborSampler(
                    region.neighbors_in(region), self.encoder.config.neighbors or ()
                )
            yield region

    def encode(self, seeds_U: Tensor, generator: torch.Generator, hidden_T2: Tensor | None = None) -> Tensor:
        """The outputs of distinct nodes from a sample of their neighbourhood, ready for `backward`."""
        nodes_S, blocks = self._sampler.sample(seeds_U, generator, hidden_T2)
        self._rows_S = self._rows_N[nodes_S]
        features_SF, self._learned_SD = (
            self._tables[name].index_select(0, self._rows_S) if name in self._tables else None
            for name in (FEATURES, LEARNED)
        )
        if self._learned_SD is not None:
            self._learned_SD.requires_grad_()
        inputs_SD = self.encoder.inputs(features_SF, self._learned_SD)
        return self.encoder(inputs_SD, self._degrees_N[nodes_S], blocks, generator)

    def backward(self, result: Tensor, gradient: Tensor | None = None) -> None:
        """Update the learned inputs of the last `encode`, and keep the layers' gradients for `step`."""
        result.backward(gradient)
        if self._learned_SD is not None and self._learned_SD.grad is not None:
            self._inputs.step(self._rows_S, self._learned_SD.grad)

    def step(self, examples: int) -> None:
        self._optimizer.step(examples)

    def learned_rows(self, partition: int) -> dict[str, Tensor]:
        """The learned inputs and their optimizer's state, until the next call."""
        return {name: rows for name, rows in self.buffer.latest(partition).items() if name != FEATURES}

    def outputs(self) -> OutputsOf:
        """Every node's exact output, by partition."""

        def inputs_of(partition: int) -> Tensor:
            rows = self.buffer.latest(partition)
            return self.encoder.inputs(rows.get(FEATURES), rows.get(LEARNED))

        return self._inference.run(inputs_of)

    def start_at_random(self, partition: int, rows: Tables) -> None:
        assert self._config.init_scale
        generator = torch.Generator(self.device).manual_seed(epoch_seed(self._config, 0, partition + 1))
        for values in rows.values():
            values.zero_()
        rows[LEARNED].normal_(0, self._config.init_scale, generator=generator)

    def _fill(self, partition: int, rows: Tables) -> None:
        if FEATURES in rows:
            rows[FEATURES].copy_(self.graph.features(partition))
        if LEARNED in rows:
            self.start(partition, {name: values for name, values in rows.items() if name != FEATURES})

"""Training an encoder for either objective, in memory or from the partition buffer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.checkpoints import Checkpoints
from flink_gpu.compute.embeddings.epochs import epoch_seed, within_budget
from flink_gpu.compute.embeddings.gnn import encoder_files
from flink_gpu.compute.embeddings.gnn.encoder import Encoder
from flink_gpu.compute.embeddings.gnn.encoder_files import StoredEncoder
from flink_gpu.compute.embeddings.gnn.network import LEARNED, Network, OutputsOf
from flink_gpu.compute.embeddings.gnn.objective import Objective
from flink_gpu.compute.embeddings.gnn.planning import lay_out
from flink_gpu.compute.embeddings.gnn.scaling import scale_features
from flink_gpu.compute.embeddings.history import GraphEpoch
from flink_gpu.compute.embeddings.model_files import CLASSIFICATION, copy_into
from flink_gpu.compute.embeddings.partitioned.buffer import SwapCounts
from flink_gpu.compute.embeddings.partitioned.placement import Budget, swap_folder_of
from flink_gpu.compute.embeddings.partitioned.snapshots import (
    NamedPart,
    SnapshotTrainer,
    describe_shards,
    entity_shard,
)
from flink_gpu.compute.embeddings.partitioned.swapping import Tables
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import UsageError
from flink_gpu.kernels.precision import float32_products
from flink_gpu.storage.part_folders import Contents


def train(
    goal: Objective, device: torch.device, request: TrainingRequest, budget: Budget | None = None
) -> None:
    """Train, and leave the model in the request's folder. With validation, it is the best epoch's."""
    graph, config = goal.graph, goal.config
    checkpoints, history = Checkpoints(request, goal.fingerprint), tuple[GraphEpoch, ...]()
    checkpoint = checkpoints.to_resume(config, goal.settings, CLASSIFICATION if goal.is_classifier else None)
    budget = budget or Budget.of(config, device)
    with within_budget(device), ExitStack() as stack:
        layout = lay_out(
            graph,
            config,
            goal.encoder,
            outputs=goal.outputs,
            seeds=goal.seeds,
            task_bytes=goal.reserve(budget),
            budget=budget,
            device=device,
            swap_folder=swap_folder_of(config, request.folder),
        )
        with device:
            encoder = Encoder(goal.encoder, graph.feature_dim, goal.outputs, is_classifier=goal.is_classifier)
        encoder.initialize(torch.Generator(device).manual_seed(epoch_seed(config, 0)))
        featureless = scale_features(graph, encoder)
        trainer = _EncoderTrainer(goal, Network(graph, encoder, config, layout, stack), request, featureless)
        if checkpoint is not None:
            history = trainer.restore(checkpoint)
        elif request.warm_start is not None:
            trainer.adopt(StoredEncoder(request.warm_start))
        learned = 4 * (goal.encoder.embedding_dim or 0) * graph.entities
        model = 4 * goal.outputs * graph.entities + learned + graph.name_bytes
        sizes = model, learned * {"adagrad": 1, "adam": 2}.get(config.optimizer, 0)
        trainer.fit(
            checkpoints, history, sizes, goal.validates, plan=layout.plan.describe(), work=goal.work()
        )


class _EncoderTrainer(SnapshotTrainer[GraphEpoch]):
    def __init__(self, goal: Objective, network: Network, request: TrainingRequest, featureless: int) -> None:
        super().__init__(goal.config, network.device, request, Group(), goal.examples)
        self._goal, self._network = goal, network
        self._outputs_of: OutputsOf | None = None
        self._advice = f"Lower encoder_learning_rate from {goal.encoder.encoder_learning_rate:g}"
        self._advice += f", or learning_rate from {rate:g}." if (rate := goal.config.learning_rate) else "."
        goal.open(network)
        self.facts = {
            "encoder": goal.encoder.encoder,
            "edges": goal.graph.edge_counts["train"],
            "device": str(network.device),
            "placement": network.plan.placement,
            "buffer_partitions": network.capacity,
            "nodes_without_features": featureless,
            **goal.facts(),
        }

    def restore(self, checkpoint: Contents) -> tuple[GraphEpoch, ...]:
        def start(partition: int, rows: Tables) -> None:
            with checkpoint.interpreting():
                learned = {LEARNED: checkpoint.part(f"inputs-{partition:05}")["vectors"]}
                state = checkpoint.part(f"optimizer-{partition:05}") if len(rows) > 1 else {}
                copy_into(rows, learned | state)

        self._network.start = start
        history = self._goal.restore(checkpoint)
        with checkpoint.interpreting():
            encoder_files.copy_weights(self._network.encoder, checkpoint.part("encoder"))
            copy_into(self._optimizer_state(), checkpoint.part("optimizer"))
        return history

    def adopt(self, old: StoredEncoder) -> None:
        goal, network = self._goal, self._network

        def start(partition: int, rows: Tables) -> None:
            network.start_at_random(partition, rows)
            old.fill_inputs(goal.graph, partition, rows[LEARNED])

        if old.is_classifier != goal.is_classifier:
            raise UsageError(
                f"{old.contents.folder} was trained for the other task, so it cannot start this one."
            )
        old.check_features(goal.graph)
        old.check_shape(goal.encoder)
        goal.adopt(old.contents.folder)
        encoder_files.copy_weights(network.encoder, old.encoder.state_dict())
        network.start = start

    def train_epoch(self, number: int) -> GraphEpoch:
        goal, self._outputs_of = self._goal, None
        counts = self._network.buffer.traffic = SwapCounts()
        steps = goal.steps(epoch_seed(goal.config, number))
        measured = self._take_steps(number, steps, goal.loss, terms=1 if goal.is_classifier else 2)
        measured |= {"swaps": counts.swaps, "waited_seconds": counts.waited_seconds}
        self._outputs_of = self._outputs(number) if goal.validates else None
        return goal.record(measured, self._outputs_of)

    def _outputs(self, number: int) -> OutputsOf:
        with float32_products(self._device, "fp32"):
            outputs_of = self._network.outputs()

        def checked(partition: int) -> Tensor:
            self._check_weights(number, outputs_ND := outputs_of(partition))
            return outputs_ND

        return checked

    def _parts(self, *, with_optimizer: bool) -> Iterator[NamedPart]:
        graph, network = self._goal.graph, self._network
        outputs_of = self._outputs_of or self._outputs(len(self.loop.history))
        for partition in range(graph.partitions):
            shard = entity_shard(graph, partition, outputs_of(partition))
            yield f"entities-{partition:05}", shard
            if network.learns_inputs:
                rows = network.learned_rows(partition)
                yield encoder_files.inputs_part(graph, partition, rows.pop(LEARNED))
                if with_optimizer and rows:
                    yield f"optimizer-{partition:05}", rows
        yield encoder_files.weights_part(network.encoder)
        yield from self._goal.parts().items()
        if with_optimizer:
            yield "optimizer", self._optimizer_state()

    def _optimizer_state(self) -> dict[str, Tensor]:
        return self._network.state | self._goal.optimizer_state()

    def _description(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        goal = self._goal
        described = describe_shards(goal.config, goal.graph, facts, self.loop.history) | goal.description()
        return described | encoder_files.describe(self._network.encoder, goal.graph)

"""Training a partitioned graph, on one rank of a gang."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.checkpoints import Checkpoints, with_resumed
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.epochs import (
    describe_edges,
    epoch_seed,
    in_training,
    trainable_copy,
    within_budget,
)
from flink_gpu.compute.embeddings.history import Epoch
from flink_gpu.compute.embeddings.model_files import copy_into, read_history
from flink_gpu.compute.embeddings.module_decoders import make_decoder
from flink_gpu.compute.embeddings.n3_trials import SCRATCH_BYTES, with_chosen_n3
from flink_gpu.compute.embeddings.partitioned import placement
from flink_gpu.compute.embeddings.partitioned.buffer import PartitionBuffer, SwapCounts, buffer_rows
from flink_gpu.compute.embeddings.partitioned.feed import EdgeFeed, EdgePiece
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.handover import Handover, Replicas
from flink_gpu.compute.embeddings.partitioned.hubs import Hubs, hub_count
from flink_gpu.compute.embeddings.partitioned.ordering import Visit, schedule
from flink_gpu.compute.embeddings.partitioned.placement import Budget, Footprint, swap_folder_of
from flink_gpu.compute.embeddings.partitioned.smoothing import PartitionSmoother
from flink_gpu.compute.embeddings.partitioned.snapshots import (
    NamedPart,
    SnapshotTrainer,
    describe_shards,
    entity_shard,
)
from flink_gpu.compute.embeddings.partitioned.swapping import Tables
from flink_gpu.compute.embeddings.partitioned.validation import Validator
from flink_gpu.compute.embeddings.sampling import EdgeBatch, Sampler
from flink_gpu.compute.embeddings.stepping import Stepper, choose_path
from flink_gpu.compute.embeddings.trainer import bytes_needed
from flink_gpu.compute.embeddings.warm_start import WarmStart
from flink_gpu.compute.fitting.modules import restore_module
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.distributed.collectives import Group
from flink_gpu.storage.part_folders import Contents, Entry, PartFolder

# Between two merges of the relations. A GPU's step is too short to hide a collective behind a few.
_STEPS_APART = {"cpu": 4, "cuda": 32}
_ENTITY_STATE = "entities."


def train(
    graph: PartitionedGraph,
    config: TrainingConfig,
    device: torch.device,
    request: TrainingRequest,
    *,
    group: Group | None = None,
    budget: Budget | None = None,
    module: torch.nn.Module | None = None,
) -> None:
    """Train, and leave the model in the request's folder. Every rank of `group` calls this."""
    group, edges = group or Group(), graph.edge_counts["train"]
    given, sizes = with_resumed("n3", config, request), (graph.entities, len(graph.relations), edges)
    config = dataclasses.replace(
        given.for_graph(graph.entities, edges, sizes[1]), partitions=graph.partitions
    )
    budgets = group.all_gather_objects(budget or Budget.of(config, device, group.size))
    least = Budget(min(b.host for b in budgets), min((b.device for b in budgets if b.device), default=None))
    if given.n3 is None and bytes_needed(config, graph.entities, edges) + SCRATCH_BYTES <= (
        least.device or least.host
    ):
        # Every rank runs the trials, so that none waits for long. Rounding may differ between them.
        with within_budget(device):
            config = group.all_gather_objects(with_chosen_n3(config, graph.training_edges, sizes, device))[0]
    checkpoints = Checkpoints(request, graph.fingerprint)
    checkpoint, history = checkpoints.to_resume(config, [config]), tuple[Epoch, ...]()
    with within_budget(device), ExitStack() as stack:
        trainer = _PartitionTrainer(graph, config, device, request, group, least, module)
        trainer.open_files(swap_folder_of(config, request.folder), stack)
        if checkpoint is not None:
            history = trainer.restore(checkpoint)
        elif request.warm_start is not None:
            trainer.adopt(WarmStart(request.warm_start, config, module))
        trainer.share()
        work = describe_edges(trainer.facts["step_path"], edges, graph.entities, len(graph.relations))
        trainer.fit(
            checkpoints, history, trainer.sizes(), graph.validates, plan=trainer.plan.describe(), work=work
        )


class _PartitionTrainer(SnapshotTrainer[Epoch]):
    def __init__(
        self,
        graph: PartitionedGraph,
        config: TrainingConfig,
        device: torch.device,
        request: TrainingRequest,
        group: Group,
        budget: Budget,
        module: torch.nn.Module | None,
    ) -> None:
        super().__init__(config, device, request, group, graph.edge_counts["train"])
        self._graph, relations = graph, len(graph.relations)
        self._smoother = PartitionSmoother(graph, config.smoothing) if config.smoothing else None
        self._validator = Validator(graph, config, budget, group, self._smoother) if graph.validates else None
        footprint = Footprint.of(config, graph.entities, relations, self._examples, graph.name_bytes)
        # A gang keeps a second copy, to merge against.
        hub_bytes = min(group.size, 2) * hub_count(graph.sizes) * footprint.learned_row_bytes
        fixed_bytes = footprint.fixed_bytes + hub_bytes + (self._validator.bytes if self._validator else 0)
        footprint = dataclasses.replace(footprint, fixed_bytes=fixed_bytes)
        self.plan = plan = placement.choose(config, graph.sizes, footprint, budget, group.size)
        self._step_config = config.for_steps(self._examples)
        self._hub_count = hub_count(graph.sizes) if plan.capacity < graph.partitions else 0
        rows = buffer_rows(graph.sizes, plan.capacity, group.size) + self._hub_count
        path = choose_path(self._step_config, max(rows, 2), relations, device)
        if config.sampler == "all":
            # The negatives are the buffer's entities, whose number changes.
            path = dataclasses.replace(path, graphed=False)
        self._module = trainable_copy(module, device)
        self._decoder = make_decoder(config.model, self._module)
        self._entities_ED = torch.empty((rows, config.dim), dtype=torch.float32, device=device)
        shape = config.relation_rows(relations), self._decoder.relation_dim(config.dim)
        self._relations_RD = self._randomise(self._entities_ED.new_empty(shape), 0)
        self._stepper = Stepper(config, self._decoder, self._entities_ED, self._relations_RD, path)
        self._checkpoint: Contents | None = None
        self._warm_start: WarmStart | None = None
        self.facts = {
            "edges": self._examples,
            "device": str(device),
            "step_path": str(self._stepper.path),
            "unseen_validation_edges": graph.unseen["validation"],
            "placement": plan.placement,
            "buffer_partitions": plan.capacity,
            "hubs": self._hub_count,
            "workers": group.size,
            "has_loops": graph.has_loops,
        }

    def open_files(self, swap_folder: Path, stack: ExitStack) -> None:
        state = self._stepper.state()
        by_row = {name for name, value in state.items() if name.startswith(_ENTITY_STATE) and value.dim()}
        self._shared_state = {name: value for name, value in state.items() if name not in by_row}
        tables = {"vectors": self._entities_ED} | {name: state[name] for name in sorted(by_row)}
        self._hubs = Hubs(self._graph, self._hub_count, tables)
        self._randomise(self._hubs.tables["vectors"], self._graph.partitions + 1)
        tables = {name: table[: len(table) - self._hub_count] for name, table in tables.items()}
        store = self.plan.make_store(self._device, swap_folder, self._group.rank)
        self._buffer = PartitionBuffer(
            self._graph.sizes, self.plan.capacity, tables, store, self._fill, ranks=self._group.size
        )
        self._exchange = Handover(self._buffer, self._group)
        stack.enter_context(self._buffer)
        plan = self.plan
        self._feed = EdgeFeed(self._graph, plan.edges_at_once, keep=plan.keeps_edges, device=self._device)
        stack.enter_context(self._feed.with_hubs(self._hubs, swap_folder))

    def restore(self, checkpoint: Contents) -> tuple[Epoch, ...]:
        self._checkpoint = checkpoint
        if self._module is not None:
            restore_module(self._module, checkpoint.part("decoder"))
        with checkpoint.interpreting():
            copy_into({"vectors": self._relations_RD}, checkpoint.part("relations"))
            copy_into(self._shared_state, checkpoint.part("optimizer") if self._shared_state else {})
            for partition in range(self._graph.partitions):
                rows, trained = self._hubs.of(partition)
                if len(rows):
                    copy_into(trained, {name: table[rows] for name, table in self._stored(partition).items()})
            return read_history(checkpoint.manifest, Epoch)

    def adopt(self, warm_start: WarmStart) -> None:
        self._warm_start = warm_start
        warm_start.fill_relations(self._graph.relations, self._relations_RD, self._module)
        for partition in range(self._graph.partitions):
            rows, trained = self._hubs.of(partition)
            warm_start.fill_entities(self._graph.names(partition).take(rows.numpy()), trained["vectors"])

    def share(self) -> None:
        """Give all ranks the first one's copy of what each holds."""
        module = torch.nn.Module() if self._module is None else self._module
        weights = {f"decoder.{name}": value for name, value in module.state_dict().items()}
        shared = {"relations": self._relations_RD, **weights, **self._shared_state, **self._hubs.tables}
        # A sum of changes is what one worker would have done. But where every rank has made the same
        # correction, more than twice their mean would overshoot by more than the error.
        trained = ["relations", "vectors", *(f"decoder.{name}" for name, _ in module.named_parameters())]
        sums = [name for name in shared if name.endswith(".squares") and "adagrad" in self._config.optimizer]
        self._replicas = Replicas(
            shared, dict.fromkeys(trained, 2) | dict.fromkeys(sums, self._group.size), self._group
        )

    def train_epoch(self, number: int) -> Epoch:
        counts = self._buffer.traffic = SwapCounts()
        measured = self._take_steps(number, self._steps(number), self._stepper.loss)
        own = torch.tensor([counts.swaps, counts.waited_seconds], dtype=torch.float64)
        swaps, waited = self._group.all_reduce(own).tolist()
        epoch = Epoch(**measured, swaps=int(swaps), waited_seconds=waited / self._group.size)
        if self._validator is None:
            return epoch
        return self._validator.judged(
            epoch, self._decoder, lambda p: self._latest(p)["vectors"], self._relations_RD
        )

    def _steps(self, number: int) -> Generator[float, None, None]:
        config, group, replicas = self._config, self._group, self._replicas
        rounds = schedule(self._graph.partitions, self.plan.capacity, group.size, epoch_seed(config, number))
        rounds = self._feed.deal(rounds)
        own, seed = [visits[group.rank] for visits in rounds], epoch_seed(config, number, group.rank + 1)
        generator = torch.Generator(self._device).manual_seed(seed)
        with (
            in_training(self._module, self._device, seed + 1),
            closing(self._feed.pieces(own, seed)) as pieces,
        ):
            for at in self._exchange.visit(rounds):
                # Every rank merges equally often in a round, however many edges it has.
                sizes = list(map(self._feed.edges, rounds[at]))
                steps = max(sizes) / (config.batch_size or 1)
                merges, merged, trained = math.ceil(steps / _STEPS_APART[self._device.type]), 0, 0.0
                for batch, edges in self._batches(own[at], pieces, generator):
                    self._stepper(batch)
                    trained += edges
                    while merged + 1 < merges and merged + 1 <= merges * trained / sizes[group.rank]:
                        replicas.merge()
                        merged += 1
                    yield edges
                for _ in range(merged, merges):
                    replicas.merge()

    def _batches(
        self, visit: Visit, pieces: Iterator[EdgePiece], generator: torch.Generator
    ) -> Iterator[tuple[EdgeBatch, float]]:
        """A visit's batches, each with its share of the edges. Negatives are hubs, or in the buffer."""
        candidates = self._hubs.candidates(self._buffer, visit.partitions)
        for _ in range(self._feed.count(visit)):
            with self._buffer.waiting():
                piece = next(pieces)
            if not len(piece.triples_T3):
                continue
            triples_T3, weights_T = (part.to(self._device, non_blocking=True) for part in piece)
            sampler = Sampler(
                self._step_config,
                triples_T3.long(),
                weights_T,
                len(candidates.rows_E),
                len(self._graph.relations),
                candidates=candidates,
                full_batches=self._stepper.path.graphed,
            )
            del piece, triples_T3
            for batch in sampler.epoch(generator):
                yield batch, len(weights_T) / sampler.steps
            del sampler

    def _latest(self, partition: int) -> Tables:
        return self._hubs.patched(partition, self._buffer.latest(partition))

    def _stored(self, partition: int) -> Tables:
        assert self._checkpoint is not None
        state = self._checkpoint.part(f"optimizer-{partition:05}") if len(self._hubs.tables) > 1 else {}
        return state | {"vectors": self._checkpoint.part(f"entities-{partition:05}")["vectors"]}

    def _fill(self, partition: int, rows: Tables) -> None:
        """A partition's first rows in this run."""
        if self._checkpoint is not None:
            with self._checkpoint.interpreting():
                return copy_into(rows, self._stored(partition))
        self._randomise(rows["vectors"], partition + 1)
        for name in rows.keys() - {"vectors"}:
            rows[name].zero_()
        if self._warm_start is not None:
            self._warm_start.fill_entities(self._graph.names(partition), rows["vectors"])

    def _randomise(self, table: Tensor, number: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(epoch_seed(self._config, 0, number))
        return table.normal_(0, self._config.init_scale or 1, generator=generator)

    def _parts(self, *, with_optimizer: bool) -> Iterator[NamedPart]:
        for partition in self._exchange.own:
            rows = dict(self._latest(partition))
            vectors = rows.pop("vectors")
            self._check_weights(len(self.loop.history), vectors, self._relations_RD)
            yield f"entities-{partition:05}", entity_shard(self._graph, partition, vectors)
            if with_optimizer and rows:
                yield f"optimizer-{partition:05}", rows
        if self._group.rank == 0:
            yield from model_files.small_parts(
                self._graph.relations, self._relations_RD, self._module
            ).items()
            if with_optimizer and self._shared_state:
                yield "optimizer", self._shared_state

    def _finished(self, files: dict[str, Entry], source: PartFolder, output: PartFolder) -> dict[str, Entry]:
        if (smoother := self._smoother) is None:
            return files

        @cache
        def vectors_of(partition: int) -> Tensor:
            return source.tensors(files[f"entities-{partition:05}"])["vectors"]

        own = {}
        for partition in range(self._group.rank, self._graph.partitions, self._group.size):
            name, vectors = f"entities-{partition:05}", smoother.partition(partition, vectors_of)
            own[name] = output.add(name, entity_shard(self._graph, partition, vectors))
        return files | {
            name: entry for each in self._group.all_gather_objects(own) for name, entry in each.items()
        }

    def sizes(self) -> tuple[int, int]:
        vectors = 4 * self._config.dim * self._graph.entities
        optimizer = self._config.row_bytes * self._graph.entities - vectors
        return vectors + self._graph.name_bytes + self._relations_RD.nbytes, optimizer

    def _description(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        return describe_shards(self._config, self._graph, facts, self.loop.history)

"""The training loop of a partitioned graph, on one rank of a gang."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from torch import Tensor

from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.checkpoints import Checkpoints
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import make_decoder
from flink_gpu.compute.embeddings.epochs import (
    REPORT_SECONDS,
    VALIDATION_CANDIDATES,
    Emit,
    History,
    checked_loss,
    epoch_seed,
    in_training,
    trainable_copy,
)
from flink_gpu.compute.embeddings.evaluation import tile_bytes
from flink_gpu.compute.embeddings.model import Epoch
from flink_gpu.compute.embeddings.partitioned import placement
from flink_gpu.compute.embeddings.partitioned.buffer import PartitionBuffer, SwapCounts, buffer_rows
from flink_gpu.compute.embeddings.partitioned.feed import EdgeFeed, EdgePiece
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.handover import Handover, Replicas
from flink_gpu.compute.embeddings.partitioned.hubs import Hubs, hub_count
from flink_gpu.compute.embeddings.partitioned.ordering import Visit, schedule
from flink_gpu.compute.embeddings.partitioned.placement import Budget, Footprint, swap_folder_of
from flink_gpu.compute.embeddings.partitioned.snapshots import Snapshots
from flink_gpu.compute.embeddings.partitioned.swapping import Tables
from flink_gpu.compute.embeddings.partitioned.validation import Validator
from flink_gpu.compute.embeddings.sampling import EdgeBatch, Sampler
from flink_gpu.compute.embeddings.stepping import Stepper, choose_path
from flink_gpu.compute.embeddings.trainer import check_request
from flink_gpu.compute.embeddings.warm_start import WarmStart
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import OutOfMemoryError
from flink_gpu.kernels.precision import float32_products
from flink_gpu.runtime import memory
from flink_gpu.storage import part_folders
from flink_gpu.storage.paths import AnyPath

# Between two merges of the relations. A GPU's step is too short to hide a collective behind a few.
_STEPS_APART = {"cpu": 4, "cuda": 32}
_ENTITY_STATE = "entities."


def train(
    graph: PartitionedGraph,
    config: TrainingConfig,
    device: torch.device,
    output: AnyPath,
    *,
    group: Group | None = None,
    budget: Budget | None = None,
    module: torch.nn.Module | None = None,
    checkpoints: bool = True,
    resume: bool = False,
    warm_start: AnyPath | None = None,
    emit: Emit = lambda event: None,
) -> None:
    """Train, and leave the model in `output`. Every rank of `group` calls this, and rank 0 emits."""
    group = group or Group()
    validates = bool(graph.edge_counts["validation"] or graph.unseen["validation"])
    check_request(config, has_validation=validates, has_output=checkpoints, resume=resume)
    config = config.for_graph(graph.entities, graph.edge_counts["train"])
    config = dataclasses.replace(config, partitions=graph.partitions)
    budgets = group.all_gather_objects(budget or Budget.of(config, device, group.size))
    least = Budget(min(b.host for b in budgets), min((b.device for b in budgets if b.device), default=None))

    stored = Checkpoints(output, graph.fingerprint, graph.partitions) if checkpoints else None
    resumes = stored is not None and resume and stored.exists()
    if stored is not None:
        stored.check(config) if resumes else stored.refuse_to_replace_unfinished()
    too_full = f"{device} ran out of memory within a budget that seemed to fit. Lower device_budget."
    with memory.on_device(device, lambda: OutOfMemoryError(too_full)), ExitStack() as stack:
        run = _Run(graph, config, device, module, least, group, validates)
        snapshots = Snapshots(output, stored, group)
        run.open_files(swap_folder_of(config, output), stack)
        if resumes:
            run.restore(snapshots.resume())
        elif warm_start is not None:
            run.adopt(WarmStart(warm_start, config, module))
        run.finish(snapshots, checkpoints, emit if group.rank == 0 else lambda event: None)


class _Run:
    def __init__(
        self,
        graph: PartitionedGraph,
        config: TrainingConfig,
        device: torch.device,
        module: torch.nn.Module | None,
        budget: Budget,
        group: Group,
        validates: bool,
    ) -> None:
        assert config.batch_size and config.chunks and config.init_scale
        self._graph, self._config, self._device, self._group = graph, config, device, group
        self._edges, relations = graph.edge_counts["train"], len(graph.relations)
        footprint = Footprint.of(config, graph.entities, relations, self._edges, graph.name_bytes)
        # A gang keeps a second copy, to merge against.
        hub_rows = min(group.size, 2) * hub_count(graph.sizes)
        fixed_bytes = footprint.fixed_bytes + hub_rows * footprint.learned_row_bytes
        # Validation holds its candidates and both ends of its edges, in a sixteenth of the budget each.
        rows = max((budget.device or budget.host) // 16 // (4 * config.dim), 100)
        candidates, edges = min(rows, VALIDATION_CANDIDATES), min(rows // 2, config.validation_edges)
        if validates:
            held = min(candidates, graph.entities) + 2 * min(edges, graph.edge_counts["validation"])
            fixed_bytes += 4 * config.dim * held + tile_bytes(budget.device)
        footprint = dataclasses.replace(footprint, fixed_bytes=fixed_bytes)
        self._plan = plan = placement.choose(config, graph.sizes, footprint, budget, group.size)
        self._validator = Validator(graph, edges, candidates, budget.device, group) if validates else None

        batch_size = max(min(config.batch_size, self._edges), config.chunks)
        self._step_config = dataclasses.replace(config, batch_size=batch_size)
        self._hub_count = hub_count(graph.sizes) if plan.capacity < graph.partitions else 0
        rows = buffer_rows(graph.sizes, plan.capacity, group.size) + self._hub_count
        path = choose_path(self._step_config, max(rows, 2), relations, device)
        if config.sampler == "all":
            # The negatives are the buffer's entities, whose number changes.
            path = dataclasses.replace(path, graphed=False)
        self._module = trainable_copy(module, device)
        self._decoder = make_decoder(config.model, self._module)
        self._entities_ED = torch.empty((rows, config.dim), dtype=torch.float32, device=device)
        shape = 2 * relations, self._decoder.relation_dim(config.dim)
        self._relations_RD = self._randomise(self._entities_ED.new_empty(shape), 0)
        self._stepper = Stepper(config, self._decoder, self._entities_ED, self._relations_RD, path)
        self._history = History(config)
        self._checkpoint: part_folders.Contents | None = None
        self._warm_start: WarmStart | None = None
        self._facts = {
            "edges": self._edges,
            "device": str(device),
            "step_path": str(self._stepper.path),
            "unseen_validation_edges": graph.unseen["validation"],
            "placement": plan.placement,
            "buffer_partitions": plan.capacity,
            "hubs": self._hub_count,
            "workers": group.size,
        }

    def open_files(self, swap_folder: Path, stack: ExitStack) -> None:
        state = self._stepper.state()
        by_row = {name for name, value in state.items() if name.startswith(_ENTITY_STATE) and value.dim()}
        self._shared_state = {name: value for name, value in state.items() if name not in by_row}
        tables = {"vectors": self._entities_ED} | {name: state[name] for name in sorted(by_row)}
        self._hubs = Hubs(self._graph, self._hub_count, tables)
        self._randomise(self._hubs.tables["vectors"], self._graph.partitions + 1)
        tables = {name: table[: len(table) - self._hub_count] for name, table in tables.items()}
        store = self._plan.make_store(self._device, swap_folder, self._group.rank)
        self._buffer = PartitionBuffer(
            self._graph.sizes, self._plan.capacity, tables, store, self._fill, ranks=self._group.size
        )
        self._exchange = Handover(self._buffer, self._group)
        stack.enter_context(self._buffer)
        plan = self._plan
        self._feed = EdgeFeed(self._graph, plan.edges_at_once, keep=plan.keeps_edges, device=self._device)
        stack.enter_context(self._feed.with_hubs(self._hubs, swap_folder))

    def restore(self, checkpoint: part_folders.Contents) -> None:
        self._checkpoint = checkpoint
        if self._module is not None:
            model_files.restore_module(self._module, checkpoint.part("decoder"))
        with checkpoint.interpreting():
            self._history.epochs = list(model_files.read_history(checkpoint.manifest))
            _copy({"vectors": self._relations_RD}, checkpoint.part("relations"))
            _copy(self._shared_state, checkpoint.part("optimizer") if self._shared_state else {})
            for partition in range(self._graph.partitions):
                rows, trained = self._hubs.of(partition)
                if len(rows):
                    _copy(trained, {name: table[rows] for name, table in self._stored(partition).items()})

    def adopt(self, warm_start: WarmStart) -> None:
        self._warm_start = warm_start
        warm_start.fill_relations(self._graph.relations, self._relations_RD, self._module)
        for partition in range(self._graph.partitions):
            rows, trained = self._hubs.of(partition)
            warm_start.fill_entities(self._graph.names(partition).take(rows.numpy()), trained["vectors"])

    def finish(self, snapshots: Snapshots, checkpoints: bool, emit: Emit) -> None:
        """Train the remaining epochs."""
        config, graph, history = self._config, self._graph, self._history
        snapshots.require_space(self._space_needed(checkpoints))
        sizes = {"entities": graph.entities, "relations": len(graph.relations)}
        progress = {"epoch": len(history.epochs), "epochs": config.epochs}
        emit({"event": "start", **sizes, **progress, **self._facts, "plan": self._plan.describe()})
        replicas = self._replicas()
        while not history.is_done:
            epoch = self._validated(self._train_epoch(len(history.epochs) + 1, replicas, emit))
            history.epochs.append(epoch)
            # Clocks differ, so rank 0 decides.
            is_due = self._group.all_gather_objects(checkpoints and history.wants_checkpoint)[0]
            is_kept = history.kept_epoch == epoch.epoch
            if is_due or (is_kept and (self._validator is not None or history.is_done)):
                files = snapshots.write(self._parts(with_optimizer=is_due))
                if is_kept:
                    snapshots.keep_as_best(files)
                if is_due:
                    snapshots.checkpoint(self._description(epoch.epoch), files, finished=history.is_done)
                    history.note_checkpoint()
                snapshots.tidy()
            emit({"event": "epoch", **dataclasses.asdict(epoch), "epochs": config.epochs})
        snapshots.publish(self._description(history.kept_epoch))

    def _replicas(self) -> Replicas:
        module = torch.nn.Module() if self._module is None else self._module
        weights = {f"decoder.{name}": value for name, value in module.state_dict().items()}
        shared = {"relations": self._relations_RD, **weights, **self._shared_state, **self._hubs.tables}
        # A sum of changes is what one worker would have done. But where every rank has made the same
        # correction, more than twice their mean would overshoot by more than the error.
        trained = ["relations", "vectors", *(f"decoder.{name}" for name, _ in module.named_parameters())]
        sums = [name for name in shared if name.endswith(".squares") and "adagrad" in self._config.optimizer]
        return Replicas(
            shared, dict.fromkeys(trained, 2) | dict.fromkeys(sums, self._group.size), self._group
        )

    def _train_epoch(self, epoch: int, replicas: Replicas, emit: Emit) -> Epoch:
        config, group, buffer, stepper = self._config, self._group, self._buffer, self._stepper
        started = reported = time.perf_counter()
        buffer.traffic = SwapCounts()
        stepper.loss.zero_()
        rounds = schedule(self._graph.partitions, self._plan.capacity, group.size, epoch_seed(config, epoch))
        rounds = self._feed.deal(rounds)
        own = [visits[group.rank] for visits in rounds]
        own_edges, done = sum(map(self._feed.edges, own)), 0.0
        seed = epoch_seed(config, epoch, group.rank + 1)
        generator = torch.Generator(self._device).manual_seed(seed)
        with (
            float32_products(self._device, tf32=config.gpu_precision != "fp32"),
            in_training(self._module, self._device, seed + 1),
            closing(self._feed.pieces(own, seed)) as pieces,
        ):
            for at in self._exchange.visit(rounds):
                # Every rank merges equally often in a round, however many edges it has.
                sizes = list(map(self._feed.edges, rounds[at]))
                steps = max(sizes) / (config.batch_size or 1)
                merges, merged, trained = math.ceil(steps / _STEPS_APART[self._device.type]), 0, 0.0
                for batch, edges in self._batches(own[at], pieces, generator):
                    stepper(batch)
                    done, trained = done + edges, trained + edges
                    while merged + 1 < merges and merged + 1 <= merges * trained / sizes[group.rank]:
                        replicas.merge()
                        merged += 1
                    if time.perf_counter() - reported >= REPORT_SECONDS:
                        loss = checked_loss(stepper.loss.item() / (2 * done), epoch, config)
                        progress = {"epoch": epoch, "epochs": config.epochs, "done": done / own_edges}
                        emit({"event": "step", **progress, "loss": loss})
                        reported = time.perf_counter()
                for _ in range(merged, merges):
                    replicas.merge()
        sums = [stepper.loss.item(), buffer.traffic.swaps, buffer.traffic.waited_seconds]
        loss, swaps, waited = group.all_reduce(torch.tensor(sums, dtype=torch.float64)).tolist()
        return Epoch(
            epoch=epoch,
            loss=checked_loss(loss / (2 * self._edges), epoch, config),
            seconds=time.perf_counter() - started,
            swaps=int(swaps),
            waited_seconds=waited / group.size,
        )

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

    def _validated(self, epoch: Epoch) -> Epoch:
        if self._validator is None:
            return epoch
        metrics = self._validator.metrics(
            self._decoder, lambda partition: self._latest(partition)["vectors"], self._relations_RD
        )
        return dataclasses.replace(epoch, mrr=metrics.mrr, hits_at_10=metrics.hits_at_10)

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
                return _copy(rows, self._stored(partition))
        self._randomise(rows["vectors"], partition + 1)
        for name in rows.keys() - {"vectors"}:
            rows[name].zero_()
        if self._warm_start is not None:
            self._warm_start.fill_entities(self._graph.names(partition), rows["vectors"])

    def _randomise(self, table: Tensor, number: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(epoch_seed(self._config, 0, number))
        return table.normal_(0, self._config.init_scale or 1, generator=generator)

    def _parts(self, *, with_optimizer: bool) -> Iterator[tuple[str, Mapping[str, Tensor]]]:
        epoch = len(self._history.epochs)
        for partition in self._exchange.own:
            rows = dict(self._latest(partition))
            vectors = rows.pop("vectors")
            # The last update is in no loss yet. Zero times a sum is NaN if any weight is not finite.
            checked_loss(0 * (vectors.sum() + self._relations_RD.sum()).item(), epoch, self._config)
            yield f"entities-{partition:05}", model_files.entity_shard(self._graph, partition, vectors)
            if with_optimizer and rows:
                yield f"optimizer-{partition:05}", rows
        if self._group.rank == 0:
            yield from model_files.small_parts(
                self._graph.relations, self._relations_RD, self._module
            ).items()
            if with_optimizer and self._shared_state:
                yield "optimizer", self._shared_state

    def _space_needed(self, checkpoints: bool) -> int:
        """New files are written before the old ones go."""
        config, graph = self._config, self._graph
        epochs = (config.epochs or 0) - len(self._history.epochs)
        model = 4 * config.dim * graph.entities + graph.name_bytes + self._relations_RD.nbytes
        optimizer = (placement.row_bytes(config) - 4 * config.dim) * graph.entities
        models = 1 + (epochs > 1 and checkpoints) + (epochs > 1 + checkpoints and self._validator is not None)
        return min(epochs, 1) * models * model + checkpoints * min(epochs, 2) * optimizer

    def _description(self, kept_epoch: int) -> dict[str, object]:
        facts = self._facts | {"kept_epoch": kept_epoch}
        return model_files.describe(self._config, self._graph, facts, self._history.epochs)


def _copy(targets: Tables, sources: Tables) -> None:
    for name, target in targets.items():
        if sources[name].shape != target.shape:
            raise ValueError(name)
        target.copy_(sources[name])

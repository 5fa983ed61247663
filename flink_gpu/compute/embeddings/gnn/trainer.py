"""The training loop of an encoder, for either task, in memory or from the partition buffer."""

from __future__ import annotations

import dataclasses
import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.checkpoints import _FREE_SETTINGS, Checkpoints
from flink_gpu.compute.embeddings.epochs import REPORT_SECONDS, Emit, epoch_seed
from flink_gpu.compute.embeddings.gnn import encoder_files
from flink_gpu.compute.embeddings.gnn.encoder import Encoder
from flink_gpu.compute.embeddings.gnn.encoder_files import Part, StoredEncoder, copy_into
from flink_gpu.compute.embeddings.gnn.network import LEARNED, Network, OutputsOf
from flink_gpu.compute.embeddings.gnn.objective import Objective
from flink_gpu.compute.embeddings.gnn.planning import lay_out
from flink_gpu.compute.embeddings.gnn.scaling import scale_features
from flink_gpu.compute.embeddings.partitioned.buffer import SwapCounts
from flink_gpu.compute.embeddings.partitioned.placement import Budget, swap_folder_of
from flink_gpu.compute.embeddings.partitioned.snapshots import Snapshots
from flink_gpu.compute.embeddings.partitioned.swapping import Tables
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError, NumericalError, OutOfMemoryError, UsageError
from flink_gpu.kernels.precision import float32_products
from flink_gpu.runtime import memory
from flink_gpu.storage import part_folders
from flink_gpu.storage.paths import AnyPath


def train(
    task: Objective,
    device: torch.device,
    output: AnyPath,
    *,
    budget: Budget | None = None,
    checkpoints: bool = True,
    resume: bool = False,
    warm_start: AnyPath | None = None,
    emit: Emit = lambda event: None,
) -> None:
    """Train, and leave the model in `output`. With validation, it is the best epoch's."""
    graph, config = task.graph, task.config
    kept = Checkpoints(output, task.fingerprint, graph.partitions) if checkpoints else None
    resumes = kept is not None and resume and kept.exists()
    if kept is not None:
        _check_checkpoint(kept.path, task) if resumes else kept.refuse_to_replace_unfinished()
    budget = budget or Budget.of(config, device)
    with on_device(device) as stack:
        layout = lay_out(
            graph,
            config,
            task.encoder,
            outputs=task.outputs,
            seeds=task.seeds,
            task_bytes=task.reserve(budget),
            budget=budget,
            device=device,
            swap_folder=swap_folder_of(config, output),
        )
        with device:
            encoder = Encoder(task.encoder, graph.feature_dim, task.outputs, is_classifier=task.is_classifier)
        encoder.initialize(torch.Generator(device).manual_seed(epoch_seed(config, 0)))
        featureless = scale_features(graph, encoder)
        snapshots = Snapshots(output, kept, Group())
        run = _Run(task, Network(graph, encoder, config, layout, stack), featureless, emit)
        if resumes:
            run.restore(snapshots.resume())
        elif warm_start is not None:
            run.adopt(StoredEncoder(warm_start))
        run.finish(snapshots, checkpoints)


@contextmanager
def on_device(device: torch.device) -> Iterator[ExitStack]:
    too_full = (
        f"{device} ran out of memory within a budget that seemed to fit. "
        "Lower device_budget, batch_size or neighbors."
    )
    with memory.on_device(device, lambda: OutOfMemoryError(too_full)), ExitStack() as stack:
        yield stack


class _Run:
    def __init__(self, task: Objective, network: Network, featureless: int, emit: Emit) -> None:
        self._task, self._network, self._emit = task, network, emit
        task.open(network)
        self._facts = {
            "encoder": task.encoder.encoder,
            "edges": task.graph.edge_counts["train"],
            "device": str(network.device),
            "placement": network.plan.placement,
            "buffer_partitions": network.capacity,
            "nodes_without_features": featureless,
            **task.facts(),
        }

    def restore(self, checkpoint: part_folders.Contents) -> None:
        def start(partition: int, rows: Tables) -> None:
            with checkpoint.interpreting():
                learned = {LEARNED: checkpoint.part(f"inputs-{partition:05}")["vectors"]}
                copy_into(
                    rows, learned | (checkpoint.part(f"optimizer-{partition:05}") if len(rows) > 1 else {})
                )

        self._network.start = start
        self._task.restore(checkpoint)
        with checkpoint.interpreting():
            encoder_files.copy_weights(self._network.encoder, checkpoint.part("encoder"))
            copy_into(self._optimizer_state(), checkpoint.part("optimizer"))

    def adopt(self, old: StoredEncoder) -> None:
        task, network = self._task, self._network

        def start(partition: int, rows: Tables) -> None:
            network.start_at_random(partition, rows)
            old.fill_inputs(task.graph, partition, rows[LEARNED])

        if old.is_classifier != task.is_classifier:
            raise UsageError(
                f"{old.contents.folder} was trained for the other task, so it cannot start this one."
            )
        old.check_features(task.graph)
        old.check_shape(task.encoder)
        task.adopt(old.contents.folder)
        encoder_files.copy_weights(network.encoder, old.encoder.state_dict())
        network.start = start

    def finish(self, snapshots: Snapshots, checkpoints: bool) -> None:
        """Train the remaining epochs."""
        task, history = self._task, self._task.history
        snapshots.require_space(self._space_needed(checkpoints))
        sizes = {"entities": task.graph.entities, "relations": len(task.graph.relations)}
        progress = {"epoch": len(history.epochs), "epochs": task.config.epochs}
        self._emit(
            {"event": "start", **sizes, **progress, **self._facts, "plan": self._network.plan.describe()}
        )
        while not history.is_done:
            measured = self._train_epoch(len(history.epochs) + 1)
            outputs_of = self._outputs(measured["epoch"]) if task.validates else None
            epoch = task.record(measured, outputs_of)
            history.epochs.append(epoch)
            is_due, is_kept = checkpoints and history.wants_checkpoint, history.kept_epoch == epoch.epoch
            if is_due or (is_kept and (task.validates or history.is_done)):
                files = snapshots.write(self._parts(outputs_of or self._outputs(epoch.epoch), is_due))
                if is_kept:
                    snapshots.keep_as_best(files)
                if is_due:
                    snapshots.checkpoint(self._description(epoch.epoch), files, finished=history.is_done)
                    history.note_checkpoint()
                snapshots.tidy()
            self._emit({"event": "epoch", **dataclasses.asdict(epoch), "epochs": task.config.epochs})
        snapshots.publish(self._description(history.kept_epoch))

    def _train_epoch(self, epoch: int) -> dict[str, Any]:
        task, network, config = self._task, self._network, self._task.config
        started = reported = time.perf_counter()
        traffic = network.buffer.traffic = SwapCounts()
        task.loss.zero_()
        done = 0.0
        with float32_products(network.device, tf32=config.gpu_precision != "fp32"):
            for examples in task.steps(epoch_seed(config, epoch)):
                done += examples
                if time.perf_counter() - reported >= REPORT_SECONDS:
                    progress = {"epoch": epoch, "epochs": config.epochs, "done": done / task.examples}
                    self._emit({"event": "step", **progress, "loss": self._checked(task.loss, epoch) / done})
                    reported = time.perf_counter()
        return {
            "epoch": epoch,
            "loss": self._checked(task.loss, epoch) / task.examples,
            "seconds": time.perf_counter() - started,
            "swaps": traffic.swaps,
            "waited_seconds": traffic.waited_seconds,
        }

    def _outputs(self, epoch: int) -> OutputsOf:
        with float32_products(self._network.device, tf32=False):
            outputs_of = self._network.outputs()

        def checked(partition: int) -> Tensor:
            # The last update is in no loss yet.
            outputs_ND = outputs_of(partition)
            self._checked(outputs_ND.sum(), epoch)
            return outputs_ND

        return checked

    def _checked(self, total: Tensor, epoch: int) -> float:
        if not math.isfinite(value := total.item()):
            rates = f"encoder_learning_rate from {self._task.encoder.encoder_learning_rate:g}"
            if rate := self._task.config.learning_rate:
                rates += f", or learning_rate from {rate:g}"
            raise NumericalError(f"The loss stopped being finite in epoch {epoch}. Lower {rates}.")
        return value

    def _parts(self, outputs_of: OutputsOf, with_optimizer: bool) -> Iterator[Part]:
        graph, network = self._task.graph, self._network
        for partition in range(graph.partitions):
            yield (
                f"entities-{partition:05}",
                model_files.entity_shard(graph, partition, outputs_of(partition)),
            )
            if network.learns_inputs:
                rows = network.learned_rows(partition)
                yield encoder_files.inputs_part(graph, partition, rows.pop(LEARNED))
                if with_optimizer and rows:
                    yield f"optimizer-{partition:05}", rows
        yield encoder_files.weights_part(network.encoder)
        yield from self._task.parts().items()
        if with_optimizer:
            yield "optimizer", self._optimizer_state()

    def _optimizer_state(self) -> dict[str, Tensor]:
        return self._network.state | self._task.optimizer_state()

    def _space_needed(self, checkpoints: bool) -> int:
        """New files are written before the old ones go."""
        task, graph = self._task, self._task.graph
        epochs = (task.config.epochs or 0) - len(task.history.epochs)
        learned = 4 * (task.encoder.embedding_dim or 0) * graph.entities
        model = 4 * task.outputs * graph.entities + learned + graph.name_bytes
        models = 1 + (epochs > 1 and checkpoints) + (epochs > 1 + checkpoints and task.validates)
        optimizer = learned * {"adagrad": 1, "adam": 2}.get(task.config.optimizer, 0)
        return min(epochs, 1) * models * model + checkpoints * min(epochs, 2) * optimizer

    def _description(self, kept_epoch: int) -> dict[str, Any]:
        described = self._task.describe(self._facts | {"kept_epoch": kept_epoch})
        return described | encoder_files.describe(self._network.encoder, self._task.graph)


def _check_checkpoint(path: AnyPath, task: Objective) -> None:
    contents = part_folders.Contents(path)
    manifest = contents.manifest
    if (
        "encoder" not in manifest
        or (manifest.get("task") == encoder_files.CLASSIFICATION) != task.is_classifier
    ):
        raise UsageError(
            f"{path} is of another kind of model. Resume it as it was started, or choose another output."
        )
    with contents.interpreting():
        before = {**manifest["config"], **manifest["encoder"]["settings"]}
        fingerprint, epochs = manifest["checkpoint"]["fingerprint"], len(manifest["history"])
    after: Mapping[str, Any] = json.loads(json.dumps(task.settings()))
    if fingerprint != task.fingerprint and before.get("partitions") == after["partitions"]:
        raise DataError(
            f"The edges, features, labels or validation have changed since {path} was written. Resume on "
            f"the same, or train into a new folder with warm_start={str(path)!r}."
        )
    changes = [
        f"{name} was {before.get(name)!r} and is now {value!r}"
        for name, value in after.items()
        if name not in _FREE_SETTINGS and before.get(name) != value
    ]
    if changes:
        raise UsageError(f"Cannot resume {path} with other settings: {', '.join(changes)}. Set them back.")
    if epochs > after["epochs"]:
        raise UsageError(f"{path} is at epoch {epochs}, beyond epochs={after['epochs']}. Raise epochs.")

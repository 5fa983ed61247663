"""The training loop: epochs, validation, early stopping and checkpoints."""

from __future__ import annotations

import dataclasses
import hashlib
import time
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.checkpoints import Checkpoints, TrainingState
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import make_decoder
from flink_gpu.compute.embeddings.edges import EncodedGraph, encode_edges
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
from flink_gpu.compute.embeddings.evaluation import Ranker, tile_for
from flink_gpu.compute.embeddings.model import Embeddings, Epoch
from flink_gpu.compute.embeddings.partitioned.placement import row_bytes
from flink_gpu.compute.embeddings.sampling import Sampler
from flink_gpu.compute.embeddings.stepping import Stepper, choose_path
from flink_gpu.compute.embeddings.warm_start import WarmStart
from flink_gpu.errors import OutOfMemoryError, UsageError
from flink_gpu.kernels.precision import float32_products
from flink_gpu.runtime import memory
from flink_gpu.runtime.discovery import free_host_memory
from flink_gpu.storage import part_folders
from flink_gpu.storage.paths import AnyPath

_EDGE_BYTES = 96


def train(
    edges: pa.Table,
    config: TrainingConfig,
    device: torch.device,
    *,
    validation: pa.Table | None = None,
    known: Sequence[pa.Table] = (),
    module: torch.nn.Module | None = None,
    output: AnyPath | None = None,
    resume: bool = False,
    warm_start: AnyPath | None = None,
    emit: Emit = lambda event: None,
) -> Embeddings:
    """Train on `edges`, and return the model on the CPU. With `output`, also store it and its checkpoints.

    `emit` gets dictionaries whose "event" is "start", "step" or "epoch". With `validation`, the weights
    of the epoch with the best MRR are kept. `known` edges only filter that ranking.
    """
    check_request(config, has_validation=validation is not None, has_output=output is not None, resume=resume)
    if output is not None:
        part_folders.prepare(output)
    graph = EncodedGraph.from_arrow(edges)
    config = config.for_graph(len(graph.entities), len(graph.triples_T3))
    with memory.on_device(device, lambda: _too_large(config, graph, device)):
        run = _Run(graph, config, device, validation, known, module, emit)
        checkpoints = None if output is None else Checkpoints(output, run.fingerprint())
        if checkpoints and resume and checkpoints.exists():
            run.restore(checkpoints.read(run.model))
        else:
            if checkpoints:
                checkpoints.refuse_to_replace_unfinished()
            if warm_start is not None:
                run.adopt(warm_start)
        model = run.finish(checkpoints)
    if output is not None:
        model_files.save(model, output)
    return model


def check_request(config: TrainingConfig, *, has_validation: bool, has_output: bool, resume: bool) -> None:
    if config.patience and not has_validation:
        raise UsageError("patience needs validation edges to judge epochs by. Pass validation.")
    if not has_output and (resume or config.checkpoint_every):
        raise UsageError("Checkpoints are kept in the output folder. Pass output.")


class _Run:
    def __init__(
        self,
        graph: EncodedGraph,
        config: TrainingConfig,
        device: torch.device,
        validation: pa.Table | None,
        known: Sequence[pa.Table],
        module: torch.nn.Module | None,
        emit: Emit,
    ) -> None:
        self._graph, self._config, self._device, self._emit = graph, config, device, emit
        sizes = len(graph.entities), len(graph.relations)
        triples_T3 = graph.triples_T3.to(device)
        self._sampler = Sampler(config, triples_T3, graph.weights_T.to(device), *sizes)
        if device.type == "cpu" and _bytes_needed(config, graph) > free_host_memory():
            raise _too_large(config, graph, device)

        self._held_out_T3, unseen = triples_T3[:0].cpu(), 0
        self._ranker: Ranker | None = None
        if validation is not None:
            seen_T3, unseen = encode_edges(validation, graph.entities, graph.relations)
            others = [encode_edges(edges, graph.entities, graph.relations)[0] for edges in known]
            seen_T3, others_T3 = _distinct(seen_T3), _distinct(torch.cat([seen_T3[:0], *others]))
            self._held_out_T3 = torch.cat([seen_T3, others_T3])
            order = torch.randperm(len(seen_T3), generator=torch.Generator().manual_seed(0))
            self._ranker = Ranker(
                seen_T3[order[: config.validation_edges]].to(device),
                torch.cat([triples_T3, self._held_out_T3.to(device)]),
                *sizes,
                unseen=unseen,
                candidates=VALIDATION_CANDIDATES,
            )

        batch_size = max(min(config.batch_size or 1, len(triples_T3)), config.chunks or 1)
        path = choose_path(dataclasses.replace(config, batch_size=batch_size), *sizes, device)
        self.model = model = _initial_model(graph, config, module, device)
        self._stepper = Stepper(config, model.decoder, model.entities_ED, model.relations_RD, path)
        model.run.update(
            edges=len(triples_T3),
            device=str(device),
            placement="device",
            step_path=str(self._stepper.path),
            unseen_validation_edges=unseen,
        )
        self._history = History(config)
        self._best: dict[str, Tensor] = {}

    def fingerprint(self) -> str:
        validation = self._held_out_T3.numpy().tobytes()
        return hashlib.sha256(self._graph.fingerprint().encode() + validation).hexdigest()

    def restore(self, checkpoint: TrainingState) -> None:
        _copy_into(_weights(self.model), _weights(checkpoint.model))
        _copy_into(self._stepper.state(), checkpoint.optimizer)
        self._history.epochs = list(checkpoint.model.history)
        self._best = checkpoint.best
        if self._ranker and not self._best:
            self._remember_best()

    def adopt(self, path: AnyPath) -> None:
        start = WarmStart(path, self._config, self.model.module)
        start.fill_entities(self.model.entity_names.names, self.model.entities_ED)
        start.fill_relations(self.model.relation_names, self.model.relations_RD, self.model.module)

    def finish(self, checkpoints: Checkpoints | None) -> Embeddings:
        """Train the remaining epochs."""
        config, history = self._config, self._history
        sizes = {"entities": len(self._graph.entities), "relations": len(self._graph.relations)}
        progress = {"epoch": len(history.epochs), "epochs": config.epochs}
        self._emit(
            {"event": "start", **sizes, **progress, **self.model.run, "plan": "device, with the whole graph"}
        )
        while not history.is_done:
            epoch = self._validated(self._train_epoch(len(history.epochs) + 1))
            history.epochs.append(epoch)
            if self._ranker and history.kept_epoch == epoch.epoch:
                self._remember_best()
            if checkpoints and history.wants_checkpoint:
                best = self._best if history.kept_epoch < epoch.epoch else {}
                checkpoint = TrainingState(self._current(epoch.epoch), self._stepper.state(), best)
                checkpoints.write(checkpoint, finished=history.is_done)
                history.note_checkpoint()
            self._emit({"event": "epoch", **dataclasses.asdict(epoch), "epochs": config.epochs})
        if self._best:
            _copy_into(_weights(self.model), self._best)
        return self._current(history.kept_epoch).to(torch.device("cpu"))

    def _train_epoch(self, epoch: int) -> Epoch:
        config, stepper, module = self._config, self._stepper, self.model.module
        started = reported = time.perf_counter()
        stepper.loss.zero_()
        # Each epoch has its own seed, so a checkpoint needs no generator's state.
        seed = epoch_seed(config, epoch)
        generator = torch.Generator(self._device).manual_seed(seed)
        with (
            float32_products(self._device, tf32=config.gpu_precision != "fp32"),
            in_training(module, self._device, seed + 1),
        ):
            for step, batch in enumerate(self._sampler.epoch(generator), start=1):
                stepper(batch)
                if time.perf_counter() - reported >= REPORT_SECONDS:
                    done = step / self._sampler.steps
                    loss = self._mean_loss(epoch) / done
                    self._emit(
                        {"event": "step", "epoch": epoch, "epochs": config.epochs, "done": done, "loss": loss}
                    )
                    reported = time.perf_counter()
        # The last update is in no loss yet. Zero times a sum is NaN if any weight is not finite.
        stepper.loss += 0 * (self.model.entities_ED.sum() + self.model.relations_RD.sum())
        loss = self._mean_loss(epoch)
        return Epoch(epoch=epoch, loss=loss, seconds=time.perf_counter() - started)

    def _mean_loss(self, epoch: int) -> float:
        loss = self._stepper.loss.item() / (2 * len(self._graph.triples_T3))
        return checked_loss(loss, epoch, self._config)

    def _validated(self, epoch: Epoch) -> Epoch:
        if self._ranker is None:
            return epoch
        model, tile = self.model, tile_for(self._device, self._config.device_budget)
        metrics = self._ranker.metrics(model.decoder, model.entities_ED, model.relations_RD, tile)
        return dataclasses.replace(epoch, mrr=metrics.mrr, hits_at_10=metrics.hits_at_10)

    def _remember_best(self) -> None:
        self._best = {name: value.to("cpu", copy=True) for name, value in _weights(self.model).items()}

    def _current(self, kept_epoch: int) -> Embeddings:
        run = self.model.run | {"kept_epoch": kept_epoch}
        return dataclasses.replace(self.model, history=tuple(self._history.epochs), run=run)


def _initial_model(
    graph: EncodedGraph, config: TrainingConfig, module: torch.nn.Module | None, device: torch.device
) -> Embeddings:
    assert config.init_scale is not None
    module = trainable_copy(module, device)
    relation_dim = make_decoder(config.model, module).relation_dim(config.dim)
    generator = torch.Generator(device).manual_seed(epoch_seed(config, 0))
    entities_ED, relations_RD = (
        torch.empty(shape, dtype=torch.float32, device=device).normal_(
            0, config.init_scale, generator=generator
        )
        for shape in ((len(graph.entities), config.dim), (2 * len(graph.relations), relation_dim))
    )
    return Embeddings(
        config=config,
        entity_names=graph.entities,
        relation_names=graph.relations,
        entities_ED=entities_ED,
        relations_RD=relations_RD,
        module=module,
    )


def _distinct(triples_T3: Tensor) -> Tensor:
    return torch.from_numpy(np.unique(triples_T3.numpy(), axis=0))


def _weights(model: Embeddings) -> dict[str, Tensor]:
    state = {} if model.module is None else model.module.state_dict()
    tables = {"entities": model.entities_ED, "relations": model.relations_RD}
    return tables | {f"decoder.{name}": value for name, value in state.items()}


def _copy_into(targets: dict[str, Tensor], sources: dict[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])


def bytes_needed(config: TrainingConfig, entities: int, edges: int) -> int:
    assert config.batch_size
    queries = 2 * min(config.batch_size, edges)
    return entities * row_bytes(config) + 4 * queries * (config.negatives or entities) + _EDGE_BYTES * edges


def _bytes_needed(config: TrainingConfig, graph: EncodedGraph) -> int:
    return bytes_needed(config, len(graph.entities), len(graph.triples_T3))


def _too_large(config: TrainingConfig, graph: EncodedGraph, device: torch.device) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"Training {len(graph.entities):,} entities of dim {config.dim} needs at least "
        f"{_bytes_needed(config, graph) / 2**30:,.1f} GiB, and {device} has too little free memory. "
        "Lower dim, batch_size or negatives, or use optimizer='rowwise_adagrad'."
    )

"""Training a graph whose vectors all fit on the device."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.checks import describe_size
from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.checkpoints import Checkpoints, with_resumed
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import EncodedGraph, encode_edges
from flink_gpu.compute.embeddings.epochs import (
    GraphTrainer,
    describe_edges,
    epoch_seed,
    in_training,
    trainable_copy,
)
from flink_gpu.compute.embeddings.evaluation import (
    VALIDATION_CANDIDATES,
    Ranker,
    RankingRules,
    nothing_to_rank,
)
from flink_gpu.compute.embeddings.history import Epoch
from flink_gpu.compute.embeddings.metrics import summarise
from flink_gpu.compute.embeddings.model import Embeddings
from flink_gpu.compute.embeddings.model_files import MODEL, copy_into
from flink_gpu.compute.embeddings.module_decoders import make_decoder
from flink_gpu.compute.embeddings.n3_trials import with_chosen_n3
from flink_gpu.compute.embeddings.sampling import Sampler
from flink_gpu.compute.embeddings.smoothing import smoothed
from flink_gpu.compute.embeddings.stepping import Stepper, choose_path
from flink_gpu.compute.embeddings.warm_start import WarmStart
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import OutOfMemoryError
from flink_gpu.runtime import memory
from flink_gpu.runtime.discovery import free_host_memory
from flink_gpu.storage.part_folders import Contents

_EDGE_BYTES = 96


def train(
    edges: pa.Table,
    config: TrainingConfig,
    device: torch.device,
    request: TrainingRequest | None = None,
    *,
    validation: pa.Table | None = None,
    known: Sequence[pa.Table] = (),
    module: torch.nn.Module | None = None,
) -> Embeddings:
    """Train on `edges`, and return the model on the CPU. It is also stored in the request's output, if any.

    With `validation`, the weights of the epoch with the best MRR are kept. `known` edges only filter that
    ranking.
    """
    request = request or TrainingRequest()
    if request.output is not None:
        MODEL.at(request.output).prepare()
    graph = EncodedGraph.from_arrow(edges)
    sizes = len(graph.entities), len(graph.triples_T3)
    given = with_resumed("n3", config, request)
    config = given.for_graph(*sizes, len(graph.relations))
    too_large = OutOfMemoryError(
        f"Training {sizes[0]:,} entities of dim {config.dim} needs at least "
        f"{describe_size(bytes_needed(config, *sizes))}, and {device} has too little free memory. "
        "Lower dim, batch_size or negatives, or use optimizer='rowwise_adagrad'."
    )
    if device.type == "cpu" and bytes_needed(config, *sizes) > free_host_memory():
        raise too_large
    with memory.on_device(device, lambda: too_large), ExitStack() as stack:
        if given.n3 is None:
            counts = sizes[0], len(graph.relations), sizes[1]
            config = with_chosen_n3(config, lambda: (graph.triples_T3, graph.weights_T), counts, device)
        trainer = _WholeTrainer(graph, config, device, request, module)
        if validation is not None:
            stack.enter_context(closing(trainer.hold_out(validation, known)))
        model = trainer.fit()
    if request.output is not None:
        model_files.save(model, request.output)
    return model


class _WholeTrainer(GraphTrainer[Epoch]):
    def __init__(
        self,
        graph: EncodedGraph,
        config: TrainingConfig,
        device: torch.device,
        request: TrainingRequest,
        module: torch.nn.Module | None,
    ) -> None:
        super().__init__(config, device, request, Group(), len(graph.triples_T3))
        self._graph, sizes = graph, (len(graph.entities), len(graph.relations))
        self._sampler = Sampler(config, graph.triples_T3.to(device), graph.weights_T.to(device), *sizes)
        path = choose_path(config.for_steps(self._examples), *sizes, device)
        self._model = model = _initial_model(graph, config, module, device)
        self._stepper = Stepper(config, model.decoder, model.entities_ED, model.relations_RD, path)
        self.facts = {"edges": self._examples, "device": str(device), "placement": "device"}
        self.facts |= {"step_path": str(self._stepper.path), "unseen_validation_edges": 0}
        self.facts["has_loops"] = bool((graph.triples_T3[:, 0] == graph.triples_T3[:, 2]).any())
        self._ranker: Ranker | None = None
        self._held_out_T3 = np.zeros((0, 3), np.int64)
        self._best: dict[str, Tensor] = {}

    def hold_out(self, validation: pa.Table, known: Sequence[pa.Table]) -> Ranker:
        graph = self._graph
        (seen_T3, unseen), *others = (
            encode_edges(edges, graph.entities, graph.relations) for edges in (validation, *known)
        )
        if not len(seen_T3):
            raise nothing_to_rank(unseen)
        splits = seen_T3, torch.cat([seen_T3[:0], *(triples for triples, _ in others)])
        distinct = [np.unique(triples.numpy(), axis=0) for triples in splits]
        self._held_out_T3, self.facts["unseen_validation_edges"] = np.concatenate(distinct), unseen
        order = torch.randperm(len(distinct[0]), generator=torch.Generator().manual_seed(0)).numpy()
        ranked_T3 = distinct[0][order[: self._config.validation_edges]]
        rules = RankingRules.of(self._config, len(graph.relations), has_loops=self.facts["has_loops"])
        self._ranker = Ranker(ranked_T3, [graph.triples_T3.numpy(), self._held_out_T3], rules)
        return self._ranker

    def fit(self) -> Embeddings:
        model, config, graph = self._model, self._config, self._graph
        digest = hashlib.sha256(graph.fingerprint().encode() + self._held_out_T3.tobytes())
        self._checkpoints = Checkpoints(self._request, digest.hexdigest())
        history: tuple[Epoch, ...] = ()
        if (checkpoint := self._checkpoints.to_resume(config, [config])) is not None:
            history = self._restore(checkpoint)
        elif self._request.warm_start is not None:
            start = WarmStart(self._request.warm_start, config, model.module)
            start.fill_entities(model.entity_names.names, model.entities_ED)
            start.fill_relations(model.relation_names, model.relations_RD, model.module)
        work = describe_edges(
            self.facts["step_path"], self._examples, model.entity_count, len(graph.relations)
        )
        with self.looping(history, plan="device, with the whole graph", work=work) as loop:
            loop.run(self)
        if self._best:
            copy_into(self._weights(), self._best)
        return self._smoothed(self._current(loop.kept_epoch)).to(torch.device("cpu"))

    def train_epoch(self, number: int) -> Epoch:
        model = self._model
        epoch = Epoch(**self._take_steps(number, self._steps(number), self._stepper.loss))
        self._check_weights(number, model.entities_ED, model.relations_RD)
        if self._ranker is None:
            return epoch
        model = self._smoothed(model)
        ends_UD = model.entities_ED[self._ranker.ends]
        ranks = model.ranks(self._ranker, ends_UD, VALIDATION_CANDIDATES, 0, self._config.device_budget)
        metrics = summarise(ranks, unseen=0, candidates=VALIDATION_CANDIDATES)
        return dataclasses.replace(epoch, mrr=metrics.mrr, hits_at_10=metrics.hits_at_10)

    def store(self, *, is_best: bool, is_checkpoint: bool) -> None:
        if is_best and self._ranker:
            self._best = {name: value.to("cpu", copy=True) for name, value in self._weights().items()}
        if is_checkpoint:
            parts = {"optimizer": self._stepper.state(), "best": {} if is_best else self._best}
            model_files.save(
                self._current(len(self.loop.history)),
                self._checkpoints.folder.path,
                self._checkpoints.description(finished=self.loop.is_done),
                {name: part for name, part in parts.items() if part},
            )

    def _steps(self, number: int) -> Generator[float, None, None]:
        seed = epoch_seed(self._config, number)
        with in_training(self._model.module, self._device, seed + 1):
            for batch in self._sampler.epoch(torch.Generator(self._device).manual_seed(seed)):
                self._stepper(batch)
                yield self._examples / self._sampler.steps

    def _restore(self, checkpoint: Contents) -> tuple[Epoch, ...]:
        stored = model_files.load(checkpoint.folder, self._model.module)
        optimizer, self._best = (
            checkpoint.part(name) if name in checkpoint.files else {} for name in ("optimizer", "best")
        )
        with checkpoint.interpreting():
            copy_into(self._weights(), self._weights(stored))
            copy_into(self._stepper.state(), optimizer)
        if not self._best:
            self.store(is_best=True, is_checkpoint=False)
        return stored.history

    def _weights(self, model: Embeddings | None = None) -> dict[str, Tensor]:
        model = model or self._model
        state = {} if model.module is None else model.module.state_dict()
        tables = {"entities": model.entities_ED, "relations": model.relations_RD}
        return tables | {f"decoder.{name}": value for name, value in state.items()}

    def _smoothed(self, model: Embeddings) -> Embeddings:
        if not (share := self._config.smoothing):
            return model
        vectors_ED = smoothed(model.entities_ED, self._graph.triples_T3, self._graph.weights_T, share)
        return dataclasses.replace(model, entities_ED=vectors_ED)

    def _current(self, kept_epoch: int) -> Embeddings:
        run = self.facts | {"kept_epoch": kept_epoch}
        return dataclasses.replace(self._model, history=tuple(self.loop.history), run=run)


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
        for shape in (
            (len(graph.entities), config.dim),
            (config.relation_rows(len(graph.relations)), relation_dim),
        )
    )
    return Embeddings(
        config=config,
        entity_names=graph.entities,
        relation_names=graph.relations,
        entities_ED=entities_ED,
        relations_RD=relations_RD,
        module=module,
    )


def bytes_needed(config: TrainingConfig, entities: int, edges: int) -> int:
    assert config.batch_size
    queries = 2 * min(config.batch_size, edges)
    rows = config.row_bytes + 4 * config.dim * bool(config.smoothing)
    return entities * rows + 4 * queries * (config.negatives or entities) + _EDGE_BYTES * edges

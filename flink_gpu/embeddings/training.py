"""`train`, `train_classifier` and `encode`: the calls that run a gang and return a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import pyarrow.compute as pc
import torch
from pyflink.table import Table

from flink_gpu.compute.embeddings import jobs, requests
from flink_gpu.compute.embeddings.checkpoints import with_resumed
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gnn import jobs as encoder_jobs
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig, EncoderConfig
from flink_gpu.compute.embeddings.gnn.encoder_files import StoredEncoder
from flink_gpu.compute.embeddings.gnn.planning import stored_row_bytes
from flink_gpu.compute.embeddings.partitioned.preprocessing import Partitions
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.fitting.settings import refuse_unknown
from flink_gpu.embeddings.classifier import Classifier
from flink_gpu.embeddings.inputs import check_labels, graph_tables, listed
from flink_gpu.embeddings.loading import load
from flink_gpu.embeddings.model import Model
from flink_gpu.embeddings.preprocessing import Graph, temporary_graph
from flink_gpu.embeddings.scratch import Scratch, snapshot
from flink_gpu.errors import DataError, UsageError
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import bridge_of
from flink_gpu.operators.progress import LogRecord, ProgressDisplay
from flink_gpu.operators.training_calls import TrainingCall
from flink_gpu.storage.manifests import Manifest
from flink_gpu.storage.paths import Location
from flink_gpu.storage.table_rows import StoredRows

AnyModel = TypeVar("AnyModel", Model, Classifier)
# An encoder's graph stays in one partition where its tables, and its nodes' rows, are no larger than this.
_SMALL_TABLES, _ONE_PARTITION_BYTES = 64 << 20, 512 << 20
# Partitions are cut before the labels are read.
_ASSUMED_CLASSES = 64


def train(
    edges: Table | Graph,
    model: str | torch.nn.Module | None = None,
    *,
    validation: Table | None = None,
    known: Sequence[Table] = (),
    encoder: str | None = None,
    features: Table | None = None,
    output: Location | None = None,
    preset: str | None = None,
    resume: bool = False,
    warm_start: Location | None = None,
    device: str | None = None,
    workers: int = 1,
    restarts: int | None = None,
    progress: bool | None = None,
    on_log: Callable[[LogRecord], None] | None = None,
    **settings: Any,
) -> Model:
    """Train a vector for each entity and relation, now. A graph that is too large is partitioned first.

    Args:
        edges: Columns `head` and `tail`, and optionally `relation` and `weight`; or what `preprocess` made.
        model: "complex", "distmult", "dot", "transe", "rotate", or a torch module. A module's
            `forward(head, relation)` returns query vectors, or `forward(head, relation, tail)` scores.
            Unset, "complex"; with `directed=False`, "dot", or for several relations "distmult".
        validation: Edges that are ranked after each epoch. The best epoch's vectors are kept.
        known: Other true edges, such as the test split. They are not learnt from; they only do not count
            against a validation rank.
        encoder: "graphsage", "gcn" or "gat", to compute vectors from neighbours. See docs/gnn.md.
        features: The nodes' features, as `id` and `vector`, for an encoder.
        output: A folder or URI for the model, checkpoint and TensorBoard files. TaskManagers must see it.
        preset: "fast" or "best". Other settings override it.
        resume: Go on from the checkpoint in `output`, if there is one.
        warm_start: A model's folder. Names that it knows start from its vectors.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. Unset, the option `gpu.device`.
        workers: How many ranks share the partitions and train at once.
        restarts: How often training starts again from its checkpoint after a failure. Unset, Flink's
            restart strategy decides.
        progress: Whether to show progress. Unset, only in a terminal or notebook.
        on_log: Called on the client with the losses and each epoch's figures.
        settings: Fields of `TrainingConfig`, such as `dim`, `epochs` and `memory_budget`.
    """
    request = TrainingRequest.checked(output, resume, restarts, warm_start)
    call = TrainingCall(request, ProgressDisplay(progress, on_log), workers, device)
    validates = edges.stored.validates if isinstance(edges, Graph) else validation is not None
    network = None
    if encoder is not None or features is not None:
        refuse_unknown(settings, [*TrainingConfig.names(), *EncoderConfig.names()])
        own = {name: settings.pop(name) for name in EncoderConfig.names() if name in settings}
        network = EncoderConfig.create(encoder=encoder, **own)
    config, module = requests.configuration(model, preset, settings, validates=validates)
    job = _GraphCall(call, config, edges, validation, known, features, has_encoder=network is not None)
    if network is not None:
        if config.smoothing:
            raise UsageError("An encoder already mixes in the neighbours' vectors. Leave out smoothing.")
        network = network.for_links(config.dim, has_features=job.has_features)
    with job.checked(validates=validates):
        if network is None:
            return job.train_plain(module)
        body = partial(encoder_jobs.train_links, config=config, encoder=network, module=module)
        return cast(Model, job.run(body, stored_row_bytes(config, network, config.dim), module))


def train_classifier(
    edges: Table | Graph,
    labels: Table,
    *,
    features: Table | None = None,
    validation: Table | None = None,
    output: Location | None = None,
    resume: bool = False,
    warm_start: Location | None = None,
    device: str | None = None,
    workers: int = 1,
    restarts: int | None = None,
    progress: bool | None = None,
    on_log: Callable[[LogRecord], None] | None = None,
    **settings: Any,
) -> Classifier:
    """Train a graph neural network to predict the label of every node from those of some, now.

    Args:
        edges: Columns `head` and `tail`, or what `preprocess` made.
        labels: Columns `id` and `label`, for the nodes to learn from.
        features: Columns `id` and `vector`. Without them, each node learns an input vector.
        validation: Labels of other nodes, which are predicted after each epoch. The best epoch is kept.
        output: A folder or URI for the model, checkpoint and TensorBoard files. TaskManagers must see it.
        resume: Go on from the checkpoint in `output`, if there is one.
        warm_start: The folder of a classifier with the same layers and classes, to start from.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. Unset, the option `gpu.device`.
        restarts: How often training starts again from its checkpoint after a failure. Unset, Flink's
            restart strategy decides.
        progress: Whether to show progress. Unset, only in a terminal or notebook.
        on_log: Called on the client with the losses and each epoch's figures.
        settings: Fields of `ClassifierConfig`, such as `encoder`, `layers` and `epochs`.
    """
    request = TrainingRequest.checked(output, resume, restarts, warm_start)
    call = TrainingCall(request, ProgressDisplay(progress, on_log), workers, device)
    config = ClassifierConfig.create(**settings)
    job = _GraphCall(call, config.training(), edges, features=features)
    labelled = {"labels": labels} if validation is None else {"labels": labels, "validation": validation}
    check_labels(labelled)
    filled = config.for_nodes(1, has_features=job.has_features)
    with job.checked(validates=validation is not None):
        size = stored_row_bytes(config.training(), filled, _ASSUMED_CLASSES)
        return cast(
            Classifier, job.run(partial(encoder_jobs.train_classes, config=config), size, inputs=labelled)
        )


def encode(
    model: AnyModel,
    edges: Table | Graph,
    *,
    features: Table | None = None,
    output: Location | None = None,
    device: str | None = None,
    memory_budget: int | str | None = None,
    device_budget: int | str | None = None,
) -> AnyModel:
    """Run a trained encoder over another graph, now, and return a model of that graph's nodes.

    Args:
        model: A `Classifier`, or a `Model` that was trained with an encoder.
        edges: The whole new graph. Its nodes may be ones that training never saw.
        features: As in training, for the new graph's nodes.
        output: A folder or URI for the new model, as the TaskManager sees it.
    """
    if not isinstance(model, Model | Classifier) or "encoder" not in model.run:
        raise UsageError("encode needs a model with an encoder. Train one with encoder='graphsage'.")
    config = TrainingConfig.create(optimizer="sgd", memory_budget=memory_budget, device_budget=device_budget)
    call = TrainingCall(TrainingRequest.checked(output, False, None), ProgressDisplay(False, None), 1, device)
    job = _GraphCall(call, config, edges, features=features, name="embeddings.encode")
    with job.checked(validates=False), Scratch() as shipped:
        model.save(source := shipped.folder(job.t_env))
        stored = StoredEncoder(source)
        size = stored_row_bytes(config, stored.config, len(stored.encoder.layers[-1].bias))
        module = model.decoder if isinstance(model, Model) else None
        return cast(
            AnyModel, job.run(partial(encoder_jobs.apply, config=config, source=source), size, module)
        )


class _GraphCall:
    """One call's graph, from the check of its tables to the model that its gang leaves."""

    def __init__(
        self,
        call: TrainingCall,
        config: TrainingConfig,
        edges: Table | Graph,
        validation: Table | None = None,
        known: Sequence[Table] = (),
        features: Table | None = None,
        *,
        has_encoder: bool = True,
        name: str = "embeddings.train",
    ) -> None:
        self._call, self._config, self._has_encoder, self._name = call, config, has_encoder, name
        if has_encoder and (call.workers or 1) > 1:
            raise UsageError(
                f"An encoder trains on one worker, so workers={call.workers} cannot be used. Leave it out. "
                "A graph that exceeds the worker's memory trains from the partition buffer."
            )
        self._graph = graph = edges if isinstance(edges, Graph) else None
        self._tables = {} if graph else graph_tables(edges, validation, known, features=features)
        self.t_env = graph.t_env if graph else bridge_of(edges).t_env
        self.has_features = graph.stored.feature_dim > 0 if graph else features is not None
        if graph and (validation is not None or listed(known) or features is not None):
            raise UsageError(
                "A preprocessed graph holds its own splits and features. Give them to preprocess, as "
                "validation, test and nodes."
            )
        if graph and config.partitions not in (None, graph.partitions):
            raise UsageError(
                f"{graph.folder} has {graph.partitions} partitions, not {config.partitions}. Leave out "
                "partitions, or preprocess again."
            )

    def checked(self, *, validates: bool) -> ProgressDisplay:
        """Make the last checks, and return the display to enter."""
        request = self._call.request
        requests.check_request(self._config, request, self._tables, self._call.device, validates=validates)
        self._layout = with_resumed("partitions", self._config, request)
        return self._call.display

    def train_plain(self, module: torch.nn.Module | None) -> Model:
        """Whole if the graph fits, and otherwise in partitions."""
        with ExitStack() as stack:
            if self._tables and self._call.workers == 1 and not requests.wants_partitions(self._layout):
                self._tables = {
                    name: stack.enter_context(snapshot(each)) for name, each in self._tables.items()
                }
                whole = partial(jobs.train_whole, config=self._config, module=module)
                if (trained := self._call.run(self._name, whole, inputs=self._tables)[0]) is not None:
                    return Model(trained)
            body = partial(jobs.train_partitioned, config=self._config, module=module)
            return cast(Model, self.run(body, self._config.row_bytes, module, once_partitioned=stack.close))

    def run(
        self,
        body: Callable[..., None],
        size: int,
        module: torch.nn.Module | None = None,
        inputs: Mapping[str, Table] | None = None,
        once_partitioned: Callable[[], None] = lambda: None,
    ) -> Model | Classifier:
        """Run `body` on the partitioned graph, whose nodes take `size` bytes each beside their features."""
        call, graph = self._call, self._graph
        with Scratch() as for_graph, Scratch() as for_model:
            if graph is None:
                call.display.note("Preprocessing the edges into partitions")
                graph = temporary_graph(self._tables, partial(self._partitions, size), for_graph)
            once_partitioned()
            request = replace(call.request, scratch=call.request.output or for_model.folder(self.t_env))
            body = partial(body, graph=graph.folder)
            replace(call, request=request).run(self._name, body, inputs=inputs, t_env=self.t_env)
            model = load(request.folder, decoder=module)
            if isinstance(model, Model) and model.stays_in_its_folder:
                for_model.keep()
            return model

    def _partitions(self, size: int, tables: Mapping[str, Manifest]) -> Partitions:
        config, limit = self._layout, Bridge.of(self.t_env).options()["gpu.memory.limit"]
        size += 4 * _feature_dim(StoredRows(tables["nodes"])) if "nodes" in tables else 0
        choose = requests.choose_partitions(config, size, self._call.workers or 1, limit)
        is_limited = (
            limit or config.memory_budget or config.device_budget or requests.wants_partitions(config)
        )
        is_large = sum(table.bytes for table in tables.values()) > _SMALL_TABLES
        if is_limited or is_large or not self._has_encoder:
            return choose
        return lambda nodes: 1 if nodes * size <= _ONE_PARTITION_BYTES else choose(nodes)


def _feature_dim(features: StoredRows) -> int:
    for batch in features.arrow(["vector"]):
        if longest := pc.max(pc.list_value_length(batch["vector"])).as_py():
            return longest
    raise DataError("features holds no vector. Check the file or the query's filter, or leave features out.")

"""Link prediction with an encoder, which `train` hands over, and `encode`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.config import CUSTOM_MODEL, TrainingConfig
from flink_gpu.compute.embeddings.decoders import make_decoder
from flink_gpu.compute.embeddings.evaluation import nothing_to_rank
from flink_gpu.compute.embeddings.gnn import jobs
from flink_gpu.compute.embeddings.gnn.config import EncoderConfig, check_names
from flink_gpu.compute.embeddings.gnn.encoder_files import StoredEncoder
from flink_gpu.compute.embeddings.gnn.planning import stored_row_bytes
from flink_gpu.compute.embeddings.partitioned.model import StoredEmbeddings
from flink_gpu.compute.embeddings.trainer import check_request
from flink_gpu.embeddings.classifier import Classifier, load_classifier
from flink_gpu.embeddings.encoder_jobs import EncoderDisplay, Request, graph_of, has_features
from flink_gpu.embeddings.model import Model
from flink_gpu.embeddings.preprocessing import Graph
from flink_gpu.embeddings.scratch import Scratch
from flink_gpu.embeddings.training import checked_inputs
from flink_gpu.errors import UsageError
from flink_gpu.storage.paths import AnyPath, Location

if TYPE_CHECKING:
    from pyflink.table import Table

AnyModel = TypeVar("AnyModel", Model, Classifier)


def train_with_encoder(
    edges: Table | Graph,
    model: str | torch.nn.Module | None,
    *,
    features: Table | None,
    validation: Table | None,
    known: Sequence[Table],
    output: Location | None,
    preset: str | None,
    resume: bool,
    warm_start: Location | None,
    device: str | None,
    workers: int,
    progress: bool | None,
    **settings: Any,
) -> Model:
    """`train`, where `settings` may also be fields of `EncoderConfig`."""
    check_names(settings, TrainingConfig, EncoderConfig)
    encoder = EncoderConfig.create(**{name: settings.pop(name, None) for name in EncoderConfig.names()})
    module = model if isinstance(model, torch.nn.Module) else None
    if model == CUSTOM_MODEL:
        raise UsageError("For a decoder of your own, pass its torch module: model=MyDecoder().")
    config = TrainingConfig.create(preset, model=model if module is None else CUSTOM_MODEL, **settings)
    make_decoder(config.model, module)
    inputs = checked_inputs(edges, validation, known, config)
    encoder = encoder.for_links(config.dim, has_features=has_features(edges, features))
    validates = edges.validates if isinstance(edges, Graph) else validation is not None
    check_request(config, has_validation=validates, has_output=output is not None, resume=resume)
    request = Request.checked(
        config, output=output, resume=resume, warm_start=warm_start, device=device, workers=workers
    )
    row_bytes = stored_row_bytes(config, encoder, config.dim)
    with (
        EncoderDisplay(progress) as display,
        graph_of(edges, inputs, features, request.config, row_bytes, display) as graph,
        Scratch(graph.t_env) as scratch,
    ):
        if validates and not graph.validates:
            raise nothing_to_rank(0)
        body = partial(jobs.train_links, config=config, encoder=encoder, module=module)
        return _opened(request.train(body, graph, scratch, display), module, scratch)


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
    from flink_gpu.operators.flow import bridge_of
    from flink_gpu.operators.gang import run_gang

    if not isinstance(model, Model | Classifier) or "encoder" not in model.run:
        raise UsageError("encode needs a model with an encoder. Train one with encoder='graphsage'.")
    config = TrainingConfig.create(optimizer="sgd", memory_budget=memory_budget, device_budget=device_budget)
    inputs = checked_inputs(edges, None, (), config)
    has_features(edges, features)
    request = Request.checked(config, output=output, device=device)
    t_env = edges.t_env if isinstance(edges, Graph) else bridge_of(edges).t_env
    with Scratch(t_env) as shipped, Scratch(t_env) as scratch:
        model.save(source := shipped.folder())
        stored = StoredEncoder(source)
        row_bytes = stored_row_bytes(config, stored.config, len(stored.encoder.layers[-1].bias))
        with graph_of(edges, inputs, features, config, row_bytes, EncoderDisplay(False)) as graph:
            stored.check_features(graph.stored)
            path = request.output or scratch.folder()
            body = partial(jobs.apply, source=source, graph=graph.folder, output=path, config=config)
            run_gang(
                body,
                name="embeddings.encode",
                t_env=t_env,
                workers=1,
                device=request.device,
                clears_card=True,
                restarts=0,
            )
        if isinstance(model, Classifier):
            return load_classifier(path)
        return _opened(path, model._embeddings.module, scratch)


def _opened(path: AnyPath, module: torch.nn.Module | None, scratch: Scratch) -> Model:
    trained = model_files.open_model(path, module)
    if isinstance(trained, StoredEmbeddings):
        scratch.keep()
    return Model(trained)

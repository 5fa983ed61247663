"""`train`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from flink_gpu.checks import check_count
from flink_gpu.compute.embeddings import jobs, model_files, trainer
from flink_gpu.compute.embeddings.checkpoints import checkpoint_partitions
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.evaluation import nothing_to_rank
from flink_gpu.compute.embeddings.model import Trained
from flink_gpu.compute.embeddings.partitioned.model import StoredEmbeddings
from flink_gpu.compute.embeddings.partitioned.placement import row_bytes
from flink_gpu.compute.embeddings.requests import choose_partitions, configuration, wants_partitions
from flink_gpu.embeddings.inputs import allows_cpu, check_edges, listed, model_path
from flink_gpu.embeddings.model import Model
from flink_gpu.embeddings.preprocessing import Graph, temporary_graph
from flink_gpu.embeddings.progress import TrainingDisplay
from flink_gpu.embeddings.scratch import Scratch, snapshot
from flink_gpu.embeddings.splitting import split as split
from flink_gpu.errors import UsageError
from flink_gpu.runtime.options import check_device
from flink_gpu.storage import part_folders
from flink_gpu.storage.paths import AnyPath, Location

if TYPE_CHECKING:
    from pyflink.table import Table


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
    progress: bool | None = None,
    **settings: Any,
) -> Model:
    """Train a vector for each entity and relation, now. A graph that is too large is partitioned first.

    Args:
        edges: Columns `head` and `tail`, and optionally `relation` and `weight`; or what `preprocess` made.
        model: "complex" (the default), "distmult", "dot", "transe", "rotate", or a torch module. A module's
            `forward(head, relation)` returns query vectors, or `forward(head, relation, tail)` scores.
        validation: Edges that are ranked after each epoch. The best epoch's vectors are kept.
        known: Other true edges, such as the test split. They are not learnt from; they only do not count
            against a validation rank.
        encoder: "graphsage", "gcn" or "gat", to compute vectors from neighbours. See docs/gnn.md.
        features: The nodes' features, as `id` and `vector`, for an encoder.
        output: A folder or URI for the model and its checkpoint, as the TaskManager sees it.
        preset: "fast" or "best". Other settings override it.
        resume: Go on from the checkpoint in `output`, if there is one.
        warm_start: A model's folder. Names that it knows start from its vectors.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. Unset, the option `gpu.device`.
        workers: How many ranks share the partitions and train at once.
        progress: Whether to show progress. Unset, only in a terminal or notebook.
        settings: Fields of `TrainingConfig`, such as `dim`, `epochs` and `memory_budget`.
    """
    if encoder is not None or features is not None:
        from flink_gpu.embeddings.encoders import train_with_encoder

        return train_with_encoder(
            edges,
            model,
            encoder=encoder,
            features=features,
            validation=validation,
            known=known,
            output=output,
            preset=preset,
            resume=resume,
            warm_start=warm_start,
            device=device,
            workers=workers,
            progress=progress,
            **settings,
        )
    config, module = configuration(model, preset, device, settings)
    request = _Request(
        config=config,
        module=module,
        output=None if output is None else model_path(output, "output"),
        resume=resume,
        warm_start=None if warm_start is None else model_path(warm_start, "warm_start"),
        device=None if device is None else check_device(device),
        workers=check_count(workers, "workers"),
    )
    inputs = checked_inputs(edges, validation, known, config)
    validates = edges.validates if isinstance(edges, Graph) else validation is not None
    trainer.check_request(config, has_validation=validates, has_output=output is not None, resume=resume)
    with TrainingDisplay(progress) as display:
        if isinstance(edges, Graph):
            return Model(_train_partitioned(edges, request, display))
        return Model(_train_tables(inputs, request, display))


def checked_inputs(
    edges: Table | Graph, validation: Table | None, known: Sequence[Table], config: TrainingConfig
) -> dict[str, Table]:
    """The tables by name: "edges", "validation" and "known[0]" onwards. A graph has none."""
    from flink_gpu.operators.flow import bridge_of

    if isinstance(edges, Graph):
        if validation is not None or listed(known):
            raise UsageError(
                "A preprocessed graph holds its own splits. Give validation and test to preprocess."
            )
        if config.partitions not in (None, edges.partitions):
            raise UsageError(
                f"{edges.folder} has {edges.partitions} partitions, not {config.partitions}. Leave out "
                "partitions, or preprocess again."
            )
        return {}
    inputs = {"edges": edges} if validation is None else {"edges": edges, "validation": validation}
    for index, table in enumerate(listed(known)):
        if validation is None:
            raise UsageError("known only filters the ranking of validation edges. Pass validation too.")
        inputs[f"known[{index}]"] = table
    for name, table in inputs.items():
        bridge_of(table)
        check_edges(table, name)
    return inputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Request:
    config: TrainingConfig
    module: torch.nn.Module | None
    output: AnyPath | None
    resume: bool
    warm_start: AnyPath | None
    device: str | None
    workers: int

    def run(self, body: Callable[..., Any], display: TrainingDisplay, **keywords: Any) -> Any:
        from flink_gpu.operators.gang import run_gang

        shared = {name: getattr(self, name) for name in ("config", "module", "resume", "warm_start")}
        return run_gang(
            partial(body, **shared),
            name="embeddings.train",
            workers=self.workers,
            device=self.device,
            clears_card=True,
            # Bad data or a diverging loss would only fail again.
            restarts=0,
            on_event=lambda _, event: display.show(event),
            **keywords,
        ).values[0]


def _train_tables(inputs: Mapping[str, Table], request: _Request, display: TrainingDisplay) -> Trained:
    from flink_gpu.operators.flow import bridge_of

    config, output = request.config, request.output
    if request.resume and output is not None and not config.partitions:
        config = dataclasses.replace(config, partitions=checkpoint_partitions(output))
    limit = bridge_of(inputs["edges"]).options()["gpu.memory.limit"]
    partitions = choose_partitions(config, row_bytes(config), request.workers, limit)
    with ExitStack() as stack:
        with ExitStack() as snapshots:
            if request.workers == 1 and not wants_partitions(config):
                inputs = {name: snapshots.enter_context(snapshot(table)) for name, table in inputs.items()}
                may_use_cpu = allows_cpu(bridge_of(inputs["edges"]).t_env, request.device)
                body = partial(jobs.train, output=output, may_use_cpu=may_use_cpu)
                if (model := request.run(body, display, inputs=inputs)) is not None:
                    return model
            if output is not None:
                part_folders.prepare(output)
            display.note("Preprocessing the edges into partitions")
            known = [table for name, table in inputs.items() if name.startswith("known")]
            graph = stack.enter_context(
                temporary_graph(
                    inputs["edges"], validation=inputs.get("validation"), test=known, partitions=partitions
                )
            )
        if "validation" in inputs and not graph.validates:
            raise nothing_to_rank(0)
        return _train_partitioned(graph, request, display)


def _train_partitioned(graph: Graph, request: _Request, display: TrainingDisplay) -> Trained:
    with Scratch(graph.t_env) as scratch:
        output = request.output or scratch.folder()
        body = partial(
            jobs.train_partitioned,
            graph=graph.folder,
            output=output,
            checkpoints=request.output is not None,
            may_use_cpu=allows_cpu(graph.t_env, request.device),
        )
        request.run(body, display, t_env=graph.t_env)
        model = model_files.open_model(output, request.module)
        if isinstance(model, StoredEmbeddings):
            scratch.keep()
        return model

"""Training and evaluating graph embeddings."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from flink_gpu.compute.embeddings import export, jobs, model_files, requests, trainer
from flink_gpu.compute.embeddings.checkpoints import checkpoint_partitions
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.evaluation import check_candidates, nothing_to_rank
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.placement import row_bytes
from flink_gpu.errors import UsageError
from flink_gpu.storage import part_folders
from flink_gpu.storage.paths import locate
from flink_gpu.worker.serving.algorithms.declaring import algorithm
from flink_gpu.worker.serving.calls import Call, Outcome

_EDGE_COLUMNS = ("head", "relation", "tail", "weight")


@algorithm(
    "embeddings:train",
    "model",
    config=TrainingConfig,
    leaves_out=["encoder", "features"],
    restarts=0,
    clears_card=True,
)
def train_embeddings(call: Call, *, entities: str | None, **settings: Any) -> Outcome:
    """Trains a vector for each entity and relation of a table of edges. The model scores an edge.

    Args:
        model: The decoder: complex (the default), distmult, dot, transe or rotate.
        entities: A name under which the entities' `id` and `vector` are persisted too.
    """
    gang, output = call.gang, call.folder
    model, preset, resume, start = (
        settings.pop(name) for name in ("model", "preset", "resume", "warm_start")
    )
    config, _ = requests.configuration(
        model, preset, None if gang.may_fall_back else gang.device.type, settings
    )
    _check_inputs(call, "edges")
    if "known[0]" in call.inputs and "validation" not in call.inputs:
        raise UsageError("known only filters the ranking of validation edges. Pass validation too.")
    trainer.check_request(config, has_validation="validation" in call.inputs, has_output=True, resume=resume)
    call.keep(entities=entities)
    arguments = {
        "config": config,
        "module": None,
        "output": output,
        "resume": resume,
        "warm_start": None if start is None else locate(start, "warm_start"),
        "may_use_cpu": gang.may_fall_back,
    }
    if resume and not config.partitions:
        config = dataclasses.replace(config, partitions=checkpoint_partitions(output))
    if gang.size > 1 or requests.wants_partitions(config) or jobs.train(gang, **arguments) is None:
        jobs.train_partitioned(gang, graph=_partitioned(call, config), checkpoints=True, **arguments)
    if gang.rank:
        call.gather()
        return Outcome()

    trained = model_files.open_model(output)
    for names, vectors in trained.shards() if entities is not None else ():
        gang.write("entities", export.vector_table(names, vectors.numpy()))
    call.gather()
    figures = {"entities": trained.entity_count, "relations": len(trained.relation_names)}
    history: dict[str, Any] = {"loss": [epoch.loss for epoch in trained.history]}
    if "validation" in call.inputs:
        history["validation_mrr"] = [epoch.mrr for epoch in trained.history]
    return Outcome(
        figures | history, tuple(name for name in _EDGE_COLUMNS[:3] if name in call.schema()), "FLOAT"
    )


@algorithm("embeddings:Model.evaluate", "trained", workers=1, clears_card=True)
def evaluate_embeddings(call: Call, **settings: Any) -> Outcome:
    """Ranks the head and the tail of each edge of a table among all entities of a model."""
    _check_inputs(call, "test")
    check_candidates(**settings)
    model, gang = model_files.open_model(call.folder), call.gang
    return Outcome(vars(jobs.evaluate_model(gang, model, None, may_use_cpu=gang.may_fall_back, **settings)))


def _check_inputs(call: Call, role: str) -> None:
    """Also gives the gang's main input the name of its `role`."""
    call.gang.inputs[role] = call.gang.inputs.pop("input")
    for name, rows in call.gang.inputs.items():
        requests.check_edge_columns(rows.schema, name)


def _partitioned(call: Call, config: TrainingConfig) -> Path:
    """The graph that `embeddings.preprocess` would write."""
    gang = call.gang
    choose = requests.choose_partitions(
        config, row_bytes(config), gang.size, gang.options["gpu.memory.limit"]
    )
    if not isinstance(scratch := gang.folder, Path):
        raise UsageError(
            "A graph that is large or has several workers is partitioned in gpu.persist.dir, which must then "
            "be a local or mounted folder, and is a URI. Choose such a folder, or preprocess it in Python."
        )
    path = scratch / "graph"
    if gang.rank == 0:
        part_folders.prepare(call.folder)
        path.mkdir(parents=True, exist_ok=True)
    gang.group.barrier()
    jobs.write_graph(gang, path=path, partitions=choose)
    graph = PartitionedGraph(path)
    if "validation" in gang.inputs and not (graph.edge_counts["validation"] or graph.unseen["validation"]):
        raise nothing_to_rank(0)
    return path

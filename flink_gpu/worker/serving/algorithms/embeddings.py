"""Training and evaluating graph embeddings."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from flink_gpu.compute.embeddings import export, jobs, model_files, requests
from flink_gpu.compute.embeddings.checkpoints import with_resumed
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import NAME_COLUMNS
from flink_gpu.compute.embeddings.evaluation import check_candidates, nothing_to_rank
from flink_gpu.compute.embeddings.metrics import check_hits
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.errors import UsageError
from flink_gpu.worker.serving.calls import Call, Outcome
from flink_gpu.worker.serving.declaring import algorithm


@algorithm(
    "model",
    config=TrainingConfig,
    leaves_out=["encoder", "features"],
    clears_card=True,
)
def train_embeddings(call: Call, *, entities: str | None, **settings: Any) -> Outcome:
    """Trains a vector for each entity and relation of a table of edges. The model scores an edge.

    Args:
        model: The decoder: complex, distmult, dot, transe or rotate. Unset, it suits `directed`.
        entities: A name under which the entities' `id` and `vector` are persisted too.
    """
    gang, request, validates = call.gang, call.request(settings), "validation" in call.inputs
    model, preset = settings.pop("model"), settings.pop("preset")
    config, _ = requests.configuration(model, preset, settings, validates=validates)
    _check_inputs(call, "edges")
    device = None if gang.may_fall_back else gang.device.type
    requests.check_request(config, request, call.inputs, device, validates=validates)
    call.keep(entities=entities)
    layout = with_resumed("partitions", config, request)
    needs_partitions = gang.size > 1 or requests.wants_partitions(layout)
    if needs_partitions or not jobs.train_whole(gang, request, config, None):
        jobs.train_partitioned(gang, request, _partitioned(call, layout), config, None)
    if gang.rank:
        call.gather()
        return Outcome()

    trained = model_files.open_model(call.folder)
    for names, vectors in trained.shards() if entities is not None else ():
        gang.write("entities", export.vector_table(names, vectors.numpy()))
    call.gather()
    figures = {"entities": trained.entity_count, "relations": len(trained.relation_names)}
    history: dict[str, Any] = {"loss": [epoch.loss for epoch in trained.history]}
    if "validation" in call.inputs:
        history["validation_mrr"] = [epoch.mrr for epoch in trained.history]
    return Outcome(figures | history, tuple(name for name in NAME_COLUMNS if name in call.schema()), "FLOAT")


@algorithm("trained", workers=1, clears_card=True)
def evaluate_embeddings(call: Call, **settings: Any) -> Outcome:
    """Ranks the head and the tail of each edge of a table among all entities of a model."""
    _check_inputs(call, "test")
    check_candidates(settings["candidates"], settings["seed"])
    settings["hits"] = check_hits(settings["hits"])
    return Outcome(jobs.evaluate(call.gang, model_files.open_model(call.folder), None, **settings).figures())


def _check_inputs(call: Call, role: str) -> None:
    """Also gives the gang's main input the name of its `role`."""
    call.gang.inputs[role] = call.gang.inputs.pop("input")
    for name, rows in call.gang.inputs.items():
        requests.check_edge_columns(rows.schema, name)


def _partitioned(call: Call, config: TrainingConfig) -> Path:
    """The graph that `embeddings.preprocess` would write."""
    gang = call.gang
    choose = requests.choose_partitions(config, config.row_bytes, gang.size, gang.options["gpu.memory.limit"])
    if not isinstance(scratch := gang.folder, Path):
        raise UsageError(
            "A graph that is large or has several workers is partitioned in gpu.persist.dir, which must then "
            "be a local or mounted folder, and is a URI. Choose such a folder, or preprocess it in Python."
        )
    path = scratch / "graph"
    path.mkdir(parents=True, exist_ok=True)
    jobs.write_graph(gang, path=path, partitions=choose)
    if "validation" in gang.inputs and not PartitionedGraph(path).validates:
        raise nothing_to_rank(0)
    return path

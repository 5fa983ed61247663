"""Node classification: `train_classifier`, and the `Classifier` that it returns."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from flink_gpu.compute.embeddings.gnn import jobs
from flink_gpu.compute.embeddings.gnn.classifier import (
    ClassifierEpoch,
    ClassifierMetrics,
    ClassLookup,
    NodeClasses,
)
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig
from flink_gpu.compute.embeddings.gnn.planning import stored_row_bytes
from flink_gpu.compute.embeddings.gnn.predictions import export_predictions
from flink_gpu.compute.embeddings.trainer import check_request
from flink_gpu.embeddings.encoder_jobs import EncoderDisplay, Request, check_columns, graph_of, has_features
from flink_gpu.embeddings.inputs import model_path
from flink_gpu.embeddings.preprocessing import Graph
from flink_gpu.embeddings.scratch import Scratch
from flink_gpu.embeddings.training import checked_inputs
from flink_gpu.errors import UsageError
from flink_gpu.storage.paths import AnyPath, Location
from flink_gpu.storage.table_rows import StoredRows

if TYPE_CHECKING:
    from pyflink.table import Table, TableEnvironment

# Partitions are cut before the labels are read.
_ASSUMED_CLASSES = 64


class Classifier:
    """The class probabilities of every node of a graph. `train_classifier`, `encode` and `load` make one."""

    def __init__(self, stored: NodeClasses) -> None:
        self._stored = stored

    def __repr__(self) -> str:
        return (
            f"<{self.config.encoder} classifier: {self._stored.nodes:,} nodes, {len(self.classes):,} classes>"
        )

    @property
    def classes(self) -> list[Any]:
        """The labels, in the order of `probabilities`."""
        return self._stored.labels.to_pylist()

    @property
    def config(self) -> ClassifierConfig:
        """The settings of training, with the ones that it chose filled in."""
        return self._stored.config

    @property
    def history(self) -> tuple[ClassifierEpoch, ...]:
        return self._stored.history

    @property
    def run(self) -> dict[str, Any]:
        """How training ran: its `device`, `placement`, `kept_epoch`, `unseen_labels` and more."""
        return dict(self._stored.run)

    def evaluate(self, test: Table | pa.Table) -> ClassifierMetrics:
        """Compare the predictions with a table of `id` and `label`. A PyArrow table needs no JVM."""
        if isinstance(test, pa.Table):
            return self._stored.evaluate([test])
        from flink_gpu.operators.persistence import blocks_of

        check_columns(test, "test", "label")
        with blocks_of(test, action="evaluate") as manifest:
            return self._stored.evaluate(StoredRows(manifest).arrow(["id", "label"]))

    def predict(self, nodes: Any, column: str = "id") -> Any:
        """The columns of `nodes` plus `prediction` and `probability`, which are NULL for an unknown node.

        Args:
            nodes: A Table or a DataStream, for which this is lazy, or a PyArrow table.
            column: The column that names the node.
        """
        if isinstance(nodes, pa.Table):
            _check_ids({field.name: field.type for field in nodes.schema}, column)
            found = ClassLookup(**self._stored.lookup_arguments())(nodes[column])
            nodes = nodes.select(
                [name for name in nodes.column_names if name not in ("prediction", "probability")]
            )
            return nodes.append_column("prediction", found[0]).append_column("probability", found[1])
        from flink_gpu.operators.flow import schema_of_table
        from flink_gpu.operators.mapping import map_batches

        _check_ids({name: type_.arrow for name, type_ in schema_of_table(nodes).items()}, column)
        label_type = "BIGINT" if pa.types.is_integer(self._stored.labels.type) else "STRING"
        return map_batches(
            nodes,
            ClassLookup,
            inputs=[column],
            outputs={"prediction": label_type, "probability": "FLOAT"},
            constants=self._stored.lookup_arguments(),
            library="arrow",
            device="cpu",
            keep=True,
        )

    def nodes(self, t_env: TableEnvironment) -> Table:
        """A table of every node: `id`, `prediction`, `probability` and `probabilities`."""
        from flink_gpu.operators.interchange import from_arrow

        return from_arrow(t_env, self.to_arrow())

    def to_arrow(self) -> pa.Table:
        """`nodes`, as a PyArrow table."""
        return pa.concat_tables(self._stored.tables())

    def save(self, folder: Location) -> None:
        """Store the classifier for `load`, atomically replacing a model that is there."""
        self._stored.save(model_path(folder, "folder"))

    def export(self, folder: Location, format: str = "parquet") -> list[AnyPath]:
        """Write `nodes` as a "parquet" or "tsv" file beside the classes, and return the paths."""
        return export_predictions(self._stored, model_path(folder, "folder"), format)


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
    progress: bool | None = None,
    **settings: Any,
) -> Classifier:
    """Train a graph neural network to predict the label of every node from those of some, now.

    Args:
        edges: Columns `head` and `tail`, or what `preprocess` made.
        labels: Columns `id` and `label`, for the nodes to learn from.
        features: Columns `id` and `vector`. Without them, each node learns an input vector.
        validation: Labels of other nodes, which are predicted after each epoch. The best epoch is kept.
        output: A folder or URI for the classifier and its checkpoint, as the TaskManager sees it.
        resume: Go on from the checkpoint in `output`, if there is one.
        warm_start: The folder of a classifier with the same layers and classes, to start from.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. Unset, the option `gpu.device`.
        progress: Whether to show progress. Unset, only in a terminal or notebook.
        settings: Fields of `ClassifierConfig`, such as `encoder`, `layers` and `epochs`.
    """
    config = ClassifierConfig.create(**settings)
    shared = config.training()
    inputs = checked_inputs(edges, None, (), shared)
    labelled = {"labels": labels} if validation is None else {"labels": labels, "validation": validation}
    for name, table in labelled.items():
        check_columns(table, name, "label")
    filled = config.for_nodes(1, has_features=has_features(edges, features))
    if config.patience and validation is None:
        raise UsageError("patience needs validation labels to judge epochs by. Pass validation.")
    check_request(shared, has_validation=True, has_output=output is not None, resume=resume)
    request = Request.checked(
        shared, output=output, resume=resume, warm_start=warm_start, device=device, workers=workers
    )
    row_bytes = stored_row_bytes(shared, filled, _ASSUMED_CLASSES)
    with (
        _ClassifierDisplay(progress) as display,
        graph_of(edges, inputs, features, request.config, row_bytes, display) as graph,
        Scratch(graph.t_env) as scratch,
    ):
        body = partial(jobs.train_classes, config=config)
        return load_classifier(request.train(body, graph, scratch, display, **labelled))


def load_classifier(path: AnyPath) -> Classifier:
    return Classifier(NodeClasses(path))


class _ClassifierDisplay(EncoderDisplay):
    def show(self, event: dict[str, Any]) -> None:
        if event.get("accuracy") is not None:
            self._validation = f"  validation accuracy {event['accuracy']:.3f}"
        if event["event"] == "epoch" and self._is_shown and not self._is_live:
            self._console.print(
                f"epoch {event['epoch']}/{event['epochs']}  loss {event['loss']:.3f}{self._validation}"
            )
        else:
            super().show(event)
        if unseen := event.get("unseen_labels"):
            self.note(f"{unseen:,} labels are left out: their nodes have neither an edge nor features")

    def _start(self, event: dict[str, Any]) -> None:
        path = f"a {event['encoder']} encoder and {event['labelled_nodes']:,} labels"
        super()._start(event | {"step_path": path, "unseen_validation_edges": 0})


def _check_ids(types: dict[str, pa.DataType], column: str) -> None:
    if column not in types:
        raise UsageError(f"nodes has no column {column!r}, only {', '.join(types)}. Name it with column=.")
    if not any(
        is_kind(types[column])
        for is_kind in (pa.types.is_string, pa.types.is_large_string, pa.types.is_integer)
    ):
        raise UsageError(f"Column {column!r} of nodes is {types[column]}. Make it a string or an integer.")

"""A trained node classifier, as the client sees it."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
from pyflink.table import Table, TableEnvironment

from flink_gpu.checks import check_columns
from flink_gpu.compute.embeddings.edges import NODE_COLUMNS
from flink_gpu.compute.embeddings.gnn.classifier import ClassifierMetrics, ClassLookup, NodeClasses
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig
from flink_gpu.compute.embeddings.gnn.predictions import export_predictions
from flink_gpu.compute.embeddings.history import ClassifierEpoch
from flink_gpu.embeddings.inputs import check_labels
from flink_gpu.operators.flow import schema_of_table
from flink_gpu.operators.interchange import from_arrow
from flink_gpu.operators.mapping import map_batches
from flink_gpu.operators.persistence import blocks_of
from flink_gpu.storage.paths import AnyPath, Location, locate
from flink_gpu.storage.table_rows import StoredRows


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
        check_labels({"test": test})
        with blocks_of(test, action="evaluate") as manifest:
            return self._stored.evaluate(StoredRows(manifest).arrow(["id", "label"]))

    def predict(self, nodes: Any, column: str = "id") -> Any:
        """The columns of `nodes` plus `prediction` and `probability`, which are NULL for an unknown node.

        Args:
            nodes: A Table or a DataStream, for which this is lazy, or a PyArrow table.
            column: The column that names the node.
        """
        if isinstance(nodes, pa.Table):
            check_columns(nodes.schema, "nodes", {column: NODE_COLUMNS["id"]})
            found = ClassLookup(**self._stored.lookup_arguments())(nodes[column])
            nodes = nodes.select(
                [name for name in nodes.column_names if name not in ("prediction", "probability")]
            )
            return nodes.append_column("prediction", found[0]).append_column("probability", found[1])
        check_columns(schema_of_table(nodes), "nodes", {column: NODE_COLUMNS["id"]})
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
        return from_arrow(t_env, self.to_arrow())

    def to_arrow(self) -> pa.Table:
        """`nodes`, as a PyArrow table."""
        return pa.concat_tables(self._stored.tables())

    def save(self, folder: Location) -> None:
        """Store the classifier for `load`, atomically replacing a model that is there."""
        self._stored.save(locate(folder, "folder"))

    def export(self, folder: Location, format: str = "parquet") -> list[AnyPath]:
        """Write `nodes` as a "parquet" or "tsv" file beside the classes, and return the paths."""
        return export_predictions(self._stored, locate(folder, "folder"), format)

"""A classifier's predictions as files that other tools read."""

from __future__ import annotations

from pathlib import Path

import pyarrow.parquet as pq

from flink_gpu.compute.embeddings.export import ESCAPES
from flink_gpu.compute.embeddings.gnn.classifier import NodeClasses
from flink_gpu.errors import UsageError
from flink_gpu.storage.exports import export_files
from flink_gpu.storage.paths import AnyPath


def export_predictions(model: NodeClasses, folder: AnyPath, format: str) -> list[AnyPath]:
    if format not in _WRITERS:
        raise UsageError(f"A classifier is exported as {' or '.join(_WRITERS)}, not as {format!r}.")
    description = {
        "format": "flink-gpu-classifier-export",
        "version": 1,
        "files": format,
        "classes": model.labels.to_pylist(),
    }
    return export_files(
        folder, description, lambda scratch: _WRITERS[format](model, scratch / f"nodes.{format}")
    )


def _write_parquet(model: NodeClasses, path: Path) -> None:
    with pq.ParquetWriter(path, next(model.tables()).schema) as writer:
        for table in model.tables():
            writer.write_table(table)


def _write_tsv(model: NodeClasses, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for table in model.tables():
            for batch in table.to_batches(1 << 12):
                for row in batch.to_pylist():
                    names = (str(row[column]).translate(ESCAPES) for column in ("id", "prediction"))
                    numbers = (f"{value:.9g}" for value in (row["probability"], *row["probabilities"]))
                    file.write("\t".join([*names, *numbers]) + "\n")


_WRITERS = {"parquet": _write_parquet, "tsv": _write_tsv}

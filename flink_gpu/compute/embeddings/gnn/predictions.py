"""A classifier's predictions as files that other tools read."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from flink_gpu.compute.embeddings.export import _ESCAPES, DESCRIPTION
from flink_gpu.compute.embeddings.gnn.classifier import NodeClasses
from flink_gpu.errors import StorageError, UsageError


def export_predictions(model: NodeClasses, folder: Path, format: str) -> list[Path]:
    """Files are finished in a scratch folder first, so a failure leaves no half-written file."""
    if format not in _WRITERS:
        raise UsageError(f"A classifier is exported as {' or '.join(_WRITERS)}, not as {format!r}.")
    description = {
        "format": "flink-gpu-classifier-export",
        "version": 1,
        "files": format,
        "classes": model.labels.to_pylist(),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as name:
            scratch = Path(name)
            _WRITERS[format](model, scratch / f"nodes.{format}")
            (scratch / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n")
            return [path.replace(folder / path.name) for path in sorted(scratch.iterdir())]
    except OSError as error:
        raise StorageError(
            f"Cannot export to {folder}: {error.strerror or error}. Choose a writable folder with free space."
        ) from error


def _write_parquet(model: NodeClasses, path: Path) -> None:
    with pq.ParquetWriter(path, next(model.tables()).schema) as writer:
        for table in model.tables():
            writer.write_table(table)


def _write_tsv(model: NodeClasses, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for table in model.tables():
            for batch in table.to_batches(1 << 12):
                for row in batch.to_pylist():
                    names = (str(row[column]).translate(_ESCAPES) for column in ("id", "prediction"))
                    numbers = (f"{value:.9g}" for value in (row["probability"], *row["probabilities"]))
                    file.write("\t".join([*names, *numbers]) + "\n")


_WRITERS = {"parquet": _write_parquet, "tsv": _write_tsv}

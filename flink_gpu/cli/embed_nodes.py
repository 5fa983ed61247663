"""The parts of `flink-gpu embed` that are about nodes: files of features and labels, and classifiers."""

import dataclasses
import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import typer

import flink_gpu as gpu
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig
from flink_gpu.errors import DataError, UsageError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyflink.table import Table, TableEnvironment

    from flink_gpu.embeddings import Classifier, ClassifierMetrics


def refuse(why: str, **flags: Any) -> None:
    """Name the first of `flags` that was given."""
    for name, value in flags.items():
        if value is not None and value is not False and value != []:
            raise UsageError(f"--{name.replace('_', '-')} {why}. Leave it out.")


def read_features(t_env: "TableEnvironment", path: str) -> "Table":
    """In a text file the first column is the id, since numbers there could also be taken for a feature."""
    from flink_gpu.formats.binary_vectors import SUFFIXES

    suffix = _suffix(path)
    if suffix == ".parquet":
        return gpu.read_parquet(t_env, path)
    return gpu.read_vectors(t_env, path, id_type="STRING", id_column=None if suffix in SUFFIXES else 0)


def read_labels(path: str) -> "pa.Table":
    from flink_gpu.formats.delimited import scan_csv
    from flink_gpu.formats.parquet import scan_parquet

    is_parquet = _suffix(path) == ".parquet"
    options = {} if is_parquet else _options_for_labels(path)
    scan = scan_parquet(path) if is_parquet else scan_csv(path, **options)
    names = scan.schema.names
    if not {"id", "label"} <= set(names) and len(names) != 2:
        raise DataError(
            f"{path} has {len(names)} columns. A file of labels has two, a node and its label, or a header "
            "that names id and label."
        )
    columns = ["id", "label"] if {"id", "label"} <= set(names) else names
    if not is_parquet:
        # As in a file of edges, 007 and 7 are different names.
        scan = scan_csv(path, types=dict.fromkeys(columns, "STRING"), nulls=[""], **options)
    return scan.to_arrow().select(columns).rename_columns(["id", "label"])


def _options_for_labels(path: str) -> dict[str, Any]:
    """Settles what `read_csv` would ask. Read as a row, a header is only a node that the graph lacks."""
    from flink_gpu.formats.delimited import scan_csv

    choices: list[dict[str, Any]] = [
        {},
        {"header": False},
        {"delimiter": " "},
        {"delimiter": " ", "header": False},
    ]
    for options in choices:
        with suppress(DataError):
            if len(scan_csv(path, **options).schema) > 1:
                return options
    return {}


def held_out_labels(
    labels: str,
    validation: str | None,
    test: str | None,
    ratios: list[float] | None,
    settings: dict[str, Any],
) -> "dict[str, pa.Table]":
    """The labels of "train", and of "valid" and "test" where there are any. This checks `settings` too."""
    from flink_gpu.compute.embeddings.gnn.labels import split_labels

    seed = ClassifierConfig.create(**settings).seed
    if ratios is None:
        paths = {"train": labels, "valid": validation, "test": test}
        return {name: read_labels(path) for name, path in paths.items() if path}
    parts = zip(("train", "valid", "test"), split_labels(read_labels(labels), ratios, seed), strict=True)
    return {name: rows for name, rows in parts if rows.num_rows or name == "train"}


def train(t_env: "TableEnvironment", edges: Any, parts: "dict[str, pa.Table]", **keywords: Any) -> None:
    labels = gpu.from_arrow(t_env, parts["train"])
    validation = gpu.from_arrow(t_env, parts["valid"]) if "valid" in parts else None
    classifier = gpu.embeddings.train_classifier(edges, labels, validation=validation, **keywords)
    typer.echo(f"Model:  {keywords['output']}")
    if "test" in parts:
        typer.echo(_describe(classifier.evaluate(parts["test"])))


def evaluate(classifier: "Classifier", test: str, as_json: bool) -> None:
    metrics = classifier.evaluate(read_labels(test))
    typer.echo(json.dumps(dataclasses.asdict(metrics)) if as_json else _describe(metrics))


def predict(classifier: "Classifier", nodes: list[str] | None, as_json: bool) -> None:
    import pyarrow as pa

    table = classifier.predict(pa.table({"id": nodes})) if nodes else classifier.to_arrow().sort_by("id")
    rows = table.select(["id", "prediction", "probability"]).to_pylist()
    for row in rows:
        if row["prediction"] is None:
            known = classifier.to_arrow()["id"][0].as_py()
            raise DataError(f"The classifier has no node {row['id']!r}. Its names look like {known[:80]!r}.")
    lines = (f"{row['id']}\t{row['prediction']}\t{row['probability']:.4f}" for row in rows)
    typer.echo(json.dumps(rows) if as_json else "\n".join(lines))


def _describe(metrics: "ClassifierMetrics") -> str:
    unseen = f" {metrics.unseen:,} more are not in the graph." if metrics.unseen else ""
    return (
        f"Classified {metrics.nodes:,} test nodes.{unseen}\n"
        f"Accuracy {metrics.accuracy:.3f}  macro F1 {metrics.macro_f1:.3f}"
    )


def _suffix(path: str) -> str:
    from flink_gpu.formats.listing import find_files

    return find_files(path)[0].suffix

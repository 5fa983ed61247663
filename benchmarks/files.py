"""Delimited text of 1 GB into an operator, beside `pyarrow.csv` alone."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv
from pyflink.table import Table

import flink_gpu as gpu
from benchmarks.clock import medians
from benchmarks.figures import Report, parser

RUNS = 5
_PIECE_ROWS = 1_000_000


def ratings(random: np.random.Generator) -> pa.Table:
    def numbers(low: int, high: int) -> np.ndarray:
        return random.integers(low, high, _PIECE_ROWS)

    return pa.table(
        {
            "user": numbers(0, 10**6),
            "item": numbers(0, 10**5),
            "rating": random.random(_PIECE_ROWS).round(4),
            "shop": np.char.add("shop-", numbers(0, 10**4).astype(str)),
            "time": numbers(10**9, 2 * 10**9),
        }
    )


def triples(random: np.random.Generator) -> pa.Table:
    def names(prefix: str, count: int) -> np.ndarray:
        return np.char.add(prefix, random.integers(count, size=_PIECE_ROWS).astype(str))

    return pa.table(
        {"head": names("/m/", 10**7), "relation": names("/r/", 1000), "tail": names("/m/", 10**7)}
    )


def write(file: Path, piece: pa.Table, size: int, **options: Any) -> int:
    """Repeats `piece` until the file has `size` bytes, and returns the rows."""
    rows = 0
    with file.open("wb") as stream:
        while stream.tell() < size:
            has_header = not rows and file.suffix == ".csv"
            csv.write_csv(piece, stream, csv.WriteOptions(include_header=has_header, **options))
            rows += len(piece)
    return rows


def into_an_operator(read: Callable[[], Table], columns: list[str], device: str) -> int:
    def count(*arrays: Any) -> list[int]:
        return [len(arrays[0])]

    counts = gpu.flat_map_batches(
        read(), count, inputs=columns, outputs={"rows": "BIGINT"}, library="arrow", device=device
    )
    return int(gpu.to_numpy(counts, "rows").sum())


def alone(file: Path, schema: pa.Schema) -> tuple[Callable[[], int], Callable[[], int]]:
    """PyArrow, told the types: the whole file at once on all cores, and block by block."""
    is_csv = file.suffix == ".csv"
    options = {
        "read_options": csv.ReadOptions(column_names=None if is_csv else schema.names),
        "parse_options": csv.ParseOptions(delimiter="," if is_csv else "\t"),
        "convert_options": csv.ConvertOptions(column_types=schema),
    }
    return lambda: len(csv.read_csv(file, **options)), lambda: sum(map(len, csv.open_csv(file, **options)))


def main() -> None:
    given = parser(__doc__).parse_args()
    random, t_env = np.random.default_rng(0), gpu.environment(pa.cpu_count())
    cases = [
        ("read_csv", "ratings.csv", ratings(random), {"quoting_style": "none"}),
        ("read_csv, text in quotes,", "quoted.csv", ratings(random), {}),
        ("read_edges", "triples.tsv", triples(random), {"quoting_style": "none", "delimiter": "\t"}),
    ]
    with Report("files", given) as report, tempfile.TemporaryDirectory() as folder:
        for label, name, piece, options in cases:
            file, read = Path(folder, name), getattr(gpu, label.partition(",")[0])
            rows = write(file, piece, 10**7 if given.quick else 10**9, **options)

            def ours(file: Path = file, read: Any = read, names: list[str] = piece.column_names) -> int:
                return into_an_operator(lambda: read(t_env, file), names, given.device)

            sides = medians(ours, *alone(file, piece.schema), runs=RUNS)
            assert all(side.result == rows for side in sides)
            seconds, whole, streamed = (side.seconds for side in sides)
            report.seconds(
                f"{label} into an operator", seconds, "pyarrow.csv alone", min(whole, streamed), 0.7
            )
            report.seconds(f"{label} into an operator", seconds, "pyarrow.csv in bounded memory", streamed)
            file.unlink()


if __name__ == "__main__":
    main()

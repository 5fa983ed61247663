"""Embeddings as files that other tools read. An export holds all that its scores need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
from torch import Tensor

from flink_gpu.checks import check_choice
from flink_gpu.compute.embeddings.decoders import BUILT_IN
from flink_gpu.compute.embeddings.model import Trained
from flink_gpu.storage.exports import export_files
from flink_gpu.storage.paths import AnyPath

VECTORS = pa.schema({"id": pa.string(), "vector": pa.list_(pa.float32())})
_DIRECTIONS = {
    True: "To rank heads, swap h and t and take r from inverse_relations.",
    False: "The graph is undirected: an edge's score is the mean of this and of this with h and t swapped.",
}
_ROWS_PER_WRITE = 65_536
ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})


class _Named(NamedTuple):
    stem: str
    shape: tuple[int, int]
    shards: Iterable[tuple[pa.Array, Tensor]]

    def pieces(self) -> Iterator[tuple[pa.Array, np.ndarray]]:
        for names, vectors in self.shards:
            for start in range(0, len(names), stride := _stride(self.shape[1])):
                yield names[start : start + stride], vectors[start : start + stride].cpu().numpy()


def export(model: Trained, folder: AnyPath, format: str) -> list[AnyPath]:
    """Write entities, relations and inverse relations into `folder`, and return the files' paths."""
    format = check_choice(format, "export format", _WRITERS)
    tables = [_Named("entities", (model.entity_count, model.config.dim), model.shards())]
    if width := model.relations_RD.shape[1]:
        names = model.relation_names.names
        for stem, vectors in zip(
            ("relations", "inverse_relations"), model.relations_RD.split(len(names)), strict=False
        ):
            tables.append(_Named(stem, (len(names), width), [(names, vectors)]))
    description = {
        "format": "flink-gpu-embeddings-export",
        "version": 1,
        "files": format,
        "model": model.config.model,
        "dim": model.config.dim,
        "score": (BUILT_IN.get(model.config.model) or model.decoder).formula,
        "note": "h, r and t are float32 NumPy vectors. " + _DIRECTIONS[model.config.directed],
    }

    def write(scratch: Path) -> None:
        _WRITERS[format](scratch, tables)
        if model.module is not None:
            weights = {name: value.clone() for name, value in model.module.state_dict().items()}
            safetensors.torch.save_file(weights, scratch / "decoder.safetensors")

    return export_files(folder, description, write)


def vector_table(names: pa.Array, vectors: np.ndarray) -> pa.Table:
    """Columns `id` and `vector`, in chunks small enough for 32-bit offsets."""
    dim = vectors.shape[1]
    stride, batches = _stride(dim), []
    for start in range(0, len(names), stride):
        values = vectors[start : start + stride].ravel()
        lists = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, dim, dtype=np.int32), values)
        ids = pa.concat_arrays([names[start : start + stride]]).cast(pa.string())
        batches.append(pa.record_batch({"id": ids, "vector": lists}))
    return pa.Table.from_batches(batches, VECTORS)


def _stride(dim: int) -> int:
    return max(1, min(_ROWS_PER_WRITE, (1 << 22) // dim))


def _write_parquet(folder: Path, tables: list[_Named]) -> None:
    for table in tables:
        with pq.ParquetWriter(folder / f"{table.stem}.parquet", VECTORS, use_dictionary=False) as writer:
            for names, vectors in table.pieces():
                writer.write_table(vector_table(names, vectors))


def _write_npy(folder: Path, tables: list[_Named]) -> None:
    for table in tables:
        with (folder / f"{table.stem}.npy").open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": table.shape}
            np.lib.format.write_array_header_1_0(file, header)
            for names, vectors in table.pieces():
                file.write(vectors.tobytes())
                _add_lines(folder / f"{table.stem}.txt", names, None)


def _write_tsv(folder: Path, tables: list[_Named]) -> None:
    for table in tables:
        for names, vectors in table.pieces():
            _add_lines(folder / f"{table.stem}.tsv", names, vectors)


def _write_projector(folder: Path, tables: list[_Named]) -> None:
    entries = []
    for table in tables:
        stem = table.stem
        for names, vectors in table.pieces():
            _add_lines(folder / f"{stem}.vectors.tsv", None, vectors)
            # The projector skips blank lines, which would shift every later label.
            labels = pa.array([name if name.strip() else repr(name) for name in names.to_pylist()])
            _add_lines(folder / f"{stem}.metadata.tsv", labels, None)
        entries.append(
            f'embeddings {{\n  tensor_name: "{stem}"\n  tensor_path: "{stem}.vectors.tsv"\n'
            f'  metadata_path: "{stem}.metadata.tsv"\n}}\n'
        )
    (folder / "projector_config.pbtxt").write_text("".join(entries))


def _add_lines(path: Path, names: pa.Array | None, vectors: np.ndarray | None) -> None:
    """One row a line. Nine digits give a float32 back exactly."""
    columns = []
    if names is not None:
        columns.append(name.as_py().translate(ESCAPES) for name in names)
    if vectors is not None:
        template = "\t".join(["%.9g"] * vectors.shape[1])
        columns.append(template % tuple(vector.tolist()) for vector in vectors)
    with path.open("a", encoding="utf-8", newline="\n") as file:
        file.writelines("\t".join(row) + "\n" for row in zip(*columns, strict=True))


_WRITERS: dict[str, Callable[[Path, list[_Named]], None]] = {
    "parquet": _write_parquet,
    "npy": _write_npy,
    "tsv": _write_tsv,
    "projector": _write_projector,
}

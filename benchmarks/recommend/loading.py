"""From 200 string columns in Parquet to batches of vocabulary ids on the device.

Each side is given the vocabularies, and reads the rows in order. Ours is timed as a whole call of
`gpu.train`. Memory is measured in a new process for each side.
"""

from __future__ import annotations

import multiprocessing
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, TensorDataset

import flink_gpu as gpu
from benchmarks.clock import medians
from benchmarks.figures import Report
from benchmarks.recommend.support import BATCH, sizes, zipf
from flink_gpu.compute.recommend.features import FIRST_VALUE_ROW, Features
from flink_gpu.compute.recommend.parquet_rows import ParquetRows
from flink_gpu.compute.recommend.specs import FeatureSpecs
from flink_gpu.compute.training.context import INPUT, Context
from flink_gpu.distributed.collectives import Group
from flink_gpu.formats.listing import find_files

COUNTS = sizes(200, 10_000)
Loader = Callable[[list[Path], str], Iterable[torch.Tensor]]


def run(report: Report, device: str, quick: bool) -> None:
    rows, copies = (4096, 2) if quick else (8 * BATCH, 8)
    with tempfile.TemporaryDirectory() as folder:
        random = np.random.default_rng(0)
        table = pa.table(
            {name: words.take(zipf(random, len(words), rows)) for name, words in _words().items()}
        )
        pq.write_table(table, path := Path(folder) / "part.parquet")
        paths = [shutil.copyfile(path, path.with_stem(f"copy-{at}")) for at in range(4 * copies)]
        unused = gpu.from_arrow(gpu.environment(1), pa.table({"unused": [0]}))
        few = paths[:copies]

        def through_flink() -> int:
            [total] = gpu.train(
                unused, lambda ctx: _total(_in_place, few, device), workers=1, device=device, progress=False
            )
            return total

        loaders = {"pandas and a DataLoader": _usual, "the same, tuned by hand": _tuned}
        (ours, total), *others = medians(
            through_flink, *(partial(_total, loader, few, device) for loader in loaders.values()), runs=3
        )
        ours_bytes, larger_bytes = (_memory_of(_in_place, files, device) for files in (few, paths))
        for (name, loader), (theirs, their_total) in zip(loaders.items(), others, strict=True):
            assert their_total == total
            their_bytes = _memory_of(loader, few, device)
            report.add(
                f"Loading 200 columns, {rows * copies:,} rows",
                f"{ours:.2f} s, {ours_bytes / 1e6:,.0f} MB",
                f"{theirs:.2f} s, {their_bytes / 1e6:,.0f} MB, {name}",
                times_better=theirs / ours,
                target="10 times",
                met=theirs / ours >= 10,
            )
    flat = larger_bytes < 1.25 * ours_bytes
    report.add("Memory for 4 times those rows", f"{larger_bytes / 1e6:,.0f} MB", target="flat", met=flat)


@cache
def _words() -> dict[str, pa.Array]:
    hashes = np.char.mod("%08x", np.arange(max(COUNTS)) * 2654435761 % 2**32)
    return {f"C{at}": pa.array(hashes[:size], pa.string()) for at, size in enumerate(COUNTS)}


def _in_place(paths: list[Path], device: str) -> Iterable[torch.Tensor]:
    """As `gpu.recommend.train` reads a table from `gpu.read_parquet`."""
    words = _words()
    schema = pa.schema(dict.fromkeys(words, pa.string()))
    features = Features(FeatureSpecs.create(schema, categorical=list(words)), [], words)
    features.no_rows()
    yield torch.zeros(0)
    inputs = {INPUT: ParquetRows(find_files(paths), list(words))}
    place = torch.empty(0, device=device).device
    rank = {"rank": 0, "size": 1, "group": Group(), "device": place, "placement": device, "attempt": 0}
    with closing(
        Context(SimpleNamespace(**rank, recovery=None, inputs=inputs, emit=lambda event: None))
    ) as ctx:
        for batch in ctx.batches(BATCH, transform=features):
            yield batch["ids"]


def _usual(paths: list[Path], device: str) -> Iterable[torch.Tensor]:
    indexes = {name: pd.Index(words.to_pandas()) for name, words in _words().items()}
    yield torch.zeros(0)
    frame = pd.read_parquet(paths)
    codes = np.stack([index.get_indexer(frame[name]).astype(np.int32) for name, index in indexes.items()])
    ids = torch.from_numpy(codes).T.contiguous().add_(FIRST_VALUE_ROW)
    for (batch,) in DataLoader(TensorDataset(ids), BATCH, pin_memory=device == "cuda"):
        yield batch.to(device, non_blocking=True)


def _tuned(paths: list[Path], device: str) -> Iterable[torch.Tensor]:
    """Reads categoricals, so that no row has a Python string, and has the DataLoader slice whole batches."""
    indexes = {name: pd.Index(words.to_pandas()) for name, words in _words().items()}
    yield torch.zeros(0)
    frame = pd.read_parquet(paths, read_dictionary=list(indexes))
    codes = [
        frame[name].cat.set_categories(index).cat.codes.to_numpy(np.int32) for name, index in indexes.items()
    ]
    ids = torch.from_numpy(np.stack(codes)).T.contiguous().add_(FIRST_VALUE_ROW)
    spans = [slice(start, start + BATCH) for start in range(0, len(ids), BATCH)]
    for (batch,) in DataLoader(TensorDataset(ids), None, sampler=spans, pin_memory=device == "cuda"):
        yield batch.to(device, non_blocking=True)


def _total(loader: Loader, paths: list[Path], device: str) -> int:
    return sum(int(batch[-1:].sum()) for batch in loader(paths, device))


def _memory_of(loader: Loader, paths: list[Path], device: str) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_growth, loader, paths, device).result()


def _peak_growth(loader: Loader, paths: list[Path], device: str) -> int:
    """From after a loader's first, empty batch."""
    batches = iter(loader(paths, device))
    next(batches).to(device)
    process, done = psutil.Process(), threading.Event()
    memory = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            memory.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    for _ in batches:
        pass
    done.set()
    return max(memory) - memory[0]

"""The short benchmarks of `make test-card`, each beside its baseline. The targets are for an H100.

Every time is the median of five runs, after one that fills caches and compiles.
"""

from __future__ import annotations

import dataclasses
import json
import os
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from benchmarks.card import embeddings
from benchmarks.card.checks import SPEEDS
from benchmarks.embeddings_support import read_splits
from benchmarks.figures import DATA, Report, parser
from benchmarks.sessions import Flood, session_plan
from flink_gpu.compute.linalg import batch_functions, kmeans
from flink_gpu.compute.linalg.row_matrix import RowLayout, RowMatrix
from flink_gpu.distributed.collectives import Group
from flink_gpu.runtime import memory
from flink_gpu.runtime.batches import arrow_from_dense
from flink_gpu.runtime.devices import Device
from flink_gpu.runtime.options import Options
from flink_gpu.runtime.types import schema_of
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.cache import BlockCache
from flink_gpu.storage.manifests import Manifest
from flink_gpu.storage.table_rows import StoredRows

DEVICE = Device("cuda")
GPU = DEVICE.torch


def seconds_of(action: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        started = time.perf_counter()
        action()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


@dataclasses.dataclass
class Speeds:
    report: Report
    folder: Path
    quick: bool

    def resident(self) -> None:
        table = self._table(2_500_000, 768)
        size = table.rows * 768 * 4
        source = {"kind": "blocks", "table": table.reference, "shares": 1}
        with Flood(*session_plan(lambda vector: vector.sum(1), "FLOAT", "torch", "cuda", source)) as session:
            ours = size / seconds_of(session.scan) / 1e9
            session.request({"type": "end"})
        if session.metrics["bytesToDevice"] != size:
            raise SystemExit(f"The table did not stay on the card: {session.metrics}")
        values = torch.empty(size // 4, dtype=torch.uint8, device=GPU)
        target = torch.empty_like(values)
        bandwidth = 2 * values.nbytes / seconds_of(lambda: target.copy_(values)) / 1e9
        name = f"Row sums of a resident {table.rows:,} x 768, in a session"
        self.report.rate(name, ours, "GB/s", "a copy's reads and writes", bandwidth, 0.5)

    def streamed(self) -> None:
        batches = 4 if self.quick else 400
        vectors = np.zeros((Options()["gpu.batch.size"] // (768 * 4), 768), np.float32)
        with Flood(*session_plan(lambda vector: vector.sum(1), "FLOAT", "torch", "cuda")) as session:
            ours = seconds_of(lambda: session.send_repeatedly(vectors, batches))
        pinned = torch.from_numpy(vectors).pin_memory()
        target = torch.empty_like(pinned, device=GPU)
        copies = seconds_of(lambda: [target.copy_(pinned, non_blocking=True) for _ in range(batches)])
        size = batches * vectors.nbytes / 1e9
        self.report.rate(
            "Row sums of a full ring's batches", size / ours, "GB/s", "pinned copies", size / copies, 0.7
        )

    def search(self) -> None:
        corpus, runs = self._resident_rows(10_000_000, 768)
        query = torch.randn((1, 768), device=GPU)
        inverse_norms = [1 / torch.linalg.vector_norm(run, dim=1) for run in runs]

        def ours() -> pa.Array:
            return batch_functions.neighbors(
                query, corpus=corpus, vector="vector", id="id", k=10, metric="cosine"
            )[2]

        def plain() -> torch.Tensor:
            unit = query[0] / query.norm()
            scores = [run @ unit * scales for run, scales in zip(runs, inverse_norms, strict=True)]
            return torch.cat(scores).topk(10).values.cpu()

        np.testing.assert_allclose(ours(), plain(), atol=1e-5)
        seconds, name = seconds_of(ours), f"The 10 nearest in a persisted {corpus.rows:,} x 768"
        self.report.seconds(name, seconds, "torch's product and topk", seconds_of(plain))
        if corpus.rows >= 10_000_000:
            self.report.add("The same", f"{1e3 * seconds:.1f} ms", target="20 ms", met=seconds <= 0.02)

    def kmeans(self) -> None:
        table, runs = self._resident_rows(2_000_000, 128)
        points, rounds = torch.cat(runs), 2 if self.quick else 20
        start = points[:64].clone()

        def blocks() -> Iterator[torch.Tensor]:
            return (run for (run,) in table.tensors(["vector"], whole_runs=True))

        def ours() -> object:
            rows = RowMatrix(RowLayout(Group(), GPU, table.rows), 128, torch.float32, False, blocks)
            return kmeans.kmeans(rows, len(start), init=start, iterations=rounds)

        def plain() -> None:
            centers = start
            for _ in range(rounds):
                labels = torch.addmm(centers.square().sum(1), points, centers.T, alpha=-2).argmin(1)
                members = points.new_zeros((len(points), len(start))).scatter_(1, labels[:, None], 1)
                centers = members.T @ points / members.sum(0)[:, None]

        name = f"A round of k-means, {table.rows:,} x 128, k=64"
        self.report.seconds(name, seconds_of(ours) / rounds, "torch", seconds_of(plain) / rounds)

    def embeddings(self) -> None:
        if not self.quick and (DATA / "fb15k").is_dir():
            fb15k = read_splits("fb15k")
            embeddings.throughput(self.report, "FB15k", fb15k.train, GPU)
            embeddings.time_to_quality(self.report, fb15k, GPU)
            return
        random = np.random.default_rng(0)
        edges = 64 if self.quick else 483_142
        columns = {"head": 14_951, "relation": 1_345, "tail": 14_951}
        graph = pa.table(
            {name: (count * random.random(edges) ** 2).astype(int) for name, count in columns.items()}
        )
        embeddings.throughput(self.report, "Random edges of FB15k's size", graph, GPU, self.quick)
        self.report.add("FB15k to MRR 0.80", "not run: it needs the data set", target="2.5 s")

    def _table(self, rows: int, width: int) -> Manifest:
        """At least `rows`, or what a small card holds. Its blocks are one file, which spares the disk."""
        block_rows = 512 if self.quick else Options()["gpu.persist.block-size"] // (4 * width)
        rows = 2048 if self.quick else min(rows, int(0.42 * memory.total_bytes(DEVICE)) // (4 * width))
        vectors = np.random.default_rng(0).standard_normal((block_rows, width), np.float32)
        batch = pa.record_batch({"id": np.arange(block_rows), "vector": arrow_from_dense(vectors)})
        store = BlockStore(str(self.folder))
        self._lease = store.begin()
        generation = self._lease.generation
        blocks = [store.write_block(generation, batch)]
        file = store.folder(generation).file
        while len(blocks) * block_rows < rows:
            blocks.append(dataclasses.replace(blocks[0], file=f"{uuid.uuid4().hex}.arrows"))
            os.link(file(blocks[0].file), file(blocks[-1].file))
        return store.commit(generation, schema_of(batch.schema), "device", blocks)

    def _resident_rows(self, rows: int, width: int) -> tuple[StoredRows, list[torch.Tensor]]:
        """A table as a worker holds it, and its cached runs, which get distinct random rows."""
        budget = memory.total_bytes(DEVICE) // 2
        table = StoredRows(self._table(rows, width), BlockCache(device_budget=budget), DEVICE)
        return table, [run.normal_() for (run,) in table.tensors(["vector"], whole_runs=True)]


def main() -> None:
    arguments = parser(__doc__, "cuda")
    arguments.add_argument("name", choices=SPEEDS)
    arguments.add_argument("folder", type=Path, help="for its tables, and for figures.json")
    options = arguments.parse_args()
    report = Report(options.name, options)
    getattr(Speeds(report, options.folder, options.quick), options.name)()
    (options.folder / "figures.json").write_text(json.dumps([figure.cells() for figure in report.figures]))


if __name__ == "__main__":
    main()

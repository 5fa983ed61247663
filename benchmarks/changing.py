"""A persisted table that changes while it is searched: what an upsert writes, and what searches then cost."""

from __future__ import annotations

import socket
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
from pyflink.datastream import DataStream
from pyflink.table import Table, TableEnvironment

import flink_gpu as gpu
from benchmarks.clock import medians
from benchmarks.figures import Report, parser
from flink_gpu.operators.bridge import Bridge

WIDTH, TENANTS, UPSERTED = 128, 100, 1000
COLUMNS = {"id": "BIGINT", "tenant": "BIGINT", "written": "DOUBLE", "vector": "ARRAY<FLOAT>"}
CHECKPOINT_SECONDS = REFRESH_SECONDS = 1


def documents(ids: np.ndarray) -> dict[str, Any]:
    """Every block holds every tenant, so a filter can skip none."""
    vectors = np.random.default_rng(ids[-1]).random((len(ids), WIDTH), np.float32) - 0.5
    return {"id": ids, "tenant": ids % TENANTS, "written": np.full(len(ids), time.time()), "vector": vectors}


def table_of(t_env: TableEnvironment, columns: Mapping[str, Any]) -> Table:
    vectors = pa.FixedSizeListArray.from_arrays(columns["vector"].ravel(), WIDTH)
    return gpu.from_arrow(t_env, pa.table({**columns, "vector": vectors}))


def build(t_env: TableEnvironment, rows: int) -> Table:
    def generate(_: np.ndarray) -> Iterator[dict[str, Any]]:
        yield from map(documents, np.array_split(np.arange(rows), 100))

    made = gpu.flat_map_batches(gpu.from_numpy(t_env, [[0]]), generate, inputs=["id"], outputs=COLUMNS)
    return gpu.persist(made, "documents", key="id")


def upserts(report: Report, t_env: TableEnvironment, rows: int, commits: int) -> None:
    """A small upsert is committed by the client, so this process writes all of its bytes."""
    random, own, written, times = np.random.default_rng(0), psutil.Process(), [], []
    for _ in range(commits):
        change = table_of(t_env, documents(random.choice(rows, UPSERTED, replace=False)))
        before, started = own.io_counters().write_chars, time.perf_counter()
        gpu.persist(change, "documents", mode="upsert")
        times.append(time.perf_counter() - started)
        written.append(own.io_counters().write_chars - before)
    with Bridge.of(t_env).store().resolve("documents") as table:
        assert table.rows == rows
        shares = np.array(written) / table.bytes
    for label, share in (("mean", shares.mean()), ("most", shares.max())):
        name = f"Bytes that an upsert writes, {label} of {commits:,}"
        report.add(name, f"{share:.2%} of the table", target="1%", met=share < 0.01)
    report.add("Time of an upsert, median", f"{statistics.median(times):.2f} s")


def nearest(queries: Table, corpus: Table, device: str, **keywords: Any) -> pa.Table:
    return gpu.to_arrow(gpu.linalg.knn(queries, corpus, 10, device=device, **keywords))


def searches(report: Report, t_env: TableEnvironment, fresh: Table, device: str) -> None:
    changed = gpu.persisted(t_env, "documents")
    for count, label in ((1, "1 query"), (256, "256 queries")):
        search = partial(nearest, table_of(t_env, documents(np.arange(count))), device=device)
        kinds = (
            partial(search, fresh),
            partial(search, changed),
            partial(search, changed, where="tenant = 7"),
            partial(search, changed, match="tenant"),
        )
        before, after, filtered, matched = (kind.seconds for kind in medians(*kinds, runs=5))
        report.seconds(f"{label} after those upserts", after, "a fresh table", before, 0.8)
        report.seconds(f"{label}, where= keeps 1%", filtered, "no filter", after, 1)
        report.seconds(f"{label}, match= keeps 1%", matched, "no filter", after, 1)


def lines_from(server: socket.socket, t_env: Any) -> Table:
    """Flink's own generator would emit each second's rows at once."""
    server.settimeout(120)
    return t_env.from_data_stream(DataStream(t_env._j_tenv.execEnv().socketTextStream(*server.getsockname())))


def delays(config: Mapping[str, Any], rows: int, device: str, count: int) -> list[float]:
    """From sending for an upsert in one job, to the first answer of another that has it."""

    def change(lines: list[str]) -> Iterator[dict[str, Any]]:
        for _ in lines:
            made = documents(np.r_[0, np.random.default_rng().integers(1, rows, UPSERTED - 1)])
            made["vector"][0] = 1
            yield made

    def probes(lines: list[str]) -> np.ndarray:
        return np.ones((len(lines), WIDTH), np.float32)

    checkpoints = {"execution.checkpointing.interval": f"{CHECKPOINT_SECONDS} s"}
    writer = gpu.environment(1, streaming=True, config={**config, **checkpoints})
    reader = gpu.environment(1, streaming=True, config=config)  # `collect` would wait for checkpoints.
    with ExitStack() as running:
        servers = [running.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        changes = gpu.flat_map_batches(lines_from(servers[0], writer), change, inputs=["f0"], outputs=COLUMNS)
        writing = gpu.persist(changes, "documents", mode="upsert").get_job_client()
        running.callback(lambda: writing.cancel().result())
        vector = {"vector": COLUMNS["vector"]}
        asked = gpu.map_batches(lines_from(servers[1], reader), probes, inputs=["f0"], outputs=vector)
        corpus = gpu.persisted(reader, "documents", refresh=f"{REFRESH_SECONDS} s")
        found = gpu.linalg.knn(asked, corpus, 1, columns=["written"], device=device)
        answers = running.enter_context(found.select(found.written).execute().collect())
        upserting, asking = (server.accept()[0] for server in servers)
        times = []
        for phase in np.r_[0, 0, np.random.default_rng(0).random(count)]:
            time.sleep(phase * CHECKPOINT_SECONDS)
            sent = time.time()
            upserting.sendall(b"change\n")
            while asking.send(b"ask\n") and next(answers)[0] < sent:
                pass
            times.append(time.time() - sent)
    return times[-count:]


def main() -> None:
    given = parser(__doc__).parse_args()
    rows, commits, watched = (200_000, 20, 3) if given.quick else (5_000_000, 1000, 20)
    with tempfile.TemporaryDirectory() as folder, Report("changing", given) as report:
        config = {"gpu.persist.dir": folder, "gpu.cache.host-limit": "8 gb"}  # Room for both versions.
        t_env = gpu.environment(1, config=config)
        fresh = build(t_env, rows)
        upserts(report, t_env, rows, commits)
        searches(report, t_env, fresh, given.device)
        times, target = delays(config, rows, given.device, watched), CHECKPOINT_SECONDS + REFRESH_SECONDS
        for label, delay in (("median", statistics.median(times)), ("longest", max(times))):
            name = f"Until a running search has it, {label} of {watched}"
            report.add(name, f"{delay:.2f} s", target=f"{target} s", met=delay < target)


if __name__ == "__main__":
    main()

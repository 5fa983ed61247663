"""A recommender that learns from a stream: its quality, speed, freshness and memory.

    python -m benchmarks.stream_training [quality speed freshness memory] [--device cuda] [--quick]

`quality` needs ml-latest-small under FLINK_GPU_DATA. The other data is generated.
"""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import pyarrow as pa
from pyflink.table import Table, TableEnvironment

import flink_gpu as gpu
from benchmarks.figures import Report, data_folder, parser
from benchmarks.recommend.support import DENSE, criteo, sizes


def streaming(checkpoints: str = "10 s") -> TableEnvironment:
    return gpu.environment(1, streaming=True, config={"execution.checkpointing.interval": checkpoints})


def quality(report: Report, folder: Path, device: str, quick: bool) -> None:
    data = data_folder("ml-latest-small")
    ratings = pd.read_csv(data / "ratings.csv", nrows=5000 if quick else None).merge(
        pd.read_csv(data / "movies.csv")
    )
    ratings = ratings.sort_values("timestamp", kind="stable").assign(liked=lambda rows: rows["rating"] >= 4)
    rows = pa.Table.from_pandas(ratings[["userId", "movieId", "genres", "liked"]], preserve_index=False)
    first, second = (
        gpu.from_arrow(streaming(), half) for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :])
    )
    features = {"categorical": ["userId", "movieId", gpu.recommend.Categorical("genres", separator="|")]}
    starts = {"batch training": gpu.recommend.train, "the stream": gpu.recommend.train_stream}
    for number, (name, train) in enumerate(starts.items()):
        midpoint, output = folder / f"midpoint-{number}", folder / f"model-{number}"
        started = train(first, "liked", **features, output=midpoint, device=device, progress=False)
        if isinstance(started, gpu.TrainingJob):
            started.wait()
        frozen = gpu.recommend.load(midpoint).evaluate(second, device=device).auc
        gpu.recommend.train_stream(second, "liked", warm_start=midpoint, output=output, device=device).wait()
        running = gpu.recommend.load(output).figures["running_auc"]
        baseline = f"{frozen:.4f}, frozen at the midpoint"
        title = f"MovieLens' second half, running AUC after {name} on the first"
        report.add(title, f"{running:.4f}", baseline, target="above it", met=running > frozen)


def speed(report: Report, folder: Path, device: str, quick: bool) -> None:
    for columns, batch_size, count in ((26, 8192, 2_000_000), (4, 512, 1_500_000)):
        counts = sizes(columns, 1_000_000)
        rows = criteo(counts, 420 * 64 if quick else count)
        batch_size = 64 if quick else batch_size
        options: dict[str, Any] = {
            "categorical": [f"C{at}" for at in range(columns)],
            "batch_size": batch_size,
        }
        options |= {
            "dense": [gpu.recommend.Dense(name) for name in DENSE],
            "device": device,
            "progress": False,
        }
        train = partial(gpu.recommend.train, gpu.from_arrow(gpu.environment(1), rows), "clicked", **options)
        # The first call also starts the worker.
        _, once, twice = (_seconds_of(partial(train, epochs=epochs)) for epochs in (1, 1, 2))
        table = gpu.from_arrow(streaming(), rows)
        job = gpu.recommend.train_stream(table, "clicked", output=folder / str(columns), **options)
        rate = len(rows) / _seconds_of(job.wait)
        title = f"Saturated, 13 dense and {columns} Zipf columns, batch {batch_size:,}"
        report.rate(title, rate, "rows/s", "a later epoch of train", len(rows) / (twice - once), 0.75)
        report.rate(title, rate, "rows/s", "train for one epoch, with its vocabularies", len(rows) / once)


def _seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def freshness(report: Report, folder: Path, device: str, quick: bool) -> None:
    def events_in(name: str, t_env: TableEnvironment) -> Table:
        (folder / name).mkdir()
        t_env.execute_sql(
            f"""CREATE TABLE events (item STRING, clicked BOOLEAN) WITH ('connector' = 'filesystem',
            'format' = 'json', 'path' = '{folder / name}', 'source.monitor-interval' = '10 ms')"""
        )
        return t_env.from_path("events")

    def send(name: str) -> None:
        (folder / name / ".next").write_text(json.dumps({"item": "a", "clicked": True}))
        (folder / name / ".next").rename(folder / name / f"{time.time_ns()}.json")

    def score() -> float:
        send("asked")
        return next(rows)[0]

    output, asked = folder / "model", events_in("asked", gpu.environment(1, streaming=True))
    events, delays = events_in("events", streaming("1 s")), []
    with gpu.recommend.train_stream(events, "clicked", categorical=["item"], output=output, device=device):
        scored = gpu.recommend.load(output).predict(asked, refresh="1 s", device=device)
        with scored.select(scored.score).execute().collect() as rows:
            for number in range(2 if quick else 15):
                time.sleep(0.23 * (number % 5))
                before = score()
                send("events")
                started = time.monotonic()
                while score() == before:
                    pass
                delays.append(time.monotonic() - started)
    figure = f"{statistics.median(delays):.2f} s; at most {max(delays):.2f}"
    title = "From an event to a changed score; checkpoints and refresh 1 s"
    report.add(title, figure, target="2 s", met=max(delays) <= 2)


def memory(report: Report, folder: Path, device: str, quick: bool) -> None:
    count, t_env = 300_000 if quick else 10_000_000, streaming("5 s")
    t_env.execute_sql(
        f"""CREATE TABLE numbers (n BIGINT) WITH ('connector' = 'datagen', 'rows-per-second' = '100000000',
        'fields.n.kind' = 'sequence', 'fields.n.start' = '0', 'fields.n.end' = '{count // 100 - 1}')"""
    )
    events = t_env.sql_query(
        f"""SELECT (100 * n + i) / 4 AS visitor, MOD(n * i, 1000) AS item, MOD(i, 3) = 0 AS clicked
        FROM numbers, UNNEST(ARRAY[{", ".join(map(str, range(100)))}]) AS t(i)"""
    )
    options: dict[str, Any] = {
        "categorical": ["visitor", "item"],
        "memory_budget": "32mb",
        "hidden": [64],
        "batch_size": 2048,
    }
    job, samples = gpu.recommend.train_stream(events, "clicked", output=folder, device=device, **options), []
    while job.is_running:
        workers = [
            (sum(each.cpu_times()[:2]), each)
            for each in psutil.Process().children(True)
            if "python" in each.name()
        ]
        samples.append(
            (
                job.figures.get("events", 0),
                {each.pid: (busy, each.memory_info().rss) for busy, each in workers},
            )
        )
        time.sleep(0.5)
    job.wait()
    first, last = samples[0][1], samples[-2][1]
    worker = max(last, key=lambda pid: last[pid][0] - first.get(pid, (0,))[0])
    early, late = (
        max([seen[worker][1] for events, seen in samples if start <= events / count < start + 0.3], default=1)
        / 2**20
        for start in (0.2, 0.7)
    )
    title = f"Worker's peak memory in the last 30% of {count:,} events, of {count // 4:,} ids"
    report.add(
        title,
        f"{late:,.0f} MiB",
        f"{early:,.0f} MiB, from 20% to 50%",
        target="within 5%",
        met=late < 1.05 * early,
    )


def main() -> None:
    parts = {part.__name__: part for part in (quality, speed, freshness, memory)}
    arguments = parser(__doc__)
    arguments.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(parts)}; unset, all")
    options = arguments.parse_args()
    with Report("stream_training", options) as report:
        for name in options.names or parts:
            with tempfile.TemporaryDirectory() as folder:
                parts[name](report, Path(folder), options.device, options.quick)


if __name__ == "__main__":
    main()

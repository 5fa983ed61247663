"""What runs while a fault strikes.

Each takes a function that makes an environment, and a folder in which a second call may resume. It returns
one array.
"""

import json
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import flink_gpu as gpu
from flink_gpu.operators.failures import flink_failures

ROWS = 3000
X = np.random.default_rng(0).random((ROWS, 8), np.float32)
DOUBLED = np.column_stack([np.arange(ROWS), 2 * X])
CHECKPOINTS = {"execution.checkpointing.interval": "200 ms"}
PAIRS = np.random.default_rng(1).integers(0, 300, (6000, 2))


@dataclass(frozen=True)
class Workload:
    expected: np.ndarray | None = None
    """Unset, what a run without faults gives."""
    recovers: bool = True
    """Whether it survives a lost process by itself, without a second call."""
    tolerance: float = 1e-5


WORKLOADS = {}


def workload(**properties):
    def register(run):
        WORKLOADS[run.__name__] = Workload(**properties)
        return run

    return register


def endless(environment, folder):
    gpu.train(gpu.from_numpy(environment(), X), lambda ctx: time.sleep(3600))


def slowly_doubled(table):
    def double(v):
        time.sleep(0.06)
        return v * 2

    return gpu.map_batches(table, double, inputs=["vector"], outputs={"vector": "ARRAY<FLOAT>"})


@contextmanager
def named(t_env, table, name):
    """The table under a name until a call succeeds. What a failed call left there must be whole too."""
    try:
        kept = gpu.persisted(t_env, name)
    except gpu.StorageError:
        kept = gpu.persist(table, name)
    yield kept
    gpu.unpersist(kept)


def by_id(table):
    table = table.sort_by("id")
    return np.column_stack([table["id"].to_numpy(), table["vector"].to_pylist()])


@workload(expected=DOUBLED)
def map_batches(environment, folder):
    t_env = environment()
    rows = t_env.sql_query(f"SELECT * FROM {gpu.from_numpy(t_env, X)} WHERE id >= 0")
    return by_id(gpu.to_arrow(t_env.sql_query(f"SELECT * FROM {slowly_doubled(rows)}")))


@workload(expected=np.repeat(DOUBLED, 2, axis=0))
def generator(environment, folder):
    def twice(ids, v):
        for _ in range(2):
            time.sleep(0.03)
            yield {"id": ids, "vector": v * 2}

    outputs = {"id": "BIGINT", "vector": "ARRAY<FLOAT>"}
    table = gpu.from_numpy(environment(), X)
    return by_id(gpu.to_arrow(gpu.flat_map_batches(table, twice, inputs=list(outputs), outputs=outputs)))


@workload(expected=DOUBLED)
def persist(environment, folder):
    t_env = environment()
    with named(t_env, slowly_doubled(gpu.from_numpy(t_env, X)), folder.name) as table:
        return by_id(gpu.to_arrow(table))


@workload(expected=DOUBLED)
def write_parquet(environment, folder):
    if not (folder / "rows").exists():
        gpu.write_parquet(slowly_doubled(gpu.from_numpy(environment(), X)), folder / "rows")
    return by_id(pq.read_table(folder / "rows"))


@workload(expected=np.arange(ROWS)[:, None] * [1, 2])
def streaming(environment, folder):
    t_env = environment(streaming=True, config=CHECKPOINTS)
    # The files that a failed job has committed are its own, so each job has a folder.
    out = folder / f"flink-sink-{len(list(folder.iterdir()))}"
    numbers(t_env)
    t_env.execute_sql(
        f"""CREATE TEMPORARY TABLE files (id BIGINT, twice BIGINT)
            WITH ('connector' = 'filesystem', 'format' = 'csv', 'path' = '{out}')"""
    )
    doubled = gpu.map_batches(
        t_env.from_path("numbers"), lambda n: n * 2, inputs=["id"], outputs={"twice": "BIGINT"}
    )
    with flink_failures("The streaming job"):
        doubled.execute_insert("files").wait()
    lines = [line for file in out.glob("part-*") for line in file.read_text().splitlines()]
    return np.array(sorted([int(cell) for cell in line.split(",")] for line in lines))


def numbers(t_env, rows=ROWS):
    t_env.execute_sql(
        f"""CREATE TEMPORARY TABLE numbers (id BIGINT) WITH ('connector' = 'datagen',
            'fields.id.kind' = 'sequence', 'fields.id.start' = '0', 'fields.id.end' = '{rows - 1}',
            'rows-per-second' = '1000')"""
    )


@contextmanager
def fresh_name(t_env, folder):
    """What a failed job has committed stays, so each call begins without it."""

    def drop():
        with suppress(gpu.StorageError):
            gpu.unpersist(gpu.persisted(t_env, folder.name))

    drop()
    yield folder.name
    drop()


def cancel(job):
    with suppress(Exception):  # It has ended.
        job.get_job_client().cancel().result()


@workload(expected=np.arange(ROWS))
def appending_stream(environment, folder):
    t_env = environment(streaming=True, config=CHECKPOINTS)
    numbers(t_env)
    with fresh_name(t_env, folder) as name, flink_failures("The streaming job"):
        t_env.execute_sql(f"CREATE TABLE gpu.sys.`{name}` AS SELECT id FROM numbers").wait()
        return np.sort(gpu.to_numpy(gpu.persisted(t_env, name), "id"))


@workload(expected=np.arange(0, ROWS, 100))
def following_search(environment, folder):
    """Each fifty numbers have a row that counts them. Every other row is deleted when it is full.

    Meanwhile a search follows the table. No answer may hold a row twice, or an older one than the last did.
    """
    t_env = environment(1, streaming=True, config=CHECKPOINTS)  # Both jobs must fit one TaskManager.
    numbers(t_env)
    counts = t_env.sql_query(
        """SELECT id, CAST(ARRAY[1, n] AS ARRAY<FLOAT>) AS vector, n FROM (
            SELECT id / 50 * 50 AS id, COUNT(*) AS n FROM numbers GROUP BY id / 50 * 50)
           WHERE n < 50 OR MOD(id, 100) = 0"""
    )
    t_env.execute_sql(
        """CREATE TEMPORARY TABLE asked (query BIGINT, vector AS CAST(ARRAY[1, 0] AS ARRAY<FLOAT>))
           WITH ('connector' = 'datagen', 'fields.query.kind' = 'sequence', 'fields.query.start' = '0',
           'fields.query.end' = '99', 'rows-per-second' = '20')"""
    )
    out = folder / f"flink-sink-{len(list(folder.iterdir()))}"
    t_env.execute_sql(
        f"""CREATE TEMPORARY TABLE answers (query BIGINT, id BIGINT, n BIGINT)
            WITH ('connector' = 'filesystem', 'format' = 'json', 'path' = '{out}')"""
    )
    with fresh_name(t_env, folder) as name, flink_failures("The streaming jobs"), ExitStack() as running:
        running.callback(cancel, writing := gpu.persist(counts, name, mode="upsert", key="id"))
        corpus = gpu.persisted(t_env, name, refresh="50 ms")
        found = gpu.linalg.knn(t_env.from_path("asked"), corpus, k=ROWS, columns=["n"])
        running.callback(
            cancel, searching := found.select(found.query, found.neighbor, found.n).execute_insert("answers")
        )
        searching.wait()
        writing.wait()
        final = gpu.to_arrow(gpu.persisted(t_env, name)).sort_by("id")
    answers = [{} for _ in range(100)]
    for row in (json.loads(line) for file in out.glob("part-*") for line in file.read_text().splitlines()):
        assert row["id"] not in answers[row["query"]], f"doubled: {row}"
        answers[row["query"]][row["id"]] = row["n"]
    gone = set()
    for before, after in pairwise({id_: n for id_, n in each.items() if id_ is not None} for each in answers):
        gone |= before.keys() - after.keys()
        assert all(id_ % 100 for id_ in gone), f"lost: {gone}"
        assert gone.isdisjoint(after), f"resurrected: {gone & after.keys()}"
        assert all(after[id_] >= before[id_] for id_ in before.keys() & after.keys())
    assert all(answers) and set(final["n"].to_pylist()) == {50}
    return final["id"].to_numpy()


@workload(expected=np.full(ROWS, 3))
def train(environment, folder):
    def loop(ctx):
        import torch

        seen = ctx.resume(seen=torch.zeros(ROWS, dtype=torch.int64))["seen"]
        for _ in ctx.epochs(3):
            for batch in ctx.batches(100, shuffle_buffer=ROWS, columns=["id"]):
                counts = torch.bincount(batch["id"], minlength=ROWS)
                torch.distributed.all_reduce(counts)
                seen += counts
                time.sleep(0.03)
                if ctx.step % 4 == 0:
                    ctx.checkpoint(seen=seen)
        return seen.numpy()

    t_env = environment()
    with named(t_env, gpu.from_numpy(t_env, X), folder.name) as table:
        return gpu.train(table, loop, workers=2, restarts=3, output=folder)[0]


@workload(expected=np.ones(ROWS))
def train_on_a_stream(environment, folder):
    def loop(ctx):
        import torch

        seen = ctx.resume(seen=torch.zeros(ROWS, dtype=torch.int64))["seen"]
        for batch in ctx.batches(20):
            counts = torch.bincount(batch["id"], minlength=ROWS)
            torch.distributed.all_reduce(counts)
            seen += counts
            time.sleep(0.02)
        return seen.numpy()

    t_env = environment(1, streaming=True, config=CHECKPOINTS)
    numbers(t_env)
    output = folder / f"run-{len(list(folder.iterdir()))}"
    with gpu.start_training(t_env.from_path("numbers"), loop, workers=2, output=output) as job:
        return job.wait()[0]


@workload(tolerance=2e-3)
def recommender_on_a_stream(environment, folder):
    """Each id comes twice, far apart, and only gets a row if neither event is lost."""
    t_env = environment(1, streaming=True, config=CHECKPOINTS)
    numbers(t_env, 2 * ROWS)
    events = t_env.sql_query(
        f"SELECT MOD(id, {ROWS}) AS item, MOD(id, 2) AS parity, MOD(id, 2) = 0 AS clicked FROM numbers"
    )
    output = folder / f"run-{len(list(folder.iterdir()))}"
    features = {"categorical": ["item"], "dense": [gpu.recommend.Dense("parity")]}
    settings = {"dim": 2, "hidden": [4], "batch_size": 20, "memory_budget": "64mb", "workers": 2}
    with gpu.recommend.train_stream(events, "clicked", output=output, **features, **settings) as job:
        job.wait()
    figures = gpu.recommend.load(output).figures
    # A candidate may lose its count to another one, but hardly ever.
    assert (figures["events"], round(figures["ids"], -2)) == (2 * ROWS, ROWS)
    # It falls slowly throughout, so it would show weights or optimizer state that a restart had lost.
    return np.array([figures["running_log_loss"]])


@workload()
def kmeans(environment, folder):
    points = np.random.default_rng(2).random((20_000, 8))
    table = gpu.from_numpy(environment(), points, dtype=np.float64)
    return gpu.linalg.kmeans(table, 8, seed=0).centers


def edges_of(t_env):
    names = {"head": PAIRS[:, 0].astype(str), "tail": PAIRS[:, 1].astype(str)}
    return gpu.from_arrow(t_env, pa.table(names))


@workload()
def pagerank(environment, folder):
    return gpu.to_numpy(gpu.graph.pagerank(edges_of(environment())), "score", order_by="node")


@workload(tolerance=1e-3)
def als(environment, folder):
    ratings = pa.table({"user": PAIRS[:, 0], "item": PAIRS[:, 1], "rating": PAIRS.sum(axis=1) % 5 + 1.0})
    model = gpu.recommend.als(gpu.from_arrow(environment(), ratings), rank=4, iterations=30)
    return gpu.to_numpy(model.items, order_by="id")


@workload()
def embeddings(environment, folder):
    t_env = environment()
    model = gpu.embeddings.train(edges_of(t_env), dim=16, epochs=30, output=folder, resume=True)
    return gpu.to_numpy(model.entities(t_env), order_by="id")


@workload()
def partitioned_embeddings(environment, folder):
    t_env, budget = environment(), {"placement": "disk", "memory_budget": "256 mb", "buffer_partitions": 2}
    model = gpu.embeddings.train(
        edges_of(t_env), dim=16, epochs=8, partitions=4, workers=2, output=folder, resume=True, **budget
    )
    return gpu.to_numpy(model.entities(t_env), order_by="id")


@workload()
def graph_network(environment, folder):
    t_env = environment()
    labels = gpu.from_arrow(t_env, pa.table({"id": np.arange(200).astype(str), "label": np.arange(200) % 3}))
    model = gpu.embeddings.train_classifier(edges_of(t_env), labels, epochs=60, output=folder, resume=True)
    return gpu.to_numpy(model.nodes(t_env), "probabilities", order_by="id")


@workload(tolerance=1e-4)
def recommender(environment, folder):
    t_env = environment()
    clicks = pa.table({"user": PAIRS[:, 0], "item": PAIRS[:, 1], "clicked": PAIRS[:, 1] % 3 == 0})
    with named(t_env, gpu.from_arrow(t_env, clicks), folder.name) as table:
        recovery = {"output": folder, "resume": True, "restarts": 3, "checkpoint_every": 20}
        model = gpu.recommend.train(
            table, "clicked", categorical=["user", "item"], epochs=3, batch_size=128, workers=2, **recovery
        )
        return gpu.to_numpy(model.predict(table), "score")

"""Jobs that write and read persisted tables through checkpoints, savepoints and failures."""

import os
import time
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pytest

import flink_gpu as gpu
from flink_gpu.operators import lifetime
from flink_gpu.storage import leases
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.cleanup import collect
from tests.support.saved_job import stop_with_savepoint
from tests.support.sessions import eventually
from tests.support.stores import block_files, read, write

pytestmark = [pytest.mark.flink, pytest.mark.recovery]

ROWS = 600
CHECKPOINTS = {"execution.checkpointing.interval": "100 ms"}
RESTARTS = {"restart-strategy.type": "fixed-delay", "restart-strategy.fixed-delay.delay": "10 ms"}


def numbers(t_env, *, is_slow):
    t_env.execute_sql(
        f"""CREATE TEMPORARY TABLE numbers (id BIGINT) WITH ('connector' = 'datagen',
            'fields.id.kind' = 'sequence', 'fields.id.start' = '0', 'fields.id.end' = '{ROWS - 1}',
            'rows-per-second' = '{40 if is_slow else 10_000}')"""
    )
    t_env.execute_sql("CREATE TEMPORARY TABLE t (id BIGINT) WITH ('connector' = 'gpu-cache')")
    return t_env


def ids(store, name="t"):
    return sorted(read(store, name)["id"].to_pylist()) if name in store.names() else []


def restoring(savepoint, **more):
    return {"execution.state-recovery.path": savepoint, **more}


@pytest.mark.parametrize("drain", [False, True])
def test_a_stopped_replacement_publishes_nothing_and_is_restored(own_env, store, tmp_path, drain):
    write(store, {"id": [-1]})
    config = (CHECKPOINTS if drain else {}) | {"gpu.persist.block-size": "1 kb", "gpu.batch.max-rows": 10}

    def start(**more):
        t_env = own_env(streaming=True, config=config | more)
        t_env.execute_sql("CREATE TEMPORARY TABLE t (id BIGINT) WITH ('connector' = 'gpu-cache')")
        rows = t_env.from_path("gpu.sys.source")
        pause = 0 if more else 0.05
        slow = gpu.map_batches(
            rows, lambda n: time.sleep(pause) or n, inputs=["id"], outputs={"id": "BIGINT"}
        )
        t_env.create_temporary_view("numbers", slow)
        return t_env.execute_sql("INSERT OVERWRITE t SELECT * FROM numbers")

    write(store, {"id": np.arange(6000)}, "source", block_bytes=8000)
    before = block_files(store)
    job = start().get_job_client()
    eventually(lambda: block_files(store) > before, 60)
    savepoint = stop_with_savepoint(job, tmp_path / "savepoints", drain=drain)
    assert ids(store) == [-1]

    # Days later: every reservation has expired, and the table that was being read has been replaced.
    write(store, {"id": [-2]}, "source")
    for reservation in Path(store.root).glob("leases/*.reserved"):
        reservation.unlink()
    collect(store)
    start(**restoring(savepoint), **{"parallelism.default": 3}).wait()
    assert ids(store) == list(range(6000))


def test_a_stream_commits_at_checkpoints_and_is_not_rewound_into_doubles(own_env, store, tmp_path):
    def start(is_slow, **config):
        t_env = numbers(own_env(streaming=True, config=CHECKPOINTS | config), is_slow=is_slow)
        return t_env.execute_sql("INSERT INTO t SELECT * FROM numbers")

    job = start(True).get_job_client()
    eventually(lambda: ids(store), 60)
    savepoint = stop_with_savepoint(job, tmp_path / "savepoints")
    assert 0 < len(ids(store)) < ROWS
    start(False, **restoring(savepoint)).wait()
    assert ids(store) == list(range(ROWS)) and not leases.kept(store.leases)
    with pytest.raises(gpu.UsageError, match="would append them again"):
        start(False, **restoring(savepoint), **{"restart-strategy.type": "none"}).wait()
    assert ids(store) == list(range(ROWS))


def test_an_endless_stream_of_inserts_is_upserted(own_env, store):
    t_env = own_env(streaming=True, config=CHECKPOINTS)
    t_env.execute_sql(
        """CREATE TEMPORARY TABLE dice (id BIGINT) WITH ('connector' = 'datagen', 'fields.id.min' = '1',
           'fields.id.max' = '6', 'rows-per-second' = '500')"""
    )
    job = gpu.persist(t_env.from_path("dice"), "t", mode="upsert", key="id").get_job_client()
    try:
        eventually(lambda: store.head("t").version > 5 and ids(store) == [1, 2, 3, 4, 5, 6], 60)
    finally:
        job.cancel().result()


def test_a_filtered_scan_resumes_where_it_was_under_unaligned_checkpoints(own_env, store, tmp_path):
    write(store, {"id": np.arange(9000), "odd": np.arange(9000) % 2}, "source", block_bytes=8000)
    unaligned = {"execution.checkpointing.unaligned.enabled": True, "gpu.batch.max-rows": 50}
    retained = {
        "execution.checkpointing.dir": (tmp_path / "checkpoints").as_uri(),
        "execution.checkpointing.externalized-checkpoint-retention": "RETAIN_ON_CANCELLATION",
    }
    t_env = own_env(streaming=True, config=CHECKPOINTS | RESTARTS | unaligned | retained)
    failed, root = tmp_path / "failed", store.root

    def flaky(values):
        time.sleep(0.03)
        if not failed.exists() and len(ids(BlockStore(root))) > 500:
            failed.write_text(str(len(leases.kept(BlockStore(root).leases))))
            write(BlockStore(root), {"id": [-1], "odd": [1]}, "source")
            raise OSError("a passing fault")
        return values

    rows = t_env.sql_query("SELECT id FROM gpu.sys.source WHERE odd = 1")
    t_env.execute_sql("CREATE TEMPORARY TABLE t (id BIGINT) WITH ('connector' = 'gpu-cache')")
    gpu.map_batches(rows, flaky, inputs=["id"], outputs={"id": "BIGINT"}).execute_insert("t").wait()
    assert int(failed.read_text()) >= 2 and ids(store) == list(range(1, 9000, 2))
    assert not leases.kept(store.leases)


def test_a_failed_insert_frees_its_blocks_at_once(own_env, store):
    write(store, {"id": np.arange(5000)}, "source", block_bytes=1 << 20)
    before = block_files(store)
    t_env = own_env(1, config={"gpu.persist.block-size": "1 kb", "gpu.batch.max-rows": 200})
    root = store.root

    def failing(values):
        if values[0] > 3000:
            eventually(lambda: block_files(BlockStore(root)) > before)
            raise OSError("a lasting fault")
        return values

    rows = gpu.map_batches(
        t_env.from_path("gpu.sys.source"), failing, inputs=["id"], outputs={"id": "BIGINT"}
    )
    t_env.execute_sql("CREATE TEMPORARY TABLE t (id BIGINT) WITH ('connector' = 'gpu-cache')")
    with pytest.raises(gpu.FunctionError, match="a lasting fault"):
        rows.execute_insert("t").wait()
    eventually(lambda: block_files(store) == before)


def test_sql_on_s3(make_env, bucket):
    t_env = make_env(config={"gpu.persist.dir": bucket[0]})
    write(BlockStore(bucket[0]), {"id": [1, 2], "n": [1, 2]}, key=("id",))
    t_env.execute_sql("UPDATE gpu.sys.t SET n = 5 WHERE id = 1").wait()
    assert read(BlockStore(bucket[0])).to_pydict() == {"id": [2, 1], "n": [2, 5]}


@pytest.mark.cluster
@pytest.mark.parametrize(("refresh", "grace"), [(None, "0 s"), ("100 ms", "1 h")])
def test_a_detached_search_outlives_its_version_and_its_worker(
    own_env, store, cluster, tmp_path, refresh, grace
):
    def publish(id_):
        return write(store, {"id": [id_], "vector": pa.array([[1, 0]], pa.list_(pa.float32()))})

    def metric(name):
        path = f"/jobs/{job.get_job_id()}"
        path += f"/vertices/{cluster.ask(path)['vertices'][0]['id']}/metrics"
        found = [each["id"] for each in cluster.ask(path) if each["id"].endswith(f"gpu.{name}")]
        values = found and cluster.ask(f"{path}?get={quote(','.join(found))}")
        return max((int(each["value"]) for each in values), default=0)

    publish(1)
    config = {
        **CHECKPOINTS,
        **RESTARTS,
        "restart-strategy.fixed-delay.delay": "2 s",
        "gpu.persist.grace": grace,
    }
    t_env = own_env(1, streaming=True, cluster=cluster.address, config=config)
    t_env.execute_sql(
        """CREATE TEMPORARY TABLE asked (n INT, vector AS CAST(ARRAY[1, 0] AS ARRAY<FLOAT>))
           WITH ('connector' = 'datagen', 'rows-per-second' = '20')"""
    )
    found = gpu.linalg.knn(
        t_env.from_path("asked"), corpus := gpu.persisted(t_env, "t", refresh=refresh), k=1
    )
    job = gpu.persist(found.select(found.neighbor.alias("id")), "answers", mode="append").get_job_client()
    try:
        eventually(lambda: ids(store, "answers"), 90)
        lifetime.release(corpus._flow.source.lease)  # As when the program ends.
        second = publish(2)
        if refresh is None:
            os.kill(eventually(lambda: metric("workerPid"), 60), 9)
        eventually(lambda: collect(store) or 2 in ids(store, "answers"), 90)
        eventually(lambda: metric("tableVersion") == second.version, 60)
    finally:
        job.cancel().result()
        eventually(lambda: cluster.status().running_jobs == 0)

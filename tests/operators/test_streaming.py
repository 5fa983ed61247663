import itertools

import pytest

import flink_gpu as gpu
from tests.support.saved_job import stop_with_savepoint
from tests.support.sessions import eventually
from tests.support.tables import rows_by_id

pytestmark = [pytest.mark.flink, pytest.mark.auto]

NUMBERS = """CREATE TEMPORARY TABLE numbers (
    id BIGINT, ts AS TO_TIMESTAMP_LTZ(id * 100, 3), WATERMARK FOR ts AS ts
) WITH ('connector' = 'datagen', 'fields.id.kind' = 'sequence', 'fields.id.start' = '0',
        'fields.id.end' = '999', 'rows-per-second' = '1000', 'number-of-rows' = '1000')"""
ENDLESS = "CREATE TEMPORARY TABLE endless (id INT) WITH ('connector' = 'datagen', 'rows-per-second' = '20')"


def doubled(table):
    return gpu.map_batches(table, lambda n: n * 2.0, inputs=["id"], outputs={"twice": "DOUBLE"})


def test_row_time_survives_and_no_row_is_late(make_env):
    t_env = make_env(
        1, streaming=True, config={"pipeline.auto-watermark-interval": "10 ms", "gpu.batch.max-delay": "1 h"}
    )
    t_env.execute_sql(NUMBERS)
    vectors = t_env.sql_query("SELECT *, ARRAY[CAST(id AS DOUBLE)] AS vector FROM numbers")
    projected = gpu.linalg.matmul(doubled(vectors), "vector", [[-1.0]], output="vector")
    corpus = gpu.from_numpy(make_env(1), [[1], [0], [2]])
    t_env.create_temporary_view("mapped", doubled(gpu.linalg.knn(projected, corpus, k=2, metric="l2")))
    windows = t_env.sql_query(
        """SELECT MIN(id) AS id, SUM(twice) AS total, SUM(neighbor) AS neighbors
           FROM TUMBLE(TABLE mapped, DESCRIPTOR(ts), INTERVAL '10' SECOND)
           GROUP BY window_start, window_end"""
    )
    assert rows_by_id(windows) == [
        {"id": i, "total": 4.0 * sum(range(i, i + 100)), "neighbors": 100} for i in range(0, 1000, 100)
    ]


def test_a_slow_endless_stream_flows_and_cannot_be_persisted(make_env):
    t_env = make_env(1, streaming=True)
    t_env.execute_sql(ENDLESS)
    out = doubled(t_env.from_path("endless"))
    with out.execute().collect() as rows:
        assert [row[1] == 2 * row[0] for row in itertools.islice(rows, 5)] == [True] * 5
    with pytest.raises(gpu.UsageError, match="persist needs a table that ends"):
        gpu.persist(out)
    with pytest.raises(gpu.UsageError, match=r"train.* needs a table that ends"):
        gpu.train(out, lambda ctx: None, in_process=True)
    counts = t_env.sql_query("SELECT id, COUNT(*) FROM endless GROUP BY id")
    with pytest.raises(gpu.UsageError, match="The table is updating"):
        gpu.flat_map_batches(counts, lambda n: n, inputs=["id"], outputs={"n": "INT"})


def test_a_stream_gets_exact_batches_and_the_rest_after_the_delay(make_env, tmp_path):
    t_env = make_env(1, streaming=True, config={"gpu.batch.max-delay": "1 s"})
    (tmp_path / "rows").write_text("".join(f"{n},{'' if n % 10 == 0 else n}\n" for n in range(100)))
    t_env.execute_sql(
        f"""CREATE TEMPORARY TABLE watched (id INT, x INT) WITH ('connector' = 'filesystem', 'format' = 'csv',
            'csv.null-literal' = '', 'path' = '{tmp_path}', 'source.monitor-interval' = '1 h')"""
    )
    sizes = gpu.map_batches(
        t_env.from_path("watched"),
        lambda x: [len(x)] * len(x),
        inputs=["x"],
        outputs={"n": "INT"},
        batch_size=32,
    )
    with sizes.execute().collect() as rows:
        assert [row[2] for row in itertools.islice(rows, 100) if row[1]] == [32] * 64 + [26] * 26


def test_a_savepoint_restores_at_another_parallelism(make_env, tmp_path):
    def start(parallelism, rate, config):
        # Rows only ever leave the operator because a barrier or the input's end drains it.
        config = {"execution.checkpointing.interval": "200 ms", "gpu.batch.max-delay": "1 h", **config}
        t_env = make_env(parallelism, streaming=True, config=config)
        t_env.execute_sql(NUMBERS.replace("'rows-per-second' = '1000'", f"'rows-per-second' = '{rate}'"))
        t_env.execute_sql(
            f"""CREATE TEMPORARY TABLE files (id BIGINT, twice DOUBLE) WITH (
                'connector' = 'filesystem', 'format' = 'csv', 'path' = '{tmp_path / "out"}')"""
        )
        return doubled(t_env.sql_query("SELECT id FROM numbers")).execute_insert("files")

    def committed():
        return [line for file in tmp_path.glob("out/part-*") for line in file.read_text().splitlines()]

    job = start(2, 20, {}).get_job_client()
    eventually(committed, 60)
    savepoint = stop_with_savepoint(job, tmp_path / "savepoints")
    assert len(committed()) < 1000
    start(3, 10_000, {"execution.state-recovery.path": savepoint}).wait()
    assert sorted(committed()) == sorted(f"{n},{2.0 * n}" for n in range(1000))

import itertools
import os

import pytest

import flink_gpu as gpu
from tests.support.tables import rows_by_id

pytestmark = pytest.mark.flink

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
    t_env.create_temporary_view("mapped", doubled(doubled(t_env.from_path("numbers"))))
    windows = t_env.sql_query(
        """SELECT MIN(id) AS id, SUM(twice) AS total
           FROM TUMBLE(TABLE mapped, DESCRIPTOR(ts), INTERVAL '10' SECOND)
           GROUP BY window_start, window_end"""
    )
    assert rows_by_id(windows) == [
        {"id": i, "total": 2.0 * sum(range(i, i + 100))} for i in range(0, 1000, 100)
    ]


def test_a_slow_endless_stream_flows_and_cannot_be_persisted(make_env):
    t_env = make_env(1, streaming=True)
    t_env.execute_sql(ENDLESS)
    out = doubled(t_env.from_path("endless"))
    with out.execute().collect() as rows:
        assert [row[1] == 2 * row[0] for row in itertools.islice(rows, 5)] == [True] * 5
    with pytest.raises(gpu.UsageError, match="persist needs a table that ends"):
        gpu.persist(out)
    with pytest.raises(gpu.UsageError, match="The table is updating"):
        doubled(t_env.sql_query("SELECT id, COUNT(*) FROM endless GROUP BY id"))


def test_a_killed_worker_under_checkpointing_loses_and_doubles_no_row(make_env, tmp_path):
    recovery = {"execution.checkpointing.interval": "100 ms", "restart-strategy.type": "fixed-delay"}
    t_env = make_env(1, streaming=True, config=recovery | {"gpu.batch.max-delay": "1 h"})
    t_env.execute_sql(NUMBERS.replace("'rows-per-second' = '1000'", "'rows-per-second' = '300'"))
    t_env.execute_sql(
        f"""CREATE TEMPORARY TABLE files (id BIGINT, twice BIGINT)
            WITH ('connector' = 'filesystem', 'format' = 'csv', 'path' = '{tmp_path / "out"}')"""
    )
    killed = tmp_path / "killed"

    def mortal(n):
        if n.max() > 700 and not killed.exists():
            killed.touch()
            os._exit(1)
        return n * 2

    numbers = t_env.sql_query("SELECT id FROM numbers")
    out = gpu.map_batches(numbers, mortal, inputs=["id"], outputs={"twice": "BIGINT"}, isolated=True)
    out.execute_insert("files").wait()
    lines = [line for file in tmp_path.glob("out/part-*") for line in file.read_text().splitlines()]
    assert killed.exists() and sorted(lines) == sorted(f"{n},{2 * n}" for n in range(1000))

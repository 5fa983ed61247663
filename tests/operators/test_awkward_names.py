"""Quotes, backticks and `..` in names and paths stay text, in SQL and on disk."""

import numpy as np
import pyarrow as pa
import pytest

import flink_gpu as gpu
from flink_gpu.runtime.types import quote
from tests.support.tables import in_jvm

pytestmark = pytest.mark.flink

NAMES = ["a`b", "it's", 'say "x"', "../up", "x INT); DROP TABLE t; --", "a.b, c", "*/ \\ é"]
TABLE = '../it\'s `a` "table"/..'


def test_names_stay_text_through_functions_persist_sql_and_files(make_env, tmp_path):
    t_env = make_env(1, config={"gpu.persist.dir": tmp_path / 'it\'s `the` "store"'})
    rows = pa.table({name: [{name: n}] for n, name in enumerate(NAMES)} | {"`v`": [[1.0, 2.0]]})
    doubled = gpu.map_batches(
        in_jvm(gpu.from_arrow(t_env, rows)), lambda v: 2 * v, inputs=["`v`"], outputs={"'w'": "ARRAY<DOUBLE>"}
    )
    gpu.persist(in_jvm(doubled), TABLE)
    expected = [{**rows.to_pylist()[0], "'w'": [2.0, 4.0]}]

    columns = ", ".join(f"{quote(name)} ROW<{quote(name)} BIGINT>" for name in NAMES)
    literal = TABLE.replace("'", "''")
    t_env.execute_sql(
        f"""CREATE TEMPORARY TABLE stored ({columns}, ```v``` ARRAY<DOUBLE>, `'w'` ARRAY<DOUBLE>)
            WITH ('connector' = 'gpu-cache', 'name' = '{literal}')"""
    )
    target = tmp_path / "[a] *it's* `out`"
    gpu.write_parquet(t_env.from_path("stored"), target)
    assert gpu.to_arrow(gpu.read_parquet(t_env, target)).to_pylist() == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == [target.name, 'it\'s `the` "store"']


def test_built_in_algorithms_take_any_column_name(t_env):
    points = pa.table({"`id`": [7, 8], "it's a.b": [[1.0, 0.0], [0.0, 1.0]], "other": [1, 2]})
    table = in_jvm(gpu.from_arrow(t_env, points))
    found = gpu.linalg.knn(table, table, k=1, vector="it's a.b", corpus_id="`id`")
    np.testing.assert_array_equal(gpu.to_numpy(found, "neighbor", order_by="`id`"), [7, 8])

"""`map_batches` and `flat_map_batches` on real Flink."""

import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flink_gpu as gpu
from tests.support.flink import IS_FLINK_2_2
from tests.support.sessions import VECTORS, eventually, is_running
from tests.support.tables import in_jvm, report, rows_by_id
from tests.support.values import every_type

pytestmark = [pytest.mark.flink, pytest.mark.auto]

X = np.random.default_rng(0).random((3000, 8), np.float32)
VECTOR = {"out": "ARRAY<FLOAT>"}


def test_vectors_through_the_jvm_match_numpy(make_env, device):
    t_env = make_env(config={"gpu.batch.size": "8 kb"})
    weights = np.random.default_rng(1).random((8, 3), np.float32)
    table = in_jvm(gpu.from_numpy(t_env, X))
    out = gpu.map_batches(
        table, lambda v, w: v @ w, inputs=["vector"], constants={"w": weights}, outputs=VECTOR, device=device
    )
    result = gpu.to_arrow(in_jvm(out)).sort_by("id")
    assert result.column_names == ["id", "vector", "out"]
    np.testing.assert_array_equal(result["vector"].to_pylist(), X)
    np.testing.assert_allclose(result["out"].to_pylist(), X @ weights, rtol=1e-5)

    gpu.to_arrow(out)
    assert report(t_env)["workersStarted"] == 0


def test_every_type_reaches_an_arrow_function_and_comes_back_equal(make_env):
    t_env = make_env(config={"gpu.batch.max-rows": 7})
    expected = every_type()
    table = gpu.from_arrow(t_env, expected)
    types = {name: type_.text for name, type_ in table._flow.schema.items() if name != "id"}

    def validated(*arrays):
        for array in arrays:
            array.validate(full=True)
        return arrays

    outputs = {f"{name} again": text for name, text in types.items()}
    out = gpu.map_batches(in_jvm(table), validated, inputs=list(types), outputs=outputs, library="arrow")
    result = gpu.to_arrow(in_jvm(out)).sort_by("id")
    for name in types:
        assert result[name].equals(expected[name]), name
        assert result[f"{name} again"].equals(expected[name]), name


@pytest.mark.skipif(IS_FLINK_2_2, reason="Flink 2.2 has no BITMAP, and no JSON_STRING of a VARIANT")
def test_types_that_only_flink_has_pass_through_and_persist(t_env):
    source = t_env.sql_query(
        """SELECT id, COLLECT(id) AS bag, MAP[CAST(NULL AS STRING), 1] AS null_key,
                  PARSE_JSON('{"a":1}') AS json, BITMAP_BUILD(ARRAY[1, 5]) AS bits,
                  OBJECT_OF('my.Point', 'x', id) AS point, CAST('a' AS CHAR(3)) AS padded
           FROM (VALUES (1), (1), (2)) AS t(id) GROUP BY id"""
    )
    mapped = gpu.map_batches(source, lambda n: n + 1, inputs=["id"], outputs={"next": "INT"})
    t_env.create_temporary_view("exotic", mapped)
    stored = gpu.persist(
        t_env.sql_query("SELECT id, bag, json, bits, point, padded, CARDINALITY(null_key) AS n FROM exotic")
    )
    texts = t_env.sql_query(
        f"""SELECT id, CAST(bag AS STRING) b, JSON_STRING(json) j, BITMAP_CARDINALITY(bits) c,
                   point.x, padded, n
            FROM {stored}"""
    )
    assert [tuple(row.values()) for row in rows_by_id(texts)] == [
        (1, "{1=2}", '{"a":1}', 2, 1, "a  ", 1),
        (2, "{2=1}", '{"a":1}', 2, 2, "a  ", 1),
    ]
    with pytest.raises(gpu.DataError, match="'null_key' holds a map with a NULL key"):
        gpu.persist(source)


def test_null_rows_huge_rows_and_split_batches(make_env):
    t_env = make_env(1, config={"gpu.batch.size": "1 kb", "gpu.batch.max-rows": 4})
    lengths = [None] * 5 + [3, 100_000, 0, 900, 800, 1] + [None]
    vectors = [None if length is None else list(range(length)) for length in lengths]
    table = gpu.from_arrow(t_env, pa.table({"id": range(len(vectors)), "v": pa.array(vectors, VECTORS)}))
    same = gpu.map_batches(in_jvm(table), lambda v: v, inputs=["v"], outputs=VECTOR, library="arrow")
    wide = gpu.map_batches(
        in_jvm(same), lambda n: np.tile(n[:, None], 700), inputs=["id"], outputs={"wide": "ARRAY<INT>"}
    )
    assert rows_by_id(in_jvm(wide)) == [
        {"id": row, "v": vector, "out": vector, "wide": [row] * 700} for row, vector in enumerate(vectors)
    ]


def test_a_function_that_keeps_its_inputs_keeps_their_values(make_env):
    t_env, kept = make_env(1, config={"gpu.batch.max-rows": 10}), []

    def running_total(ids):
        kept.append(ids)
        return np.concatenate(kept).cumsum()[-len(ids) :]

    table = in_jvm(gpu.from_numpy(t_env, X[:200]))
    out = gpu.map_batches(table, running_total, inputs=["id"], outputs={"id": "BIGINT"})
    np.testing.assert_array_equal(gpu.to_numpy(in_jvm(out), "id"), np.arange(200).cumsum())


def test_an_empty_table_never_calls_the_function(t_env):
    empty = gpu.from_numpy(t_env, np.empty((0, 4)))
    for table in (empty, in_jvm(empty)):
        out = gpu.map_batches(table, lambda v: 1 / 0, inputs=["vector"], outputs=VECTOR)
        assert gpu.to_arrow(out).shape == (0, 3)
    assert gpu.to_numpy(empty).shape == (0, 0)


def test_a_generator_uses_a_process_for_each_subtask(t_env):
    def samples(counts):
        for count in counts:
            yield np.arange(count), np.full(count, os.getpid())

    metadata = t_env.from_elements([(n,) for n in range(1, 9)], ["n"])
    out = gpu.to_arrow(
        gpu.flat_map_batches(metadata, samples, inputs=["n"], outputs={"i": "INT", "pid": "INT"})
    )
    assert sorted(out["i"].to_pylist()) == sorted(i for n in range(1, 9) for i in range(n))
    assert len(out["pid"].unique()) == 2


@pytest.mark.parametrize(
    ("fn", "error", "first_line"),
    [
        (lambda v: 1 / 0, gpu.FunctionError, "lambda raised ZeroDivisionError: division by zero"),
        (
            lambda v: v[1:],
            gpu.DataError,
            "lambda returned 1499 rows for column 'out' where 1500 were expected.",
        ),
        (lambda v: os._exit(7), gpu.WorkerError, "The device worker exited with code 7."),
    ],
)
def test_a_failing_function_gives_a_clear_error(t_env, fn, error, first_line):
    table = in_jvm(gpu.from_numpy(t_env, X))
    out = gpu.map_batches(table, fn, inputs=["vector"], outputs=VECTOR, isolated=error is gpu.WorkerError)
    with pytest.raises(error) as raised:
        gpu.to_arrow(out)
    assert str(raised.value).startswith(first_line)
    assert "org.apache" not in str(raised.value) and raised.value.__context__ is None


def test_errors_keep_their_class_in_an_ordinary_flink_job(t_env):
    ragged = pa.table({"v": pa.array([[1, 2], [1, 2, 3, 4], [1, 2, 3]] * 2, VECTORS)})
    out = gpu.map_batches(gpu.from_arrow(t_env, ragged), lambda v: v, inputs=["v"], outputs=VECTOR)
    t_env.execute_sql(
        "CREATE TEMPORARY TABLE hole (v ARRAY<FLOAT>, o ARRAY<FLOAT>) WITH ('connector'='blackhole')"
    )
    with pytest.raises(gpu.DataError, match="'v' holds a vector of 4 values after vectors of 2"):
        out.execute_insert("hole").wait()


def test_flinks_own_failure_is_given_by_its_cause(t_env):
    with pytest.raises(gpu.JobError) as raised:
        gpu.to_arrow(t_env.sql_query(f"SELECT 1 / (id - id) AS x FROM {gpu.from_numpy(t_env, X)}"))
    assert "by zero" in str(raised.value).splitlines()[0] and "\tat " not in str(raised.value)


def test_cancelling_mid_batch_ends_the_job_and_the_stuck_worker(t_env, tmp_path):
    def stuck(v):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    out = gpu.map_batches(
        in_jvm(gpu.from_numpy(t_env, X)), stuck, inputs=["vector"], outputs=VECTOR, isolated=True
    )
    job = out.execute().get_job_client()
    eventually(lambda: len(os.listdir(tmp_path)) == 2, 60)
    job.cancel()
    eventually(lambda: not any(is_running(int(pid)) for pid in os.listdir(tmp_path)))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"inputs": ["vectors"]}, r"no column 'vectors'. Its columns are id, vector"),
        ({"inputs": "vector"}, r"write \['vector'\]"),
        ({"inputs": ["id", "vector"]}, "too many positional arguments"),
        ({"outputs": {"out": "float32"}}, "is not a Flink SQL type"),
        ({"outputs": {"out": "INT NOT NULL"}}, "Remove NOT NULL"),
        ({"library": "jax"}, "Unknown library"),
        ({"device": "gpu"}, "Unknown device"),
        ({"parallelism": 0}, "whole number of at least 1"),
    ],
)
def test_mistakes_are_caught_before_a_job_starts(t_env, keywords, message):
    with pytest.raises(gpu.UsageError, match=message):
        gpu.map_batches(
            gpu.from_numpy(t_env, X[:1]), lambda v: v, **{"inputs": ["vector"], "outputs": VECTOR} | keywords
        )


def test_cuda_fails_where_there_is_none(t_env):
    out = gpu.map_batches(
        gpu.from_numpy(t_env, X), lambda v: v, inputs=["vector"], outputs=VECTOR, device="cuda:99"
    )
    with pytest.raises(gpu.DeviceError, match="'cuda:99' is not available"):
        gpu.to_arrow(out)


def test_injected_memory_errors_are_retried_and_counted(make_env):
    faults = {"gpu.testing.simulated-gpus": 1, "gpu.testing.oom-probability": 0.6, "gpu.batch.size": "8 kb"}
    t_env = make_env(config=faults)
    out = gpu.map_batches(
        in_jvm(gpu.from_numpy(t_env, X)), lambda v: v + 1, inputs=["vector"], outputs=VECTOR
    )
    np.testing.assert_array_equal(gpu.to_numpy(in_jvm(out), "out", order_by="id"), X + 1)
    assert report(t_env)["retries"] > 0


def test_a_result_that_views_its_input_is_read_before_the_function_changes_it(make_env):
    seen = []

    def spoil_the_last(v):
        for earlier in seen:
            earlier[:] = -1
        seen[:] = [v]
        return v

    def twice(v):
        for _ in range(2):
            v += 1
            yield v

    t_env = make_env(1, config={"gpu.batch.max-rows": 5, "gpu.device": "cpu"})
    rows, replaced = in_jvm(gpu.from_numpy(t_env, X)), {"vector": "ARRAY<FLOAT>"}
    same = gpu.map_batches(rows, spoil_the_last, inputs=["vector"], outputs=replaced)
    np.testing.assert_array_equal(gpu.to_numpy(in_jvm(same), order_by="id"), X)
    both = gpu.to_numpy(in_jvm(gpu.flat_map_batches(rows, twice, inputs=["vector"], outputs=replaced)))
    np.testing.assert_array_equal(np.sort(both, axis=0), np.sort(np.vstack([X + 1, X + 1 + 1]), axis=0))


def test_tensors_from_numpy_and_parquet_keep_their_shape(t_env, tmp_path):
    images = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
    pq.write_table(
        pa.table({"vector": pa.FixedShapeTensorArray.from_numpy_ndarray(images)}), tmp_path / "a.parquet"
    )
    for table in (gpu.from_numpy(t_env, images), gpu.read_parquet(t_env, tmp_path / "a.parquet")):
        means = gpu.map_batches(
            table, lambda x: x.mean(axis=1), inputs=["vector"], outputs={"y": "ARRAY<ARRAY<FLOAT>>"}
        )
        assert np.array_equal(gpu.to_numpy(means, "y"), images.mean(axis=1))

import datetime as dt
import math
import os
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyflink.java_gateway import get_gateway
from pyflink.table import EnvironmentSettings, TableEnvironment
from pyflink.table.expressions import call, col, lit

import flink_gpu as gpu
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import schema_of_table
from flink_gpu.runtime.types import quote
from tests.sql.helpers import fresh, query, view
from tests.support.flink import FLINK_VERSION
from tests.support.sessions import VECTORS
from tests.support.tables import in_jvm, report, rows_by_id
from tests.support.values import every_type

pytestmark = pytest.mark.flink


def register(t_env, fn, result, **keywords):
    t_env.create_temporary_function(name := fresh("f"), gpu.udf(result, **keywords)(fn))
    return name


def test_flink_has_every_internal_that_the_jar_uses(t_env):
    assert list(Bridge.of(t_env).java.missingInternals()) == []


def test_the_jvm_has_the_flink_that_python_imports(t_env):
    """Otherwise `make test-flink-2.2` could pass on 2.3."""
    assert (
        get_gateway().jvm.org.apache.flink.runtime.util.EnvironmentInformation.getVersion() == FLINK_VERSION
    )


def test_every_type_comes_back_as_it_went_outside_utc(make_env):
    t_env = make_env(config={"table.local-time-zone": "America/Chicago"})
    rows = every_type()
    table = gpu.from_arrow(t_env, rows)
    calls = [
        f"{register(t_env, lambda values: values, type_.text, library='arrow')}({quote(name)}) "
        f"AS {quote(name)}"
        for name, type_ in schema_of_table(table).items()
    ]
    assert query(t_env, f"SELECT {', '.join(calls)} FROM {table}") == rows


@pytest.mark.auto
def test_values_follow_the_rules_of_map_batches(t_env):
    source = view(t_env, big=[2**53 + 1, None], x=[math.nan, 1.0], v=pa.array([[1, math.nan], None], VECTORS))
    same = {type_: register(t_env, lambda x: x, type_) for type_ in ("BIGINT", "DOUBLE", "ARRAY<FLOAT>")}
    dtype = register(t_env, lambda x: [str(x.dtype)] * len(x), "STRING", input_types=["FLOAT"])
    found = query(
        t_env,
        f"""SELECT id, {same["BIGINT"]}(big) AS big, {same["DOUBLE"]}(x) AS x,
            {same["ARRAY<FLOAT>"]}(v) AS v, {dtype}(id) AS declared FROM {source}""",
    ).to_pydict()
    assert repr(found) == repr(
        {"id": [0, 1], "big": [2**53 + 1, None], "x": [math.nan, 1.0], "v": [[1.0, math.nan], None]}
        | {"declared": ["float32"] * 2}
    )


def test_literals_and_columns_that_a_filter_fixes_keep_their_types_and_values(make_env):
    t_env = make_env(1, config={"table.local-time-zone": "Asia/Tokyo"})
    moment = dt.datetime(1969, 12, 31, 23, 59, 59, 123456)
    source = view(t_env, k=pa.array([2, 2, 5], pa.int16()), t=[moment] * 3, b=[b"\0\xff"] * 3)
    show = register(
        t_env, lambda x: [f"{x.type} {value}" for value in x.to_pylist()], "STRING", library="arrow"
    )
    sizes = register(t_env, lambda *arrays: [str(list(map(len, arrays)))] * len(arrays[0]), "STRING")
    expected = {
        "k": "int16 2",
        "t": f"timestamp[us] {moment}",
        "b": r"binary b'\x00\xff'",
        "7": "int64 7",
        "1.50": f"decimal128(3, 2) {Decimal('1.50')}",
        "CAST(0.5 AS FLOAT)": "float 0.5",
        "TRUE": "bool True",
        "'it''s 🐿'": "string it's 🐿",
        "DATE '0001-01-01'": "date32[day] 0001-01-01",
        "TIME '23:59:59'": "time32[ms] 23:59:59",
        "TIMESTAMP '1969-01-01 00:00:00.001'": "timestamp[ms] 1969-01-01 00:00:00.001000",
        "TO_TIMESTAMP_LTZ(1500, 3)": "timestamp[ms, tz=UTC] 1970-01-01 00:00:01.500000+00:00",
        "INTERVAL '2' DAY": "duration[ms] 2 days, 0:00:00",
        "CAST(NULL AS DOUBLE)": "double None",
    }
    calls = ", ".join(f"{show}({argument})" for argument in expected)
    rows = query(
        t_env,
        f"""SELECT id, {calls}, {sizes}(id, k, 2, 1.0 / 4, 'a') FROM {source}
            WHERE k = 2 AND t = TIMESTAMP '{moment}' AND b = x'00ff'""",
    ).to_pylist()
    assert [list(row.values()) for row in rows] == [
        [id_, *expected.values(), "[2, 2, 1, 1, 2]"] for id_ in (0, 1)
    ]


@pytest.mark.auto
def test_nested_calls_share_a_session_unless_they_ask_for_other_places(t_env):
    affine = register(t_env, lambda scale, v, shift: scale * v + shift, "ARRAY<FLOAT>")
    shared = register(t_env, lambda v: [os.getpid()] * len(v), "INT")
    alone = register(t_env, lambda v: [os.getpid()] * len(v), "INT", isolated=True)
    source = view(t_env, v=pa.array([None, [1, 2], [3, 4]], VECTORS))
    inner = f"{affine}(0.5, v, 1)"
    text = f"""SELECT id, {affine}(2, {inner}, ARRAY[0.5, 1.5]) AS x, {shared}(v) AS a, {alone}({inner}) AS b
               FROM {source}"""

    rows = query(t_env, text).to_pydict()

    assert rows["x"] == [None, [3.5, 5.5], [5.5, 7.5]]
    assert set(rows["a"]) & set(rows["b"]) == {None}
    assert "GPU[lambda, lambda, lambda, lambda] on the ring" in gpu.explain(t_env.sql_query(text))


def test_filters_joins_groups_and_views(t_env):
    half = register(t_env, lambda n: n // 2, "BIGINT")
    length = register(t_env, lambda items: list(map(len, items)), "INT")
    source = view(t_env, b=[b"x" * n for n in range(8)])
    t_env.execute_sql(
        f"CREATE TEMPORARY VIEW {(halved := fresh('v'))} AS SELECT id, {half}(id) AS h, b FROM {source}"
    )
    rows = query(
        t_env,
        f"""SELECT {half}(l.id) AS id, SUM({length}(r.b)) AS total
            FROM {halved} l JOIN {source} r ON l.h = {half}(r.id) AND {half}(l.id + r.id) >= 0
            WHERE {length}(l.b) > 1 GROUP BY {half}(l.id) HAVING {half}(l.id) < 3 ORDER BY {half}(l.id)""",
    )
    assert rows.to_pydict() == {"id": [1, 2], "total": [10, 18]}


def test_a_call_that_flink_validates_on_a_copy(t_env):
    times = register(t_env, lambda n, factor: n * factor, "BIGINT")
    text = f"SELECT id, y FROM {view(t_env, x=[3, 4])}, UNNEST(ARRAY[{times}(x, 2)]) AS u(y)"
    assert query(t_env, text)["y"].to_pylist() == [6, 8]


def test_a_call_between_joins_that_flink_packs_into_one_operator(t_env):
    negated = register(t_env, lambda n: -n, "BIGINT")
    sources = [view(t_env, x=np.arange(50) * factor) for factor in (1, 2, 3)]
    text = """SELECT a.id, a.y + c.x AS z FROM (
        SELECT a.id, {3}(a.x + b.x) AS y FROM {0} a JOIN {1} b ON a.id = b.id) a JOIN {2} c ON a.id = c.id"""
    table = t_env.sql_query(text.format(*sources, negated))
    assert "on the ring, within MultipleInput" in gpu.explain(table)
    assert rows_by_id(table) == [{"id": n, "z": 0} for n in range(50)]


def test_the_table_api_on_an_environment_that_was_never_attached():
    t_env = TableEnvironment.create(EnvironmentSettings.in_streaming_mode())
    t_env.get_config().set("parallelism.default", "1").set("rest.bind-address", "127.0.0.1")
    repeat = gpu.udf("STRING")(
        lambda items, n, times: [str(x * k * int(times[0])) for x, k in zip(items, n, strict=True)]
    )
    t_env.create_temporary_system_function("again", repeat)
    table = t_env.from_elements([(1, bytearray(b"a")), (2, bytearray(b"b"))], ["n", "b"]).where(col("n") == 2)
    with (
        table.select(repeat(col("b"), col("n"), 2), call("again", col("b"), col("n"), lit(1)))
        .execute()
        .collect() as rows
    ):
        assert [list(row) for row in rows] == [["b'bbbb'", "b'bb'"]]


def test_a_statement_set_on_a_stream_with_event_time(make_env, tmp_path):
    t_env = make_env(1, streaming=True)
    t_env.execute_sql(
        """CREATE TEMPORARY TABLE events (
            id BIGINT, ts AS TO_TIMESTAMP_LTZ(id * 1000, 3), WATERMARK FOR ts AS ts)
        WITH ('connector' = 'datagen', 'fields.id.kind' = 'sequence',
              'fields.id.start' = '0', 'fields.id.end' = '19')"""
    )
    seconds = register(
        t_env, lambda times: [int(time.timestamp()) for time in times], "BIGINT", uid="seconds"
    )
    t_env.execute_sql(f"CREATE TEMPORARY VIEW timed AS SELECT id, ts, {seconds}(ts) AS s FROM events")
    inserts = t_env.create_statement_set()
    for name, text in {
        "sums": "SELECT SUM(s) FROM TUMBLE(TABLE timed, DESCRIPTOR(ts), INTERVAL '10' SECOND) "
        "GROUP BY window_start, window_end",
        "last": f"SELECT {seconds}(ts + INTERVAL '1' SECOND) FROM events WHERE id > 18",
    }.items():
        t_env.execute_sql(
            f"CREATE TEMPORARY TABLE `{name}` (s BIGINT) "
            f"WITH ('connector' = 'filesystem', 'format' = 'csv', 'path' = '{tmp_path / name}')"
        )
        inserts.add_insert_sql(f"INSERT INTO `{name}` {text}")
    inserts.execute().wait()
    written = {
        part.parent.name: sorted(map(int, part.read_text().split())) for part in tmp_path.glob("*/part-*")
    }
    assert written == {"sums": [45, 145], "last": [20]}


@pytest.mark.auto
def test_a_failing_udf_names_its_error_and_row_or_gives_null(t_env):
    def parse(texts):
        return list(map(int, texts))

    table = in_jvm(gpu.from_arrow(t_env, pa.table({"id": range(4), "text": ["1", "2", "x", "4"]})))
    with pytest.raises(
        gpu.FunctionError, match=r"\Aparse raised ValueError.*\n.*row . of subtask .: text = 'x'"
    ):
        gpu.to_arrow(table.select(gpu.udf("INT")(parse)(table.text)))
    lenient = gpu.udf("INT", on_error="null", batch_size=3)(parse)
    assert [row["n"] for row in rows_by_id(table.select(table.id, lenient(table.text).alias("n")))] == [
        1,
        2,
        None,
        4,
    ]
    assert report(t_env)["badRows"] == 1


def test_calls_that_cannot_work_are_refused_when_they_are_written(t_env):
    source, name = view(t_env, x=[1]), register(t_env, lambda x: x, "INT", input_types=["INT"])
    with pytest.raises(gpu.UsageError, match="takes 1 arguments, but got 2"):
        t_env.sql_query(f"SELECT {name}(x, x) FROM {source}")
    with pytest.raises(gpu.UsageError, match="without arguments"):
        t_env.sql_query(f"SELECT {register(t_env, lambda: 1, 'INT')}() FROM {source}")

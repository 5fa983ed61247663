"""The lazy calls on PyFlink DataStreams."""

import json
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyflink.common import Configuration, Row, RowKind, Types, WatermarkStrategy
from pyflink.common.watermark_strategy import TimestampAssigner
from pyflink.datastream import ProcessFunction, StreamExecutionEnvironment

import flink_gpu as gpu
from tests.test_samples import SAMPLES

pytestmark = pytest.mark.flink

POINT = Types.ROW_NAMED(
    ["id", "vector", "extra"], [Types.LONG(), Types.LIST(Types.FLOAT()), Types.PICKLED_BYTE_ARRAY()]
)


@pytest.fixture
def env(t_env):
    settings = t_env.get_config().get_configuration().to_dict()
    keys = ("gpu.persist.dir", "python.executable", "rest.bind-address", "rest.bind-port")
    configuration = Configuration()
    for key in keys:
        configuration.set_string(key, settings[key])
    configuration.set_string("gpu.batch.max-rows", "7")
    return StreamExecutionEnvironment.get_execution_environment(configuration).set_parallelism(1)


class ById(TimestampAssigner):
    def extract_timestamp(self, value, record_timestamp):
        return 1000 + value.id


class Described(ProcessFunction):
    def process_element(self, row, ctx):
        fields = [row.id, row.extra["n"], row.neighbor, row.neighbor_rank, row.moved[0]]
        yield json.dumps([*fields, ctx.timestamp(), str(row.price), str(row.day), row.vector])


def test_order_timestamps_and_types_survive_between_python_operators(env, t_env):
    numbers = env.from_collection(range(30), Types.LONG())
    points = numbers.map(lambda n: Row(id=n, vector=[n % 3, 1.0], extra={"n": n}), POINT)
    points = points.assign_timestamps_and_watermarks(
        WatermarkStrategy.for_monotonous_timestamps().with_timestamp_assigner(ById())
    )
    priced = gpu.map_batches(
        points,
        lambda ids: ([Decimal(n) / 4 for n in ids.tolist()], [date(2020, 1, n + 1) for n in ids.tolist()]),
        inputs=["id"],
        outputs={"price": "DECIMAL(6, 2)", "day": "DATE"},
    )
    moved = gpu.linalg.matmul(priced, "vector", [[10.0], [0.0]], output="moved")
    corpus = gpu.from_numpy(t_env, [[0], [9], [19]])
    found = gpu.linalg.knn(moved, corpus, k=2, metric="l2", vector="moved", corpus_vector="vector")
    with found.uid("neighbours").process(Described(), Types.STRING()).execute_and_collect() as lines:
        rows = [json.loads(line) for line in lines]
    assert rows == [
        [n, n, neighbor, rank, 10.0 * (n % 3), 1000 + n, f"{n / 4:.2f}", f"2020-01-{n + 1:02}", [n % 3, 1]]
        for n in range(30)
        for rank, neighbor in enumerate([[0, 1], [1, 2], [2, 1]][n % 3], start=1)
    ]


def test_a_record_without_fields_is_the_column_f0(env):
    numbers = env.from_collection(range(10), Types.LONG())
    twice = gpu.flat_map_batches(numbers, lambda n: np.repeat(n, 2), inputs=["f0"], outputs={"n": "INT"})
    with twice.set_parallelism(2).execute_and_collect() as rows:
        assert sorted(row.n for row in rows) == sorted([*range(10)] * 2)


def test_updates_pass_a_row_wise_call_and_no_other(env):
    changes = env.from_collection([Row.of_kind(RowKind.DELETE, 1)], Types.ROW_NAMED(["n"], [Types.LONG()]))
    arguments = {"inputs": ["n"], "outputs": {"n": "BIGINT"}}
    mapped = gpu.map_batches(changes, lambda n: -n, uid="negated", **arguments)
    assert mapped._j_data_stream.getTransformation().getInputs()[0].getUid() == "negated"
    with mapped.execute_and_collect() as rows:
        assert [(row.get_row_kind(), row.n) for row in rows] == [(RowKind.DELETE, -1)]
    gpu.flat_map_batches(changes, lambda n: n, **arguments).print()
    with pytest.raises(gpu.UsageError, match="updates or deletions"):
        env.execute()


def test_what_cannot_work_is_said_before_a_job_starts(env):
    with pytest.raises(gpu.UsageError, match=r"pickled objects.*output_type"):
        gpu.map_batches(env.from_collection([1]), lambda n: n, inputs=["n"], outputs={"n": "INT"})
    typed = env.from_collection([(1,)], Types.TUPLE([Types.INT()]))
    with pytest.raises(gpu.UsageError, match=r"'n'.*f0") as refusal:
        gpu.map_batches(typed, lambda n: n, inputs=["n"], outputs={"n": "INT"})
    assert "timestamp" not in str(refusal.value)
    with pytest.raises(gpu.UsageError, match="not a DataStream"):
        gpu.persist(typed)


def test_every_kind_of_model_predicts_on_a_stream(env, t_env):
    links, classes = (gpu.embeddings.load(SAMPLES / name) for name in ("encoder-v1", "classifier-v1"))
    factors = gpu.recommend.load(SAMPLES / "als-v1", t_env=t_env)
    rows = pa.table({"head": ["a", "b"], "tail": ["b", "e"], "who": ["ann", "bo"], "what": [7, 1]})

    def predictions(points):
        points = links.score(points, output="link")
        return factors.predict(classes.predict(points, column="head"))

    type_ = Types.ROW_NAMED(rows.column_names, [Types.STRING()] * 3 + [Types.LONG()])
    stream = env.from_collection([Row(**row) for row in rows.to_pylist()], type_)
    with predictions(stream).execute_and_collect() as found:
        expected = gpu.to_arrow(predictions(gpu.from_arrow(t_env, rows))).to_pylist()
        assert [row.as_dict() for row in found] == [pytest.approx(row) for row in expected]
    assert all(None not in row.values() for row in expected)

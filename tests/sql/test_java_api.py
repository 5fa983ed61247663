"""The Java API, called in the tests' own JVM."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyflink.java_gateway import get_gateway
from pyflink.table import Table
from pyflink.util.java_utils import to_jarray
from scipy.spatial.distance import cdist

import flink_gpu as gpu
from flink_gpu.compute.embeddings import model_files, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.errors import FunctionError, UsageError
from flink_gpu.operators.bridge import Bridge
from tests.embeddings.reference import families
from tests.sql.helpers import fresh, matrix_of, query, random_rows, timed, vectors, view

pytestmark = pytest.mark.flink


class Java:
    def __init__(self, t_env):
        self.t_env, self.jvm = t_env, get_gateway().jvm
        self.api = self.jvm.org.flinkgpu.api
        self.types = self.jvm.org.apache.flink.table.api.DataTypes
        self.gpu = self.api.Gpu.on(t_env._j_tenv)

    def table(self, **columns):
        return self.t_env.from_path(view(self.t_env, **columns))._j_table

    def strings(self, *values):
        return to_jarray(self.jvm.String, values)

    def function(self, name, *inputs):
        return self.api.BatchFunction.python(f"tests.sql.models:{name}").inputs(self.strings(*inputs))

    def weights(self, matrix):
        rows = get_gateway().new_array(self.jvm.double, *matrix.shape)
        for (row, column), value in np.ndenumerate(matrix):
            rows[row][column] = float(value)
        return self.api.Weights.of(rows)

    def result(self, table):
        return gpu.to_arrow(Table(table, self.t_env)).sort_by("id")


def test_map_batches_replaces_columns_and_keeps_row_time(streaming):
    java = Java(streaming)
    source = timed(streaming, view(streaming, v=[[1.0, 2.0], [3.0, 4.0], None], name=["a", "b", "c"]))
    function = (
        java.function("describe", "v", "name")
        .constant("factor", 10)
        .output("v", java.types.ARRAY(java.types.FLOAT()))
        .output("loud", java.types.STRING())
        .output("batch_rows", java.types.INT())
    )
    mapped = Table(java.gpu.mapBatches(streaming.from_path(source)._j_table, function), streaming)
    streaming.create_temporary_view(name := fresh("mapped"), mapped)

    result = query(
        streaming,
        f"""SELECT VEC_SUM(v) AS total, MAX(loud) AS loud, COUNT(name) AS id
        FROM TUMBLE(TABLE {name}, DESCRIPTOR(at_time), INTERVAL '1' DAY) GROUP BY window_start, window_end""",
    )

    assert result.to_pylist() == [{"total": [40, 60], "loud": "B", "id": 3}]


def test_weights_that_are_too_large_for_the_jobs_graph(either):
    java, items = Java(either), random_rows(5, 400)
    rows = get_gateway().new_array(java.jvm.double, 400, 400)
    rows[399][0] = 2.0
    product = java.gpu.matmul(java.table(v=vectors(items)), "v", java.api.Weights.of(rows), "y")
    assert java.result(product)["y"].to_pylist() == np.pad(2 * items[:, 399:], ((0, 0), (0, 399))).tolist()


def test_matmul_persist_and_knn(either):
    java = Java(either)
    items, weights, queries = random_rows(200, 3), random_rows(3, 4, seed=1), random_rows(20, 4, seed=2)
    projected = java.gpu.matmul(java.table(v=vectors(items)), "v", java.weights(weights), "vector")
    corpus = java.gpu.persist(projected, fresh("items"))

    knn = java.api.Knn.top(3).metric("l2").queryColumn("q")
    result = java.result(java.gpu.knn(java.table(q=vectors(queries, null_at=[0])), corpus, knn))

    distances = cdist(queries[1:], items.astype(np.float64) @ weights)
    assert result.column_names == ["id", "q", "neighbor", "score", "neighbor_rank"]
    assert result["neighbor"].to_pylist() == [None, *np.argsort(distances)[:, :3].ravel()]
    assert result["neighbor_rank"].to_pylist() == [None, *[1, 2, 3] * 19]
    np.testing.assert_allclose(result["score"][1:], np.sort(distances)[:, :3].ravel(), atol=1e-5)


def test_upsert_and_a_search_within_a_tenant(batch):
    java, name = Java(batch), fresh("items")
    rows = java.table(tenant=["a", "b", "b", "b"], vector=[[1.0, 0], [1, 0.1], [1, 0.2], [0, 1]])
    getattr(java.gpu.upsert(rows, name, java.strings("id")), "await")()
    corpus = batch.from_path(f"gpu.sys.{name}")._j_table

    knn = java.api.Knn.top(1).match("asker", "tenant").where("id <> 1").columns(java.strings("tenant"))
    queries = java.table(asker=["a", "b", None], vector=[[1.0, 0]] * 3)
    result = java.result(java.gpu.knn(queries, corpus, knn))

    assert result.select(["neighbor", "neighbor_rank", "tenant"]).to_pydict() == {
        "neighbor": [0, 2, None],
        "neighbor_rank": [1, 1, None],
        "tenant": ["a", "b", None],
    }


def test_streams_from_one_persisted_table_to_another(batch, tmp_path):
    java, source, target = Java(batch), fresh("names"), fresh("vectors")
    trained = trainer.train(families(2, 4)[0], TrainingConfig(dim=8, epochs=1), torch.device("cpu"))
    model_files.save(trained, tmp_path)
    names = trained.entity_names.names.to_pylist()
    table = gpu.persist(gpu.from_arrow(batch, pa.table({"name": names})), source)
    settings = Bridge.of(batch).java.configuration()
    environments = java.jvm.org.apache.flink.streaming.api.environment.StreamExecutionEnvironment
    env = environments.getExecutionEnvironment(settings)
    streams = java.api.GpuStreams

    rows = streams.persisted(env, source, java.jvm.org.flinkgpu.planning.TableBridge.rowType(table._j_table))
    streams.persist(streams.predict(rows, str(tmp_path), "vector", java.strings("name")), target)
    env.execute()

    result = gpu.to_arrow(gpu.persisted(batch, target))
    assert result["name"].to_pylist() == names
    assert np.array_equal(matrix_of(result["vector"]), trained.entities_ED)


def test_mistakes_are_explained(batch):
    java = Java(batch)
    table, integer = java.table(vector=[[1.0]], score=["a"]), java.types.INT()
    with pytest.raises(UsageError, match=r"no column 'w'. Its columns are \[id, vector, score\]"):
        java.gpu.mapBatches(table, java.function("failing", "w").output("y", integer))
    with pytest.raises(UsageError, match="needs both inputs"):
        java.gpu.mapBatches(table, java.function("failing", "id"))
    with pytest.raises(UsageError, match="'score' is STRING, but vectors"):
        java.gpu.matmul(table, "score", java.weights(np.ones((1, 1))), "y")
    with pytest.raises(UsageError, match="Pass the corpus through persist"):
        java.gpu.knn(table, table, java.api.Knn.top(1))
    with pytest.raises(FunctionError, match="no such weight"):
        java.gpu.persist(java.gpu.mapBatches(table, java.function("failing", "id").output("y", integer)), "x")

import numpy as np
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

import flink_gpu as gpu
from flink_gpu.operators.bridge import Bridge

pytestmark = pytest.mark.flink

POINTS = np.random.default_rng(0).standard_normal((600, 16)).astype(np.float32)


def vectors(t_env, rows, kind=pa.float32(), **columns):  # noqa: B008
    return gpu.from_arrow(t_env, pa.table({"vector": pa.array(rows, pa.list_(kind)), **columns}))


def test_matmul_keeps_precision_after_user_code_switches_tf32_on(t_env, device):
    def switch(vector, precision):
        torch.set_float32_matmul_precision(precision)
        return vector

    def switched(table, precision):
        options = {"constants": {"precision": precision}, "library": "torch", "device": device}
        return gpu.map_batches(
            table, switch, inputs=["vector"], outputs={"vector": "ARRAY<FLOAT>"}, **options
        )

    table = switched(gpu.from_numpy(t_env, np.full((512, 512), 1024.5)), "medium")
    product = gpu.linalg.matmul(table, "vector", np.eye(512), output="vector", device=device)
    assert (gpu.to_numpy(switched(product, "highest")) == 1024.5).all()


def test_matmul_of_sql_rows_with_nulls_and_other_types(t_env, device):
    table = t_env.sql_query(
        "SELECT * FROM (VALUES (1, ARRAY[1, 2]), (2, CAST(NULL AS ARRAY<INT>))) AS t(id, v)"
    )
    table = gpu.linalg.matmul(table, "v", [[0.1, 1], [0, 1]], device=device)
    table = gpu.linalg.matmul(table, "projected", torch.tensor([10, 0]), output="first", device=device)
    assert gpu.to_arrow(table).sort_by("id").to_pylist() == [
        {"id": 1, "v": [1, 2], "projected": [0.1, 3.0], "first": 1.0},
        {"id": 2, "v": None, "projected": None, "first": None},
    ]
    with pytest.raises(gpu.DataError, match="vectors of 16 values, but the weights have 3 rows"):
        gpu.to_arrow(gpu.linalg.matmul(gpu.from_numpy(t_env, POINTS), "vector", np.eye(3), device=device))


@pytest.mark.parametrize("accelerator", ["real", "simulated"])
def test_knn_streams_a_corpus_larger_than_the_caches(make_env, device, accelerator):
    config = {
        "gpu.persist.block-size": "4kb",
        "gpu.cache.device-limit": "10kb",
        "gpu.cache.host-limit": "10kb",
    }
    if accelerator == "simulated":
        if device == "cuda":
            pytest.skip("the real GPU has its own case")
        config, device = (
            config | {"gpu.testing.simulated-gpus": 1, "gpu.testing.oom-probability": 0.3},
            "cuda",
        )
    t_env = make_env(config=config)
    corpus = vectors(t_env, list(POINTS), name=[f"p{row}" for row in range(600)])
    found = gpu.linalg.knn(
        gpu.from_numpy(t_env, POINTS[:40] + 0.5), corpus, 3, "l2", corpus_id="name", device=device
    )
    found = gpu.to_arrow(found).sort_by([("id", "ascending"), ("neighbor_rank", "ascending")])
    distances = cdist(POINTS[:40] + 0.5, POINTS)
    assert found.column_names == ["id", "vector", "neighbor", "score", "neighbor_rank"]
    assert found["neighbor"].to_pylist() == [f"p{row}" for row in distances.argsort()[:, :3].ravel()]
    assert_allclose(found["score"], np.sort(distances)[:, :3].ravel())
    assert Bridge.of(t_env).last_report["cacheMisses"] > 5


def test_knn_between_sql_tables_keeps_queries_that_find_nothing(t_env, device):
    corpus = t_env.sql_query(
        "SELECT * FROM (VALUES (7, ARRAY[1.0, 0.0], 1), (8, ARRAY[0.0, 2.0], 2)) AS t(id, v, x)"
    )
    queries = vectors(t_env, [None, [0, 3], [np.nan, 1]], query=[0, 1, 2])
    found = gpu.linalg.knn(queries, corpus, k=5, corpus_vector="v", device=device)
    rows = gpu.to_arrow(found.select(found.query, found.neighbor, found.score, found.neighbor_rank))
    rows = rows.sort_by([("query", "ascending"), ("neighbor_rank", "ascending")]).to_pylist()
    assert [tuple(row.values()) for row in rows] == [
        (0, None, None, None),
        (1, 8, 1.0, 1),
        (1, 7, 0.0, 2),
        (2, None, None, None),
    ]


def test_knn_of_a_stream(make_env):
    t_env = make_env(streaming=True)
    queries = t_env.sql_query("SELECT * FROM (VALUES (ARRAY[0.1, 0.9])) AS t(vector)")
    found = gpu.linalg.knn(queries, gpu.from_numpy(t_env, np.eye(2)), k=1)
    with found.select(found.neighbor).execute().collect() as rows:
        assert [row[0] for row in rows] == [1]


def test_kmeans_matches_scikit_learn_and_labels_rows(t_env, device):
    expected = KMeans(4, init=POINTS[:4], n_init=1, tol=0).fit(POINTS)
    model = gpu.linalg.kmeans(
        gpu.from_numpy(t_env, POINTS), 4, init=POINTS[:4], tolerance=1e-12, device=device
    )
    assert_allclose(model.centers, expected.cluster_centers_, atol=1e-5)
    assert model.inertia == pytest.approx(expected.inertia_, rel=1e-5)
    labels = gpu.to_arrow(model.predict(vectors(t_env, [*POINTS, None, [np.nan] * 16]), device=device))[
        "cluster"
    ]
    assert_array_equal(labels[:600], expected.labels_)
    assert labels[600:].null_count == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: gpu.linalg.matmul(table, "v", np.eye(2)), "no column 'v'"),
        (lambda table: gpu.linalg.matmul(table, "id", np.eye(2)), "needs arrays of numbers"),
        (lambda table: gpu.linalg.matmul(table, "vector", np.eye(2) * 1j), "real numbers"),
        (lambda table: gpu.linalg.matmul(table, "vector", 2), "a matrix or a vector"),
        (lambda table: gpu.linalg.knn(table, table, k=0), "k must be"),
        (lambda table: gpu.linalg.knn(table, table, metric="l1"), "Unknown metric"),
        (lambda table: gpu.linalg.knn(table, table, corpus_id="key"), "Pass corpus_id="),
        (lambda table: gpu.linalg.knn(gpu.linalg.knn(table, table), table), "already have a column"),
        (lambda table: gpu.linalg.knn(POINTS, table), "Table is needed"),
        (lambda table: gpu.linalg.kmeans(table, 2, iterations=3, tolerance=0.1), "not both"),
        (lambda table: gpu.linalg.kmeans(table, 2, init=POINTS[:3]), "init must be 2 rows"),
    ],
)
def test_bad_arguments_are_refused_before_any_job(t_env, call, message):
    with pytest.raises(gpu.UsageError, match=message):
        call(gpu.from_numpy(t_env, POINTS[:3]))

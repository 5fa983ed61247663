"""Each algorithm gives the same results from Python, from SQL and from Java."""

import re
import runpy
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
from pyflink.java_gateway import get_gateway
from pyflink.table import Table
from pyflink.util.java_utils import to_jarray

import flink_gpu as gpu
from flink_gpu.compute.recommend.metrics import figures_of
from flink_gpu.operators.bridge import Bridge
from tests.embeddings.reference import families
from tests.sql.helpers import fresh, matrix_of, model, query, random_rows, vectors

pytestmark = pytest.mark.flink

ROOT = Path(__file__).parents[2]
POINTS = random_rows(120, 5) + 6 * np.eye(5, dtype=np.float32)[np.arange(120) % 3]
SPARSE = scipy.sparse.random_array((60, 8), density=0.4, format="csr", rng=0)
RANDOM = np.random.default_rng(1)
EDGES = {"head": RANDOM.integers(0, 30, 45), "tail": RANDOM.integers(0, 30, 45), "weight": RANDOM.random(45)}


class Fronts:
    """Runs an algorithm from SQL and from Java. Java's input is not persisted."""

    def __init__(self, t_env, folder, predicting_env=None):
        self.predicting_env = predicting_env
        self.t_env, self.folder, self.jvm = t_env, folder, get_gateway().jvm
        self.gpu = self.jvm.org.flinkgpu.api.Gpu.on(t_env._j_tenv)

    def table(self, rows):
        name = fresh("input")
        table = gpu.persist(gpu.from_arrow(self.t_env, pa.table(rows)), name)
        table._name = name
        return table

    def call(self, algorithm, *arguments):
        texts = ", ".join("'{}'".format(str(argument).replace("'", "''")) for argument in arguments)
        figures = defaultdict(list)
        with self.t_env.execute_sql(f"CALL gpu.sys.{algorithm}({texts})").collect() as rows:
            for figure, place, amount in rows:
                assert (place or 0) == len(figures[figure])
                figures[figure].append(amount)
        return figures

    def both(self, algorithm, table, output=None, **settings):
        """Each front's output and figures. Java's result is kept as `last`."""
        is_table = algorithm in ("pagerank", "connected_components", "shortest_paths", "bfs", "svd")
        outputs = [
            output or (fresh("result") if is_table else str(self.folder / fresh("model"))) for _ in "ab"
        ]
        texts = [text for name, value in settings.items() for text in self._texts(name, value)]
        yield outputs[0], self.call(algorithm, table._name, outputs[0], *texts)

        name = {"kmeans": "KMeans", "pagerank": "PageRank"}.get(algorithm, camel(f"_{algorithm}"))
        typed = getattr(self.jvm.org.flinkgpu.api.Algorithms, name)
        has_required = algorithm != "evaluate_recommender" and settings.keys() & {"k", "source", "label"}
        typed = typed if has_required else typed()
        for name, value in settings.items():
            typed = getattr(typed, camel(name))(self._java(value))
        self.last = getattr(self.gpu, camel(algorithm))(table._j_table, outputs[1], typed)
        yield outputs[1], {name: list(self.last.series(name)) for name in self.last.names()}

    def predicted(self, table):
        return gpu.to_arrow(Table(self.last.predict(table._j_table, "found"), self.t_env)).sort_by("id")[
            "found"
        ]

    def served(self, folder, table, inputs, output):
        t_env, columns = self.predicting_env, ", ".join(re.findall(r"(\w+) [A-Z]", inputs))
        name = model(t_env, inputs, output, trained=folder)
        source = f"ML_PREDICT(TABLE gpu.sys.{table._name}, MODEL {name}, DESCRIPTOR({columns}))"
        return query(t_env, f"SELECT * FROM {source}")[output.split()[0]]

    def _texts(self, name, value):
        if not isinstance(value, list):
            return [f"{name}={value._name if isinstance(value, Table) else value}"]
        if name in ("hidden", "categorical", "matrix"):
            return [f"{name}={', '.join(map(str, value))}"]
        return [
            text
            for each in value
            for text in self._texts(name, ",".join(each) if name in ("crosses", "history") else each)
        ]

    def _java(self, value):
        if not isinstance(value, list):
            return value._j_table if isinstance(value, Table) else value
        if isinstance(value[0], list):
            groups = get_gateway().new_array(self.jvm.String, len(value), 0)
            for place, group in enumerate(value):
                groups[place] = self._java(group)
            return groups
        if isinstance(value[0], np.int64):
            return to_jarray(self.jvm.long, [int(each) for each in value])
        tables = self.jvm.org.apache.flink.table.api.Table
        kind = {str: self.jvm.String, int: self.jvm.int}.get(type(value[0]), tables)
        return to_jarray(kind, [self._java(each) for each in value])


def camel(name):
    return re.sub(r"_(\w)", lambda found: found[1].upper(), name)


@pytest.fixture
def fronts(batch, tmp_path, predicting_env):
    return Fronts(batch, tmp_path, predicting_env)


def sparse_rows(matrix):
    return {
        name: pa.ListArray.from_arrays(matrix.indptr, values)
        for name, values in {"indices": matrix.indices, "entries": matrix.data}.items()
    }


def test_the_jar_knows_the_algorithms_as_python_declares_them():
    for path, text in runpy.run_path(str(ROOT / "java-bridge" / "declare.py"))["files"]().items():
        assert path.read_text() == text, "Run make declarations."


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("pagerank", {"damping": 0.7, "sources": list(EDGES["head"][:2]), "weight": "weight"}),
        ("connected_components", {}),
        ("shortest_paths", {"source": list(EDGES["head"][:1]), "directed": False, "max_distance": 1.5}),
        ("bfs", {"source": ["n 1, 'x'"]}),
    ],
)
def test_graph_analytics(fronts, algorithm, settings):
    edges = EDGES
    if algorithm == "bfs":
        edges = {end: [f"n {id_}, 'x'" for id_ in EDGES[end]] for end in ("head", "tail")}
    if algorithm == "connected_components":
        settings = {"nodes": fronts.table({"node": [100, 101]})}
    table = fronts.table(edges)
    expected = gpu.to_arrow(getattr(gpu.graph, algorithm)(table, **settings))

    for name, figures in fronts.both(algorithm, table, **settings):
        assert gpu.to_arrow(gpu.persisted(fronts.t_env, name)) == expected
        assert figures == {"nodes": [len(expected)]}
    assert gpu.to_arrow(Table(fronts.last.table(), fronts.t_env)).sort_by("node")["node"] == expected["node"]


def test_kmeans(fronts, tmp_path):
    table = fronts.table({"id": np.arange(120), "point": vectors(POINTS)})
    expected = gpu.linalg.kmeans(table, 3, vector="point", seed=4)
    expected.save(tmp_path / "python")

    for folder, figures in fronts.both("kmeans", table, k=3, vector="point", seed=4):
        np.testing.assert_allclose(gpu.linalg.load(folder).centers, expected.centers, rtol=1e-6)
        assert figures["sizes"] == [40] * 3 and figures["inertia"] == pytest.approx([expected.inertia])

    nearest = ((POINTS[:, None] - expected.centers) ** 2).sum(axis=2).argmin(axis=1).tolist()
    assert fronts.predicted(table).to_pylist() == nearest
    with_null = fronts.table({"id": np.arange(120), "v": vectors(POINTS, null_at=[0])})
    served = fronts.served(tmp_path / "python", with_null, "v ARRAY<FLOAT>", "cluster INT")
    assert served.to_pylist() == [None, *nearest[1:]]


def test_pca(fronts, tmp_path):
    table = fronts.table({"id": np.arange(120), "vector": vectors(POINTS)})
    expected = gpu.linalg.Matrix.from_rows(table).pca(2)
    expected.save(tmp_path / "python")

    for folder, figures in fronts.both("pca", table, k=2):
        np.testing.assert_allclose(gpu.linalg.load(folder).components, expected.components, atol=1e-6)
        np.testing.assert_allclose(
            figures["explained_variance"], np.linalg.eigvalsh(np.cov(POINTS.T))[:2:-1], 1e-5
        )

    coordinates = (POINTS - POINTS.mean(axis=0)) @ expected.components.T
    np.testing.assert_allclose(matrix_of(fronts.predicted(table)), coordinates, atol=1e-5)
    served = fronts.served(tmp_path / "python", table, "vector ARRAY<FLOAT>", "y ARRAY<FLOAT>")
    np.testing.assert_allclose(matrix_of(served), coordinates, atol=1e-5)


def test_svd_of_entries(fronts):
    entries, right = SPARSE.tocoo(), fresh("v")
    table = fronts.table({"r": entries.row, "c": entries.col, "x": entries.data})
    u, s, vt = gpu.linalg.Matrix.from_entries(table, "r", "c", "x").svd(3)

    for name, figures in fronts.both("svd", table, k=3, matrix=["r", "c", "x"], v=right):
        np.testing.assert_allclose(figures["singular_values"], s)
        for found, expected in ((name, u.to_numpy()), (right, vt.T)):
            rows = gpu.to_numpy(gpu.persisted(fronts.t_env, found), order_by="id")
            np.testing.assert_allclose(rows, expected, atol=1e-9)
    np.testing.assert_allclose(s, np.linalg.svd(SPARSE.toarray())[1][:3])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_least_squares(fronts, is_sparse):
    dense, b = SPARSE.toarray(), random_rows(60, 2, dtype=np.float64)
    b = b if is_sparse else b[:, 0]
    rows = sparse_rows(SPARSE) if is_sparse else {"vector": vectors(dense)}
    table = fronts.table({"id": np.arange(60), **rows, "y": vectors(b)})
    matrix = gpu.linalg.Matrix.from_sparse_rows(table) if is_sparse else gpu.linalg.Matrix.from_rows(table)
    expected = matrix.lstsq(b, ridge=0.5)

    for folder, figures in fronts.both("lstsq", table, target="y", ridge=0.5):
        np.testing.assert_allclose(gpu.linalg.load(folder), expected, atol=1e-10)
        np.testing.assert_allclose(figures["coefficients"], expected.ravel(), atol=1e-10)
    x = np.linalg.solve(dense.T @ dense + 0.5 * np.eye(8), dense.T @ b)
    np.testing.assert_allclose(matrix_of(fronts.predicted(table)), dense @ x, atol=1e-9)


def test_als(fronts):
    items, rows = fresh("items"), np.arange(200)
    table = fronts.table({"id": rows, "who": rows % 17, "item": (rows % 13).astype(str), "rating": rows % 5})
    expected = gpu.recommend.als(table, 4, user="who", iterations=3)
    scores = gpu.to_numpy(expected.predict(table), "score", order_by="id")

    for folder, figures in fronts.both("als", table, rank=4, user="who", iterations=3, items=items):
        assert figures == {"users": [17], "items": [13], "ratings": [200], "mean": [expected.mean]}
        assert gpu.to_arrow(gpu.persisted(fronts.t_env, items)) == gpu.to_arrow(expected.items)
        served = fronts.served(folder, table, "who BIGINT, item STRING", "score FLOAT")
        np.testing.assert_allclose(served, scores, atol=1e-6)
    np.testing.assert_allclose(fronts.predicted(table), scores, atol=1e-6)


@pytest.mark.parametrize("workers", [1, 2])
def test_embeddings(fronts, workers):
    train, test = (fronts.table(edges.append_column("id", [np.arange(len(edges))])) for edges in families())
    settings, entities = {"dim": 8, "epochs": 3, "validation": test, "workers": workers}, fresh("entities")
    expected = gpu.embeddings.train(train, "distmult", **settings)
    names, matrix = expected.to_numpy()

    for folder, figures in fronts.both(
        "train_embeddings", train, model="distmult", entities=entities, **settings
    ):
        assert figures["validation_mrr"] == pytest.approx([epoch.mrr for epoch in expected.history])
        np.testing.assert_allclose(gpu.embeddings.load(folder).to_numpy()[1], matrix, atol=1e-6)
        stored = gpu.to_arrow(gpu.persisted(fronts.t_env, entities))
        assert stored["id"].to_pylist() == names
        np.testing.assert_allclose(matrix_of(stored["vector"]), matrix, atol=1e-6)
    if workers == 1:
        scores = gpu.to_numpy(expected.score(test), "score", order_by="id")
        np.testing.assert_allclose(fronts.predicted(test), scores, atol=1e-5)
        metrics = {name: [value] for name, value in expected.evaluate(test, [train]).figures().items()}
        for _, figures in fronts.both("evaluate_embeddings", test, folder, known=[train]):
            assert figures == metrics


def test_recommender(fronts):
    rows = np.arange(600)
    columns = {"id": rows, "who": rows % 7, "the, item": (rows % 5).astype(str), "price": rows % 11 / 2}
    table = fronts.table(columns | {"stars": np.where((rows % 7 + rows % 5) % 2, 5, 1)})
    settings = {"dense": ["price"], "positive": 5, "hidden": [8, 4], "epochs": 2, "shard_rows": 4}
    table_of = {"validation": table, "categorical": ["who"], "crosses": [["who", "price"]]}
    expected = gpu.recommend.train(table, "stars", **settings, **table_of)
    scores = gpu.to_numpy(expected.predict(table), "score", order_by="id")

    for folder, figures in fronts.both("train_recommender", table, label="stars", **settings, **table_of):
        assert figures["loss"] == pytest.approx([epoch.loss for epoch in expected.history])
        served = fronts.served(folder, table, "who BIGINT, price DOUBLE", "score FLOAT")
        np.testing.assert_allclose(served, scores, atol=1e-6)
    np.testing.assert_allclose(fronts.predicted(table), scores, atol=1e-6)
    metrics = {name: pytest.approx([value]) for name, value in figures_of(expected.evaluate(table)).items()}
    for _, figures in fronts.both("evaluate_recommender", table, folder):
        assert figures == metrics

    fronts.call(
        "train_recommender", table._name, folder, "label=stars", "positive=5", "categorical=`the, item`, who"
    )
    assert gpu.recommend.load(folder).features.columns == ["the, item", "who"]


def test_several_labels_with_a_history_and_two_towers(fronts):
    rows = np.arange(400)
    columns = {"id": rows, "who": rows % 7, "item": rows % 5, "recent": [[row % 3] for row in rows]}
    table = fronts.table(columns | {"liked": rows % 2, "seconds": rows % 5 * 1.5, "worth": rows % 3})
    settings = {"regression": ["seconds"], "weight": "worth", "hidden": [4], "epochs": 1}
    history = gpu.recommend.History("recent", "item")
    expected = gpu.recommend.train(table, ["liked", "seconds"], categorical=["item", history], **settings)
    named = {"label": "liked, seconds", "categorical": ["item"], "history": [["recent", "item"]]}
    for folder, figures in fronts.both("train_recommender", table, **named, **settings):
        assert figures["loss"] == pytest.approx([expected.history[0].loss])
        outputs = {"a": "FLOAT", "b": "DOUBLE"}
        served = gpu.predict(table, folder, inputs=["recent", "item"], outputs=outputs, version_column="v")
        np.testing.assert_allclose(
            gpu.to_numpy(served, "b", order_by="id"),
            gpu.to_numpy(expected.predict(table), "score_seconds", order_by="id"),
            atol=1e-5,
        )
    for _, figures in fronts.both("evaluate_recommender", table, folder, by="who", k=3):
        assert figures["ndcg_liked"] == pytest.approx([expected.evaluate(table, by="who", k=3)["liked"].ndcg])

    settings = {"user": ["who"], "item": ["item"], "dim": 4, "epochs": 1}
    towers = gpu.recommend.two_tower(table, **settings)
    for folder, _ in fronts.both("two_tower", table, **settings):
        for side, column in ((towers.user_vectors, "who"), (towers.item_vectors, "item")):
            served = fronts.served(folder, table, f"{column} BIGINT", "v ARRAY<FLOAT>")
            np.testing.assert_allclose(
                served.to_pylist(), gpu.to_numpy(side(table), "vector", order_by="id"), atol=1e-5
            )


def test_a_node_classifier_is_served_too(fronts):
    folder = ROOT / "tests" / "samples" / "classifier-v2"
    stored = gpu.embeddings.load(folder)
    nodes = [*gpu.to_arrow(stored.nodes(fronts.t_env))["id"].to_pylist(), "unknown", None]
    label = "STRING" if isinstance(stored.classes[0], str) else "BIGINT"
    table = fronts.table({"id": np.arange(len(nodes)), "node": nodes})
    served = fronts.served(folder, table, "node STRING", f"prediction {label}")
    assert served == stored.predict(pa.table({"id": nodes}))["prediction"]


def test_a_call_leaves_only_its_output_and_a_failed_one_leaves_that_as_it_was(make_env, tmp_path):
    fronts = Fronts(make_env(streaming=True, config={"gpu.persist.dir": tmp_path / "tables"}), tmp_path)
    table, store = fronts.table(EDGES), Bridge.of(fronts.t_env).store()
    list(fronts.both("pagerank", table, "ranks"))
    before = gpu.to_arrow(gpu.persisted(fronts.t_env, "ranks"))
    with pytest.raises(gpu.NumericalError):
        fronts.call("pagerank", table._name, "ranks", "max_iterations=1")
    assert gpu.to_arrow(gpu.persisted(fronts.t_env, "ranks")) == before
    assert sorted(store.names()) == [table._name, "ranks"]
    assert all("-" in generation for generation in store.generations.names())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["pagerank", "dampin=0.9"], gpu.UsageError, r"no setting 'dampin'.*damping.*help\('pagerank'\)"),
        (["pagerank", "0.9"], gpu.UsageError, "Write each as 'name=value'"),
        (["pagerank", "damping=high"], gpu.UsageError, "damping is 'high', but must be a number"),
        (["pagerank", "damping=0.5", "damping=0.6"], gpu.UsageError, "given twice"),
        (["pagerank", "workers=0"], gpu.UsageError, "workers must be a whole number of at least 1"),
        (["kmeans"], gpu.UsageError, "needs the setting k. The number of clusters"),
        (["kmeans", "k=1", "init="], gpu.UsageError, "must be rows of numbers"),
        (["bfs", "source=seven"], gpu.UsageError, "64-bit integers, but source holds 'seven'"),
        (["pca", "k=1"], gpu.UsageError, "hold the matrix, one to three, with matrix="),
        (["bfs", "source=1", "nodes=absent"], gpu.StorageError, "No table named 'absent'"),
    ],
)
def test_mistakes_are_explained(fronts, arguments, error, message):
    with pytest.raises(error, match=message):
        fronts.call(arguments[0], fronts.table(EDGES)._name, fronts.folder / "out", *arguments[1:])


def test_help_and_the_list_of_procedures(batch):
    def rows(statement):
        return {row[0]: tuple(row) for row in batch.execute_sql(statement).collect()}

    assert rows("SHOW PROCEDURES FROM gpu.sys").keys() == {"help", *rows("CALL gpu.sys.help()")}
    assert rows("CALL gpu.sys.help('pagerank')")["damping"][1:3] == ("a number", "0.85")


def test_python_calls_an_algorithm_by_its_name(t_env, tmp_path):
    links = gpu.from_arrow(t_env, pa.table({"head": [1, 2, 4], "tail": [2, 3, 3]}))
    lonely = gpu.from_arrow(t_env, pa.table({"node": [9]}))
    settings = {"damping": np.float32(0.5), "sources": 1, "nodes": lonely, "tolerance": None}
    assert gpu.call("pagerank", links.filter(links.head > 0), "called_ranks", **settings) == {"nodes": 5}
    expected = gpu.to_arrow(gpu.graph.pagerank(links, **settings))
    assert gpu.to_arrow(gpu.persisted(t_env, "called_ranks")).sort_by("node") == expected.sort_by("node")
    figures = gpu.call("train_embeddings", links, tmp_path, dim=4, epochs=2, validation=links, known=[links])
    assert figures["loss"] == [epoch.loss for epoch in gpu.embeddings.load(tmp_path).history]
    for name, wrong, message in [
        ("page_rank", {}, "There is no algorithm 'page_rank'"),
        ("pagerank", {"dampening": 1}, "has no setting 'dampening'"),
        ("pagerank", {"nodes": "lonely"}, "nodes cannot be"),
        ("pagerank", {"workers": "2"}, "workers cannot be"),
        ("pagerank", {"damping": float("nan")}, "damping"),
        ("pagerank", {"damping": print}, "cannot be <built-in"),
    ]:
        with pytest.raises(gpu.UsageError, match=message):
            gpu.call(name, links, "called_ranks", **wrong)


@pytest.mark.parametrize("init", [[[0.0, float("nan")]], np.array([[0, np.inf]], np.float32)])
def test_python_is_told_of_a_number_that_is_not_finite_inside_a_setting(t_env, tmp_path, init):
    with pytest.raises(gpu.UsageError, match="init takes only finite numbers"):
        gpu.call("kmeans", gpu.from_numpy(t_env, np.eye(2)), tmp_path / "model", k=1, init=init)

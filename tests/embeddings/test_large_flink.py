"""Preprocessing, splitting and partitioned training through real Flink jobs."""

import numpy as np
import pyarrow as pa
import pytest
from pyflink.table.expressions import col

import flink_gpu as gpu
from benchmarks.arrow_graphs import preprocess_arrow
from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.splitting import split_edges
from flink_gpu.embeddings import splitting
from tests.embeddings.reference import edge_table, families

pytestmark = pytest.mark.flink
EDGES = pa.concat_tables(families())
EDGES = EDGES.append_column("weight", pa.array(1.0 + np.arange(len(EDGES)) % 3))
NODES = pa.table({"id": ["alone", "f0m0"], "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32()))})
RATIOS = (8, 1, 1)
PARTS = split_edges(EDGES, RATIOS, seed=3)


@pytest.fixture(scope="module")
def graph(t_env, tmp_path_factory):
    edges, nodes = gpu.from_arrow(t_env, EDGES), gpu.from_arrow(t_env, NODES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitting, "_MOST_BYTES_ON_THE_CLIENT", 0)
        folder = tmp_path_factory.mktemp("graph")
        return gpu.embeddings.preprocess(edges, folder, split=RATIOS, seed=3, nodes=nodes, partitions=4)


def test_flink_splits_and_preprocesses_as_one_process_does(graph, tmp_path):
    expected = preprocess_arrow(PARTS[0], tmp_path, 4, validation=PARTS[1], test=PARTS[2], nodes=NODES)
    assert graph.stored.fingerprint == expected.fingerprint
    assert (graph.entities, graph.relations, list(graph.edges.values())) == (43, 2, [171, 25, 20])


def test_two_workers_train_a_model_that_stays_in_its_folder(t_env, graph, device, monkeypatch, capsys):
    monkeypatch.setattr(model_files, "LARGEST_IN_MEMORY", 0)
    graph = gpu.embeddings.load_graph(t_env, graph.folder)
    model = gpu.embeddings.train(graph, dim=16, epochs=10, workers=2, device=device, progress=True)
    assert "Placement: device, with 2 of 4 partitions in the buffer on each of 2" in capsys.readouterr().err
    metrics = model.evaluate(graph, device=device)
    assert metrics.mrr > 0.4 and metrics.mrr == pytest.approx(model.evaluate(PARTS[2], PARTS[:2]).mrr)
    entities, (names, vectors) = gpu.to_arrow(model.entities(t_env)).sort_by("id"), model.to_numpy()
    assert entities["id"].to_pylist() == sorted(names) and "alone" in names
    np.testing.assert_array_equal(entities["vector"].to_pylist(), vectors[np.argsort(names)])


def test_a_graph_over_its_budget_is_partitioned_and_swapped(t_env, tmp_path):
    ids = np.arange(2000) * 62_449 + 101
    ring = gpu.from_arrow(t_env, pa.table({"head": ids, "tail": np.roll(ids, 1)}))
    settings = {"dim": 256, "epochs": 1, "batch_size": 20, "negatives": 8, "device": "cpu"}
    model = gpu.embeddings.train(ring, memory_budget="2 mb", output=tmp_path, **settings)
    assert model.run["placement"] == "disk" and model.history[0].swaps > model.config.partitions > 8
    assert sorted(map(int, gpu.embeddings.load(tmp_path).to_numpy()[0])) == ids.tolist()


def test_two_ranks_write_the_same_graph_and_leave_it_whole_when_one_fails(
    t_env, graph, tmp_path, monkeypatch
):
    monkeypatch.setattr("flink_gpu.embeddings.preprocessing._ROWS_PER_RANK", 1)
    edges, valid, test, nodes = (gpu.from_arrow(t_env, table) for table in (*PARTS, NODES))
    shared = gpu.embeddings.preprocess(
        edges, tmp_path, validation=valid, test=test, nodes=nodes, partitions=4
    )
    files = set(tmp_path.iterdir())
    assert shared.stored.fingerprint == graph.stored.fingerprint
    twice = gpu.from_arrow(t_env, pa.table({"id": ["a", "a"], "vector": [[1.0], [2.0]]}))
    with pytest.raises(gpu.DataError, match="more than once"):
        gpu.embeddings.preprocess(edges, tmp_path, nodes=twice, partitions=4)
    assert set(tmp_path.iterdir()) == files


def test_an_enormous_name_is_a_clear_error(t_env, tmp_path):
    edges = gpu.from_arrow(t_env, edge_table([("a", "r", "b" * 1_100_000)]))
    with pytest.raises(gpu.DataError, match=r"begins 'bbb.* has 1,100,000 bytes"):
        gpu.embeddings.preprocess(edges, tmp_path)


def test_faults_that_need_no_job(t_env, graph, tmp_path):
    edges, train, preprocess = gpu.from_arrow(t_env, EDGES), gpu.embeddings.train, gpu.embeddings.preprocess
    for call, message in [
        (lambda: train(graph, validation=edges), "holds its own splits"),
        (lambda: train(graph, partitions=8), "has 4 partitions"),
        (lambda: train(edges, memory_budget="plenty"), "a size such as"),
        (lambda: train(edges, device_budget="1 gb", device="cpu"), "Use memory_budget"),
        (lambda: preprocess(edges, tmp_path, split=RATIOS, test=edges), "Leave out either"),
        (lambda: preprocess(edges, tmp_path, partitions=2000), "from 1 to 1,024"),
        (lambda: preprocess(edges, tmp_path, nodes=edges), "has no column 'id'"),
    ]:
        with pytest.raises(gpu.UsageError, match=message):
            call()


def test_a_table_that_ends_is_preprocessed_in_streaming_mode_too(make_env, t_env, tmp_path):
    streamed, batched = (
        gpu.embeddings.preprocess(gpu.from_arrow(env, EDGES).filter(col("head") != ""), tmp_path / name)
        for name, env in (("streamed", make_env(streaming=True)), ("batched", t_env))
    )
    assert streamed.stored.fingerprint == batched.stored.fingerprint

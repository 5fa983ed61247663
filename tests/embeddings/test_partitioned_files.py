"""Preprocessed graphs, and models that stay in their folders."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks.arrow_graphs import preprocess_arrow
from flink_gpu.compute.embeddings import evaluation, judging, keys, known_answers, model_files, report
from flink_gpu.compute.embeddings import mapped_model as stored_model
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.export import export
from flink_gpu.compute.embeddings.judging import evaluate
from flink_gpu.compute.embeddings.partitioned import preprocessing, spill, trainer
from flink_gpu.compute.embeddings.partitioned.graph import SPLITS, PartitionedGraph
from flink_gpu.compute.embeddings.predicting import predict
from flink_gpu.compute.embeddings.serving import EntityLookup, TripleScorer
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.errors import DataError, StorageError
from flink_gpu.storage import part_folders
from tests.embeddings.reference import edge_table, families
from tests.support.fuzzing import damaged_json, randoms, success_or_a_clear_error
from tests.support.ranks import run_ranks

SAMPLES = Path(__file__).parents[1] / "samples"
TRAIN, TEST = families()
STRANGERS = edge_table([("stranger", "kin", "f0m0"), ("f0m0", "new", "f0m1")])


def rows_of(*tables):
    return Counter(tuple(row.values()) for table in tables for row in table.to_pylist())


@pytest.fixture(scope="module", params=["complex", "transe"])
def models(request, tmp_path_factory):
    """One model, in its folder and in memory."""
    home = tmp_path_factory.mktemp("model")
    config = TrainingConfig(model=request.param, dim=8, epochs=3)
    trainer.train(
        preprocess_arrow(TRAIN, home / "graph", 20), config, torch.device("cpu"), TrainingRequest(output=home)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_files, "LARGEST_IN_MEMORY", 0)
        stored = model_files.open_model(home)
    assert isinstance(stored, stored_model.StoredEmbeddings) and 0 in stored.sizes
    return stored, model_files.load(home)


def test_keys_are_fixed_distinct_and_spread():
    assert keys.name_keys(["", "a", "a" * 20]).tolist() == [
        4486656173141650219,
        4054298950814908337,
        4143833571897057550,
    ]
    names = [*map(str, range(70_000)), "\0", "\0\0", "a" * 8 + "b" * 8, "b" * 8 + "a" * 8]
    found = keys.name_keys(names)
    assert len(set(found)) == len(names) and not set(found) & set(keys.name_keys(names, salt=1))
    assert np.array_equal(keys.name_keys(pa.array(range(70_000))[69_000:]), found[69_000:70_000])
    assert np.ptp(np.bincount(keys.partition_of(found, 7))) < 500


def test_a_graph_holds_every_edge_name_degree_and_feature(tmp_path, monkeypatch):
    monkeypatch.setattr(preprocessing, "EDGES_PER_FILE", 7)
    nodes = pa.table({"id": ["alone", "f0m0", "f0m1"], "vector": [[1.0, 2], [3, 4], None]})
    graph = preprocess_arrow(TRAIN, tmp_path, 5, test=pa.concat_tables([TEST, STRANGERS]), nodes=nodes)
    assert rows_of(*graph.named_edges("train")) == rows_of(TRAIN)
    assert rows_of(*graph.named_edges("test")) == rows_of(TEST) and graph.unseen["test"] == 2
    names = [name for p in range(5) for name in graph.names(p).to_pylist()]
    degrees = torch.cat([graph.entity_part(p)["degrees"] for p in range(5)]).tolist()
    ends = Counter(TRAIN["head"].to_pylist() + TRAIN["tail"].to_pylist())
    assert dict(zip(names, degrees, strict=True)) == {**ends, "alone": 0}
    assert graph.ids([*names, "nobody"]).tolist() == [*range(43), -1]
    features = torch.cat([graph.features(p) for p in range(5)])
    assert features[graph.ids(nodes["id"])].tolist() == [[1, 2], [3, 4], [0, 0]] and features.sum() == 10


def test_the_fingerprint_follows_the_edges_and_not_their_order(tmp_path):
    weighted = TRAIN.append_column("weight", pa.array([2.0] * len(TRAIN)))
    tables = [TRAIN, TRAIN[::-1], pa.concat_tables([TRAIN, TRAIN[:1]]), weighted]
    prints = [preprocess_arrow(table, tmp_path, 3).fingerprint for table in tables]
    assert prints[0] == prints[1] and len(set(prints)) == 3


@pytest.mark.parametrize(
    ("edges", "nodes", "message"),
    [
        (TRAIN[:0], None, "no edges"),
        (edge_table([("a", "r", "a")]), None, "only one entity"),
        (edge_table([("a", "r", "b"), ("a", "r", None)]), None, "'tail' is NULL"),
        (edge_table([("a", "r", "b")], weight=[0.0]), None, "0 in every edge"),
        (edge_table([("a", "r", "b")], weight=[-1.0]), None, "negative"),
        (TRAIN, {"id": ["a", "a"], "vector": [[1.0], [2.0]]}, "more than once"),
        (TRAIN, {"id": ["a", "b"], "vector": [[1.0], [2.0, 3.0]]}, "finite numbers"),
    ],
)
def test_bad_input_leaves_the_old_graph(tmp_path, edges, nodes, message):
    old, files = preprocess_arrow(TEST, tmp_path, 2), set(tmp_path.iterdir())
    with pytest.raises(DataError, match=message):
        preprocess_arrow(edges, tmp_path, 2, nodes=nodes and pa.table(nodes))
    assert set(tmp_path.iterdir()) == files and PartitionedGraph(tmp_path).fingerprint == old.fingerprint


def test_two_names_with_one_key_are_separated_by_another_salt(tmp_path, monkeypatch):
    name_keys = keys.name_keys
    monkeypatch.setattr(
        keys, "name_keys", lambda names, salt: name_keys(names, salt) % (2**63 - 1 if salt else 5)
    )
    graph = preprocess_arrow(TRAIN, tmp_path, 2)
    assert graph.salt == 1 and rows_of(*graph.named_edges("train")) == rows_of(TRAIN)


@pytest.mark.parametrize("size", [1, 3])
def test_ranks_with_little_memory_write_the_graph_of_one_process(tmp_path, monkeypatch, size):
    monkeypatch.setattr(preprocessing, "EDGES_PER_FILE", 50)
    edges = TRAIN.append_column("weight", pa.array(np.arange(len(TRAIN)) / 7))
    test = pa.concat_tables([TEST, STRANGERS])
    nodes = pa.table({"id": ["alone", "f0m0", "f0m1"], "vector": [[1.0, 2], [3, 4], None]})
    expected = preprocess_arrow(edges, tmp_path / "whole", 5, test=test, nodes=nodes)
    monkeypatch.setattr(spill, "PIECE_BYTES", 600)
    monkeypatch.setattr(spill, "_SAMPLE_EVERY", 3)

    def write(group):
        def share(table):
            return lambda: [table[start : start + 2] for start in range(2 * group.rank, len(table), 2 * size)]

        source = preprocessing.GraphSource(share(edges), [("test", share(test))], share(nodes), True, True)
        preprocessing.write_graph(group, tmp_path / "shared", source, lambda entities: entities // 8)

    run_ranks(size, write)
    files = [
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("whole", "shared")
    ]
    assert files[0] == files[1] and expected.unseen["test"] == 2


def test_a_graph_and_a_model_cannot_share_a_folder(tmp_path):
    preprocess_arrow(TRAIN, tmp_path, 2)
    with pytest.raises(StorageError, match="holds a preprocessed graph"):
        model_files.MODEL.at(tmp_path).prepare()


def test_a_stored_model_ranks_as_one_in_memory_does(models, device, monkeypatch):
    monkeypatch.setattr(known_answers, "_ANSWERS_IN_MEMORY", 20)
    monkeypatch.setattr(judging, "ELEMENTS_AT_ONCE", 8 * 20)
    monkeypatch.setitem(evaluation.TILES, device, (16, 1))
    stored, loaded = models
    test, stored = pa.concat_tables([TEST, STRANGERS]), stored.to(torch.device(device))
    found = evaluate(stored, test, [lambda: (TRAIN[:90], TRAIN[90:]), TRAIN])
    expected = evaluate(loaded, test, [TRAIN])
    assert found.figures() == pytest.approx(expected.figures()) and found.unseen == 2
    assert found.by_relation == expected.by_relation
    sampled = evaluate(stored, TEST[:9], [TRAIN], candidates=10)
    assert sampled.candidates == 10 and 1 <= sampled.mean_rank <= 11
    with pytest.raises(DataError, match="None of the 2 edges"):
        evaluate(stored, STRANGERS)


def test_a_stored_model_answers_as_one_in_memory_does(models):
    stored, loaded = models
    for question in [("f0m1", "kin", None), (None, "home", "house2"), ("f0m1", None, "f1m2")]:
        found, expected = (dict(predict(model, *question, 5, [TRAIN])) for model in models)
        assert list(found) == list(expected) and found == pytest.approx(expected, abs=1e-6)
    heads, tails = ["f0m0", "nobody", None, "f3m1"], ["f0m1", "f0m1", "f0m1", "house3"]
    torch.testing.assert_close(*(TripleScorer(m)(heads, ["kin"], tails) for m in models), equal_nan=True)
    torch.testing.assert_close(*(EntityLookup(m)(heads) for m in models), equal_nan=True)
    assert stored.score(["x"], ["kin"], ["y"]).isnan().all() and stored.vectors([]).shape == (0, 8)
    assert report.render(stored) == report.render(loaded)
    with pytest.raises(DataError, match="no entity 'nobody'"):
        predict(stored, "nobody", "kin", None, 1)


@pytest.mark.parametrize("format", ["npy", "tsv", "projector"])
def test_a_stored_model_is_saved_and_exported_shard_by_shard(models, tmp_path, format):
    model_files.save(models[0], tmp_path / "copy")
    models = models[0], model_files.load(tmp_path / "copy")
    found, expected = (export(model, tmp_path / str(at), format) for at, model in enumerate(models))
    assert [path.read_bytes() for path in found] == [path.read_bytes() for path in expected]


def read_graph(path):
    graph = PartitionedGraph(path)
    edges = [rows_of(*graph.named_edges(split)) for split in SPLITS]
    weights = sorted(
        w for bucket, _ in graph.pieces("train") for w in graph.bucket(bucket).weights_T.tolist()
    )
    return (
        edges,
        weights,
        torch.cat([graph.features(p) for p in range(graph.partitions)])[graph.ids(["a"])].tolist(),
    )


def read_model(path):
    model = model_files.open_model(path)
    report.render(model)
    return model.vectors(["a"]).tolist(), predict(model, "a", "r", None, 1)[0].id


def test_the_samples_of_version_1(monkeypatch):
    edges, weights, features = read_graph(SAMPLES / "embedding-graph-v1")
    assert [sorted(map("".join, split)) for split in edges] == [["arb", "brc", "csa"], ["arc"], []]
    assert (weights, features) == ([0.5, 1, 1.5], [[1, 2]])
    for largest in (0, 1 << 20):
        monkeypatch.setattr(model_files, "LARGEST_IN_MEMORY", largest)
        vectors, best = read_model(SAMPLES / "partitioned-embeddings-v1")
        assert vectors[0] == pytest.approx([0.1002, -0.1004], abs=1e-4) and best == "b"


@pytest.mark.parametrize(
    ("sample", "read"), [("embedding-graph-v1", read_graph), ("partitioned-embeddings-v1", read_model)]
)
def test_nonsense_under_a_right_checksum_is_a_clear_error(tmp_path, monkeypatch, sample, read):
    home = shutil.copytree(SAMPLES / sample, tmp_path / "copy")
    (manifest,) = home.glob("*.json")
    original = {key: value for key, value in json.loads(manifest.read_text()).items() if key != "sha256"}
    for random in randoms(100):
        monkeypatch.setattr(model_files, "LARGEST_IN_MEMORY", random.choice([0, 1 << 20]))
        record = damaged_json(original, random)
        manifest.write_text(json.dumps(record | {"sha256": part_folders.json_digest(record)}))
        with success_or_a_clear_error(record):
            read(home)

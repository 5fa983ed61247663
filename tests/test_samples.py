"""What a release has stored must open whole in every later one. A sample is never rewritten."""

import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import flink_gpu as gpu
from flink_gpu.compute.embeddings import model_files, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.table_rows import StoredRows
from tests.training.gangs import alone, samples

SAMPLES = Path(__file__).parent / "samples"
ROWS = [
    {
        "id": 1,
        "vector": [0.5, -2.0],
        "name": "é",
        "price": Decimal("1.25"),
        "day": date(2020, 2, 29),
        "at": datetime(2020, 1, 1, 12, tzinfo=UTC),
        "tags": [("a", 1)],
        "pair": {"left": True, "right": b"\0"},
    },
    dict.fromkeys(["vector", "name", "price", "day", "at", "tags", "pair"]) | {"id": 2},
]


def test_a_persisted_table_of_format_1(tmp_path):
    store = BlockStore(str(shutil.copytree(SAMPLES / "persisted-v1", tmp_path / "tables")))
    with store.resolve("a/sample") as manifest:
        assert StoredRows(manifest).to_arrow().to_pylist() == ROWS
    assert (manifest.level, len(manifest.blocks), manifest.schema["price"].text) == (
        "host",
        2,
        "DECIMAL(4, 2)",
    )


def test_a_persisted_table_of_format_2(tmp_path):
    """It began as the sample of format 1, got a key, had a row changed, and had rows added and deleted."""
    store = BlockStore(str(shutil.copytree(SAMPLES / "persisted-v2", tmp_path / "tables")))
    added = [dict.fromkeys(ROWS[0]) | {"id": id_, "name": str(id_)} for id_ in range(4, 20)]
    with store.resolve("a/sample") as manifest:
        assert StoredRows(manifest).to_arrow().to_pylist() == [ROWS[1], ROWS[0] | {"name": "new"}, *added]
    assert (manifest.key, manifest.level, store.names()) == (("id",), "host", ["a/sample"])


def test_a_training_checkpoint_of_format_1():
    first, second = (gpu.load_checkpoint(SAMPLES / "training-v1", rank) for rank in (0, 1))
    model = torch.nn.Linear(2, 1)
    model.load_state_dict(second["model"])
    assert (model.weight.tolist(), model.bias.tolist()) == ([[1, 2]], [3])
    assert (first["own"], second["own"]) == ({"rank": 0, 1: (b"x", None)}, {"rank": 1, 1: (b"x", None)})
    np.testing.assert_array_equal(first["array"], np.arange(3))


def test_embeddings_and_their_checkpoint_of_format_1(tmp_path):
    folder = shutil.copytree(SAMPLES / "embeddings-v1", tmp_path / "model")
    stored = model_files.load(folder)
    assert stored.entity_names.names.to_pylist() == ["a", "b", "c"]
    np.testing.assert_allclose(stored.entities_ED[0], [0.00054, 0.19964], atol=1e-5)
    resumed = train_embeddings(3, output=folder, resume=True)
    assert resumed.history[:2] == stored.history
    torch.testing.assert_close(resumed.entities_ED, train_embeddings(3).entities_ED, rtol=0, atol=1e-3)


def test_undirected_embeddings_of_format_1():
    model = gpu.embeddings.load(SAMPLES / "undirected-embeddings-v1")
    names, vectors = model.to_numpy()
    assert (names, model.config.directed, model.config.smoothing) == (list("abcde"), False, 1)
    np.testing.assert_allclose(vectors[0], [-0.00090406, 0.00030635], atol=1e-8)


def train_embeddings(epochs, **arguments):
    edges = pa.table({"head": list("abc"), "relation": list("rrs"), "tail": list("bca")})
    config = TrainingConfig(dim=2, epochs=epochs, fused=False)
    return trainer.train(edges, config, torch.device("cpu"), TrainingRequest(**arguments))


def remaining_ids(ctx):
    ctx.resume()
    return [row for _ in ctx.epochs(2) for batch in ctx.batches(2) for row in batch["id"].tolist()]


def test_a_training_position_of_format_1(tmp_path):
    folder = shutil.copytree(SAMPLES / "training-position-v1", tmp_path / "run")
    assert alone(remaining_ids, stored=samples(6), folder=folder) == [4, 5, 0, 1, 2, 3, 4, 5]


def test_a_training_position_of_format_2(tmp_path):
    """The loop left its second epoch by `break`, after one step."""
    folder = shutil.copytree(SAMPLES / "training-position-v2", tmp_path / "run")
    assert alone(remaining_ids, stored=samples(6), folder=folder) == [2, 3, 4, 5]


def test_the_models_of_linear_algebra_of_format_1():
    clusters, pca, x = (
        gpu.linalg.load(SAMPLES / f"{kind}-v1") for kind in ("kmeans", "pca", "least-squares")
    )
    assert (clusters.centers.tolist(), clusters.sizes.tolist()) == ([[0, 1], [4, 2]], [3, 5])
    assert (clusters.inertia, clusters.iterations, clusters.vector) == (1.5, 2, "point")
    np.testing.assert_allclose([*pca.components[0], *pca.mean], [0.6, 0.8, 1, 2])
    np.testing.assert_allclose([*pca.explained_variance, *pca.explained_variance_ratio], [2.25, 0.9])
    assert pca.components.dtype == np.float32 and x.tolist() == [2, -1]

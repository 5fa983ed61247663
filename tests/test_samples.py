"""What a release has stored must open whole in every later one. A sample is never rewritten."""

import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import torch

import flink_gpu as gpu
from flink_gpu.runtime.store import Store
from flink_gpu.runtime.stored import StoredRows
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
    store = Store(str(shutil.copytree(SAMPLES / "persisted-v1", tmp_path / "tables")))
    with store.resolve("a/sample") as lease:
        manifest = store.manifest(lease.generation)
        assert StoredRows(manifest).to_arrow().to_pylist() == ROWS
    assert (manifest.level, len(manifest.blocks), manifest.schema["price"].text) == (
        "host",
        2,
        "DECIMAL(4, 2)",
    )


def test_a_training_checkpoint_of_format_1():
    first, second = (gpu.load_checkpoint(SAMPLES / "training-v1", rank) for rank in (0, 1))
    model = torch.nn.Linear(2, 1)
    model.load_state_dict(second["model"])
    assert (model.weight.tolist(), model.bias.tolist()) == ([[1, 2]], [3])
    assert (first["own"], second["own"]) == ({"rank": 0, 1: (b"x", None)}, {"rank": 1, 1: (b"x", None)})
    np.testing.assert_array_equal(first["array"], np.arange(3))


def remaining_ids(ctx):
    ctx.resume()
    return [row for _ in ctx.epochs(2) for batch in ctx.batches(2) for row in batch["id"].tolist()]


def test_a_training_position_of_format_1(tmp_path):
    folder = shutil.copytree(SAMPLES / "training-position-v1", tmp_path / "run")
    assert alone(remaining_ids, stored=samples(6), folder=folder) == [4, 5, 0, 1, 2, 3, 4, 5]

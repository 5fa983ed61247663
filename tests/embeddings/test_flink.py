"""The public API, through real Flink jobs."""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import flink_gpu as gpu
from flink_gpu.compute.embeddings import trainer
from tests.embeddings.reference import edge_table, families, score

pytestmark = pytest.mark.flink
TRAIN, TEST = families()


@pytest.fixture(scope="module")
def edges(t_env, tmp_path_factory):
    path = tmp_path_factory.mktemp("edges") / "edges.tsv"
    path.write_text("".join("\t".join(row.values()) + "\n" for row in TRAIN.to_pylist()))
    return gpu.persist(gpu.read_edges(t_env, path))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, device):
    return tmp_path_factory.mktemp(device)


@pytest.fixture(scope="module")
def model(t_env, edges, folder, device):
    validation = gpu.from_arrow(t_env, TEST)
    return gpu.embeddings.train(edges, dim=16, epochs=10, validation=validation, output=folder, device=device)


def test_a_job_trains_what_the_trainer_does_and_stores_it(model, folder, device):
    local = trainer.train(TRAIN, model.config, torch.device(device), validation=TEST)
    names, vectors = gpu.embeddings.load(folder).to_numpy()
    assert names == local.entity_names.names.to_pylist() and len(model.history) == 10
    np.testing.assert_array_equal(vectors, model.to_numpy()[1])
    if device == "cpu":
        np.testing.assert_allclose(vectors, local.entities_ED, atol=1e-3)
    assert model.predict("f2m1", "home", k=1)[0].id == "house2"


def test_evaluation_in_a_job_equals_evaluation_on_the_client(t_env, model, edges, device):
    test = pa.concat_tables([TEST, edge_table([("stranger", "kin", "f0m0")])])
    metrics = model.evaluate(gpu.from_arrow(t_env, test), known=[edges], device=device)
    assert (metrics.edges, metrics.unseen) == (len(TEST), 1) and metrics.mrr > 0.4
    assert metrics.mrr == pytest.approx(model.evaluate(test, known=[TRAIN], device="cpu").mrr)


def test_entities_and_scores_are_tables(t_env, model, folder, device):
    entities = gpu.to_arrow(model.entities(t_env))
    assert entities.schema.types == [pa.string(), pa.list_(pa.float32())]
    vectors = {row["id"]: torch.tensor(row["vector"]) for row in entities.to_pylist()}
    asked = edge_table([("f0m0", "home", "house0"), ("f0m0", "home", "nowhere"), (None, "home", "house0")])
    known, unknown, null = gpu.to_arrow(model.score(gpu.from_arrow(t_env, asked), device=device))[
        "score"
    ].to_pylist()
    (path,) = (path for path in model.export(folder / "npy", "npy") if path.name == "relations.npy")
    home = torch.from_numpy(np.load(path)[0])
    assert known == pytest.approx(score("complex", vectors["f0m0"], home, vectors["house0"]).item(), rel=1e-4)
    assert math.isnan(unknown) and null is None


def test_a_module_trains_on_a_query_with_integer_ids_and_decimal_weights(t_env, capsys):
    class Shift(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = torch.nn.Parameter(torch.zeros(4))

        def forward(self, head, relation):
            return head + self.shift

    ring = t_env.sql_query(
        "SELECT * FROM (VALUES (1, 2, 0.5), (2, 3, 1.5), (3, 1, 1.0)) AS t(head, tail, weight)"
    )
    model = gpu.embeddings.train(ring, Shift(), dim=4, epochs=3, device="cpu", progress=True)
    assert {name for name, _ in model.predict(head=1)} == {"2", "3"}
    shown = capsys.readouterr().err
    assert "Device: cpu, because the CPU was requested" in shown and "epoch 3/3" in shown


def test_a_fault_on_the_worker_keeps_its_type_and_advice(edges):
    with pytest.raises(gpu.NumericalError, match="Lower learning_rate"):
        gpu.embeddings.train(edges, dim=16, optimizer="sgd", learning_rate=1e6)


def test_faults_that_need_no_job(t_env, edges):
    def table(**columns):
        return gpu.from_arrow(t_env, pa.table(columns))

    for arguments, keywords, message in [
        ([edges], {"workers": 2, "partitions": 3}, "at least 4 partitions"),
        ([edges], {"dims": 8}, "Did you mean 'dim'"),
        ([edges], {"output": Path("s3://bucket/model")}, "Pass the URI as a string"),
        ([edges], {"device": "tpu"}, "tpu"),
        ([edges], {"known": [edges]}, "Pass validation too"),
        ([TRAIN], {}, "from_arrow"),
        ([table(source=["a"], target=["b"])], {}, "has no column 'head'"),
        ([table(head=[1.5], tail=["b"])], {}, "CAST it to STRING"),
        ([table(head=["a"], tail=["b"], weight=["much"])], {}, "CAST it to DOUBLE"),
    ]:
        with pytest.raises(gpu.UsageError, match=message):
            gpu.embeddings.train(*arguments, **keywords)

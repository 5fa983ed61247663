import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
from sklearn.metrics import f1_score

import flink_gpu as gpu
from flink_gpu.compute.embeddings.gnn import applying, planning
from flink_gpu.compute.embeddings.gnn.config import ENCODERS
from flink_gpu.compute.embeddings.gnn.labels import split_labels
from flink_gpu.compute.embeddings.partitioned.placement import Budget
from tests.gnn import reference

EDGES, FEATURES, LABELS = reference.communities()
TRAIN, VALID, TEST = LABELS[:30], LABELS[30:60], LABELS[60:]
DISK = {"buffer_partitions": 2, "placement": "disk"}


def probabilities(classifier):
    return np.array(classifier.to_arrow().sort_by("id")["probabilities"].to_pylist())


def dense_probabilities(folder, edges, features):
    """From the stored weights alone, in the order of the ids."""
    manifest = json.loads((folder / "model.json").read_text())
    weights = safetensors.numpy.load_file(folder / manifest["files"]["encoder"]["name"])
    features = features.sort_by("id")
    row = {name: at for at, name in enumerate(features["id"].to_pylist())}
    matrix = reference.adjacency([(row[e["head"]], row[e["tail"]]) for e in edges.to_pylist()], len(row))
    inputs = np.array(features["vector"].to_pylist()) * weights["feature_scales"]
    shares = np.exp(reference.encode(manifest["config"]["encoder"], weights, matrix, inputs))
    return shares / shares.sum(1, keepdims=True)


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize(("partitions", "place"), [(1, {}), (4, DISK)])
def test_neighbours_decide_the_class_and_predictions_are_exact(
    lab, encoder, partitions, place, device, monkeypatch
):
    # No room, so inference reads one partition at a time.
    monkeypatch.setattr(planning, "_INFERENCE_SHARE", 1 << 60)
    graph, folder = lab.graph(EDGES, partitions, nodes=FEATURES), lab.folder()
    settings = {"encoder": encoder, "epochs": 12, "encoder_learning_rate": 0.03, "neighbors": 5, **place}
    classifier = lab.classify(graph, TRAIN, output=folder, device=device, **settings)
    assert classifier.evaluate(TEST).accuracy > 0.85
    assert any(epoch.swaps for epoch in classifier.history) == (partitions > 1)
    np.testing.assert_allclose(
        probabilities(classifier), dense_probabilities(folder, EDGES, FEATURES), atol=1e-5
    )


@pytest.mark.parametrize(("partitions", "place"), [(1, {}), (4, DISK)])
def test_nodes_without_features_learn_their_inputs(lab, partitions, place, device):
    classifier = lab.classify(lab.graph(EDGES, partitions), TRAIN, epochs=15, device=device, **place)
    assert classifier.config.embedding_dim == 64 and classifier.evaluate(TEST).accuracy > 0.9


def test_the_best_epoch_is_kept_and_patience_stops(lab):
    wrong = VALID.set_column(1, "label", LABELS["label"][31:61])
    classifier = lab.classify(lab.graph(EDGES, nodes=FEATURES), TRAIN, wrong, patience=3)
    kept = classifier.run["kept_epoch"]
    assert len(classifier.history) == kept + 3
    best = max(epoch.accuracy for epoch in classifier.history)
    assert classifier.evaluate(wrong).accuracy == classifier.history[kept - 1].accuracy == best


def test_a_killed_run_resumes_to_the_same_result(lab):
    def die(event):
        if event.get("epoch") == 3:
            raise KeyboardInterrupt

    graph, folder = lab.graph(EDGES, 4, nodes=FEATURES), lab.folder()
    settings = {"epochs": 4, "embedding_dim": 4, "batch_size": 8, "checkpoint_every": 2, **DISK}
    with pytest.raises(KeyboardInterrupt):
        lab.classify(graph, TRAIN, VALID, folder, emit=die, **settings)
    with pytest.raises(gpu.UsageError, match="unfinished run, at epoch 2"):
        lab.classify(graph, TRAIN, VALID, folder, **settings)
    with pytest.raises(gpu.UsageError, match=r"dropout was 0\.5 and is now 0\.1"):
        lab.classify(graph, TRAIN, VALID, folder, resume=True, dropout=0.1, **settings)
    with pytest.raises(gpu.DataError, match="have changed"):
        lab.classify(graph, TRAIN[1:], VALID, folder, resume=True, **settings)
    with pytest.raises(gpu.UsageError, match="another kind"):
        lab.link(graph, folder, resume=True)
    resumed = lab.classify(graph, TRAIN, VALID, folder, resume=True, **settings)
    whole, other = (lab.classify(graph, TRAIN, VALID, lab.folder(), seed=seed, **settings) for seed in (0, 1))
    assert [epoch.loss for epoch in resumed.history] == [epoch.loss for epoch in whole.history]
    assert (probabilities(resumed) == probabilities(whole)).all()
    assert (probabilities(resumed) != probabilities(other)).any()


def test_a_trained_encoder_runs_on_new_nodes_and_starts_another_run(lab):
    source, output = lab.folder(), lab.folder()
    first = lab.classify(lab.graph(EDGES, nodes=FEATURES), TRAIN, output=source, epochs=20)
    edges, features, labels = reference.communities(150, seed=1)
    graph = lab.graph(edges, 2, nodes=features)
    applying.apply(source, graph, torch.device("cpu"), output, Budget(1 << 30))
    applied = gpu.embeddings.load(output)
    assert applied.evaluate(labels[120:]).accuracy > 0.85
    np.testing.assert_allclose(
        probabilities(applied), dense_probabilities(source, edges, features), atol=1e-5
    )
    assert (
        lab.classify(graph, TRAIN, epochs=1, warm_start=source).history[0].loss < 0.8 * first.history[0].loss
    )
    with pytest.raises(gpu.UsageError, match="has hidden_dim=64"):
        lab.classify(graph, TRAIN, hidden_dim=8, warm_start=source)
    with pytest.raises(gpu.UsageError, match="other classes"):
        lab.classify(graph, TRAIN[:2], warm_start=source)
    with pytest.raises(gpu.DataError, match="trained on 6 features"):
        lab.classify(lab.graph(edges), TRAIN, warm_start=source)


def test_metrics_predictions_and_exports_agree(lab):
    classifier = lab.classify(lab.graph(EDGES, 2, nodes=FEATURES), TRAIN, epochs=1)
    truth = pa.table(
        {"id": [*TEST["id"].to_pylist(), "stranger"], "label": ["pink", *TEST["label"].to_pylist()]}
    )
    rows = classifier.predict(truth).to_pydict()
    assert rows["prediction"][-1] is rows["probability"][-1] is None
    labels, predicted = rows["label"][:-1], rows["prediction"][:-1]
    metrics = classifier.evaluate(truth)
    assert (metrics.nodes, metrics.unseen) == (60, 1)
    assert metrics.accuracy == np.mean(np.array(labels) == np.array(predicted))
    assert metrics.macro_f1 == pytest.approx(f1_score(labels, predicted, average="macro"))

    classifier.save(folder := lab.folder())
    nodes = gpu.embeddings.load(folder).to_arrow()
    assert nodes.select(["id", "prediction", "probability"]).equals(classifier.predict(nodes.select(["id"])))
    description, table = classifier.export(lab.folder())
    assert json.loads(description.read_text())["classes"] == classifier.classes == ["blue", "green", "red"]
    assert pq.read_table(table).to_pylist() == nodes.to_pylist()
    name, label, *numbers = classifier.export(lab.folder(), "tsv")[1].read_text().splitlines()[0].split("\t")
    first = nodes.to_pylist()[0]
    assert (name, label) == (first["id"], first["prediction"])
    assert np.float32(numbers).tolist() == [first["probability"], *first["probabilities"]]
    with pytest.raises(gpu.UsageError, match="parquet or tsv"):
        classifier.export(lab.folder(), "npy")


@pytest.mark.parametrize("encoder", ENCODERS)
def test_five_edges_in_eight_partitions_with_gaps_everywhere(lab, encoder):
    edges = pa.table({"head": [101, 101, 7, 8, 8], "tail": [124836179, 7, 124836179, 8, 9]})
    # 5 has no edge, 7 a NULL vector, and 8 and 9 none. 101's feature is huge.
    features = pa.table({"id": [101, 124836179, 5, 7], "vector": [[1e30, 0], [0, 1], [0, 1], None]})
    labels = pa.table({"id": [101, 124836179, 124836179, 9, 404], "label": [-3, 10**12, 10**12, None, -3]})
    graph = lab.graph(edges, 8, nodes=features)
    classifier = lab.classify(graph, labels, encoder=encoder, epochs=3, **DISK)
    assert classifier.classes == [-3, 10**12]
    assert (classifier.run["nodes_without_features"], classifier.run["unseen_labels"]) == (3, 1)
    assert sorted(classifier.to_arrow()["id"].to_pylist()) == ["101", "124836179", "5", "7", "8", "9"]
    np.testing.assert_allclose(probabilities(classifier).sum(1), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("labels", "validation", "message"),
    [
        ({"id": ["n0", "n1"], "label": ["a", "a"]}, None, "has the label 'a'"),
        ({"id": ["n0", "n0", "n1"], "label": ["a", "b", "b"]}, None, "both the labels 'a' and 'b'"),
        ({"id": ["0", "1"], "label": ["a", "b"]}, None, "None of the 2 ids in labels"),
        ({"id": ["n0", None], "label": ["a", "b"]}, None, "'id' of labels is NULL"),
        ({"id": ["n0"], "label": pa.array([None], pa.string())}, None, "no label in labels"),
        ({"id": ["n0"], "label": [0.5]}, None, "'label' of labels is double"),
        (TRAIN, LABELS[28:40], "2 validation nodes are in labels too"),
        (TRAIN, LABELS[:0], "no label in validation"),
    ],
)
def test_bad_labels_are_named(lab, labels, validation, message):
    with pytest.raises(gpu.FlinkGpuError, match=message):
        lab.classify(lab.graph(EDGES), pa.table(labels), validation)


def test_features_of_other_names_a_wild_rate_and_a_small_budget_are_errors(lab):
    strangers = FEATURES.set_column(0, "id", pa.array(range(len(FEATURES))))
    with pytest.raises(gpu.DataError, match="spell names alike"):
        lab.classify(lab.graph(EDGES, nodes=strangers), TRAIN)
    graph = lab.graph(EDGES, 4, nodes=FEATURES)
    with pytest.raises(gpu.NumericalError, match="Lower encoder_learning_rate"):
        lab.classify(graph, TRAIN, encoder_learning_rate=1e30, epochs=1)
    with pytest.raises(gpu.OutOfMemoryError, match="Raise memory_budget"):
        lab.classify(graph, TRAIN, memory_budget="20 kb")


def test_a_split_of_labels_ignores_the_order_of_rows():
    parts, reversed_parts = (split_labels(rows, (2, 1, 1), 0) for rows in (LABELS, LABELS[::-1]))
    assert [len(part) for part in parts] == [60, 30, 30]
    assert [part.sort_by("id") for part in parts] == [part.sort_by("id") for part in reversed_parts]
    assert pa.concat_tables(parts).sort_by("id").equals(LABELS.sort_by("id"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "gin"}, "Choose one of: graphsage, gcn, gat"),
        ({"neighbours": 3}, "Did you mean 'neighbors'"),
        ({"neighbors": 0}, "each positive or -1"),
        ({"neighbors": "5,x"}, "each positive or -1"),
        ({"neighbors": [5, 5], "layers": 3}, "2 counts for layers=3"),
        ({"heads": 2}, "only to encoder='gat'"),
        ({"encoder": "gat", "heads": 5}, "does not divide"),
        ({"encoder": "gat", "heads": 2, "layers": 1}, "last layer has one head"),
        ({"encoder": "graphsage", "residual": False}, "always has a matrix"),
        ({"layers": 1, "hidden_dim": 8}, "no effect on one layer"),
        ({"learning_rate": 0.1}, "only features"),
        ({"negatives": 5}, "setting of link prediction"),
        ({"dropout": 1}, "at most"),
    ],
)
def test_settings_that_cannot_apply_are_refused(settings, message):
    with pytest.raises(gpu.UsageError, match=message):
        gpu.embeddings.ClassifierConfig.create(**settings).for_nodes(10, has_features=True)


@pytest.mark.parametrize("kind", ["offset", "scales", "outlier"])
def test_awkward_features_classify_as_well_as_plain_ones(lab, kind):
    vectors = np.array(FEATURES["vector"].to_pylist())
    vectors = {"offset": vectors + 2000, "scales": vectors * np.logspace(-9, 9, 6)}.get(kind, vectors)
    vectors[-1] *= 1e9 if kind == "outlier" else 1
    graph = lab.graph(EDGES, 2, nodes=FEATURES.set_column(1, "vector", pa.array(vectors.tolist())))
    options = {"output": lab.folder(), "encoder_learning_rate": 0.03}
    lab.classify(graph, TRAIN, epochs=6, **options)
    assert lab.classify(graph, TRAIN, epochs=12, resume=True, **options).evaluate(TEST).accuracy > 0.85

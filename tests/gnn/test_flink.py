import json

import pyarrow as pa
import pytest
from typer.testing import CliRunner

import flink_gpu as gpu
from flink_gpu.cli import main
from tests.gnn import reference

pytestmark = pytest.mark.flink
EDGES, FEATURES, LABELS = reference.communities()


def run(*arguments):
    result = CliRunner().invoke(main.app, ["embed", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def files(tmp_path, make_env, monkeypatch):
    """Integer names that do not count upward, which a reader could take for a feature."""

    def number(name):
        return int(name[1:]) * 1_040_301 + 101

    lines = {
        "edges.tsv": [f"{number(row['head'])}\t{number(row['tail'])}" for row in EDGES.to_pylist()],
        "features.csv": [
            ",".join(map(str, [number(row["id"]), *row["vector"]])) for row in FEATURES.to_pylist()
        ],
        "labels.csv": ["node,class", *(f"{number(row['id'])},{row['label']}" for row in LABELS.to_pylist())],
    }
    for name, rows in lines.items():
        (tmp_path / name).write_text("\n".join(rows) + "\n")
    monkeypatch.setattr(gpu, "environment", make_env, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_classifier_from_flinks_preprocessing_predicts_tables_and_new_graphs(t_env, monkeypatch):
    numbered = LABELS.set_column(1, "label", pa.array([node % 3 for node in range(len(LABELS))], pa.int32()))
    tables = (EDGES, FEATURES, numbered[:30], numbered[30:60], numbered[60:])
    edges, features, labels, validation, test = (gpu.from_arrow(t_env, table) for table in tables)
    classifier = gpu.embeddings.train_classifier(
        edges, labels, features=features, validation=validation, epochs=15, partitions=4, buffer_partitions=2
    )
    assert classifier.run["placement"] != "device" and classifier.evaluate(test).accuracy > 0.85

    asked = pa.table({"paper": ["n1", "stranger", None]})
    answers = gpu.to_arrow(classifier.predict(gpu.from_arrow(t_env, asked), "paper"))
    assert answers.to_pylist() == classifier.predict(asked, "paper").to_pylist()
    assert answers["prediction"].to_pylist() == [1, None, None]
    assert gpu.to_arrow(classifier.nodes(t_env)).num_rows == 120

    edges, features, _ = (gpu.from_arrow(t_env, table) for table in reference.communities(150, seed=1))
    new_labels = pa.table({"id": [f"n{node}" for node in range(120, 150)], "label": [0, 1, 2] * 10})
    assert gpu.embeddings.encode(classifier, edges, features=features).evaluate(new_labels).accuracy > 0.85


def test_the_commands_classify_nodes(files):
    flags = ["--labels", "labels.csv", "--features", "features.csv", "--split", "2,1,1", "--output", "model"]
    shown = run("train", "edges.tsv", *flags, "--encoder", "gat", "--neighbors", "5,3", "--epochs", 15).output
    metrics = json.loads(run("eval", "model", "model/split/test.csv", "--json").stdout)
    assert metrics["nodes"] == 30 and metrics["accuracy"] > 0.85
    assert "validation accuracy" in shown and f"Accuracy {metrics['accuracy']:.3f}" in shown
    assert run("predict", "model", "--node", 101).stdout.startswith("101\tred\t0.")
    assert len(json.loads(run("predict", "model", "--json").stdout)) == 120
    assert run("export", "model", "--output", "out", "--format", "tsv").stdout.endswith("nodes.tsv\n")
    with pytest.raises(gpu.DataError, match="no node '7'"):
        run("predict", "model", "--node", 7)
    with pytest.raises(gpu.UsageError, match="--head applies to link prediction"):
        run("predict", "model", "--head", 101)


def test_the_commands_predict_links_with_an_encoder(files):
    flags = [
        "--features",
        "features.csv",
        "--embedding-dim",
        8,
        "--dim",
        16,
        "--epochs",
        2,
        "--output",
        "model",
    ]
    assert "a gcn encoder" in run("train", "edges.tsv", "--encoder", "gcn", *flags).output
    assert len(run("predict", "model", "--head", 101, "-k", 3).stdout.splitlines()) == 3
    stored = json.loads((files / "model" / "model.json").read_text())["encoder"]
    assert (stored["features"], stored["settings"]["embedding_dim"]) == (6, 8)
    with pytest.raises(gpu.UsageError, match="--layers is a setting of an encoder"):
        run("train", "edges.tsv", "--layers", 2, "--output", "other")


def test_bad_arguments_are_refused_before_a_job(t_env):
    edges, features, labels = (gpu.from_arrow(t_env, table) for table in (EDGES, FEATURES, LABELS))
    classify, train = gpu.embeddings.train_classifier, gpu.embeddings.train
    for call, message in [
        (lambda: classify(edges, labels, workers=2), "one worker"),
        (lambda: train(edges, encoder="gcn", workers=2), "one worker"),
        (lambda: classify(edges, features), "labels has no column 'label'"),
        (lambda: classify(edges, labels, features=labels), "features has no column 'vector'"),
        (lambda: classify(edges, labels, patience=2), "patience needs validation"),
        (lambda: classify(edges, labels, resume=True), "Pass output"),
        (lambda: classify(edges, labels, features=gpu.from_arrow(t_env, FEATURES[:0])), "holds no vector"),
        (lambda: train(edges, encoder="gcn", embedding_dim=0), "no input"),
        (lambda: train(edges, encoder="gcn", layer=2), "Did you mean 'layers'"),
    ]:
        with pytest.raises(gpu.FlinkGpuError, match=message):
            call()

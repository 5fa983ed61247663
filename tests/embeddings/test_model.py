"""A trained model: its answers, its folder, its exports and its report."""

import dataclasses
import functools
import html.parser
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from flink_gpu.compute.embeddings import model_files, report, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import BUILT_IN
from flink_gpu.compute.embeddings.export import export
from flink_gpu.compute.embeddings.judging import evaluate
from flink_gpu.compute.embeddings.predicting import predict
from flink_gpu.compute.embeddings.serving import EntityLookup, TripleScorer
from flink_gpu.errors import DataError, StorageError, UsageError
from flink_gpu.storage import replacing
from tests.embeddings.reference import edge_table, families, score

AWKWARD = [
    "<script>alert(1)</script>",
    'a "b" & c',
    "tab\there",
    "line\nbreak",
    "back\\t",
    "Zürich",
    "007",
    "nan",
]
TRAIN = pa.concat_tables([families(2, 4)[0], edge_table([(name, "<b>", "f0m0") for name in AWKWARD])])
TRIPLES = [TRAIN[column].to_pylist() for column in ("head", "relation", "tail")]


@functools.cache
def trained(model="complex"):
    config = TrainingConfig(model=model, dim=8, epochs=3)
    return trainer.train(TRAIN, config, torch.device("cpu"), validation=TRAIN)


@pytest.mark.parametrize("model", list(BUILT_IN))
def test_predictions_are_the_best_reference_scores(device, model):
    model, kind = trained(model), model
    names, relations = model.entity_names.names.to_pylist(), model.relation_names.names.to_pylist()
    vectors, given, kin = model.entities_ED, model.entities_ED[names.index("f0m1")], relations.index("kin")
    forward, inverse = model.relations_RD.chunk(2)
    itself = torch.tensor([-torch.inf if name == "f0m1" else 0 for name in names])
    for question, choices, scores in [
        (("f0m1", "kin", None), names, score(kind, given, forward[kin], vectors) + itself),
        ((None, "kin", "f0m1"), names, score(kind, given, inverse[kin], vectors) + itself),
        (("f0m1", None, "f0m1"), relations, score(kind, given, forward, given).expand(len(relations))),
    ]:
        found = predict(model.to(torch.device(device)), *question, 3)
        assert [value for _, value in found] == pytest.approx(scores.topk(3).values.tolist(), abs=1e-5)
        assert all(
            scores[choices.index(name)].item() == pytest.approx(value, abs=1e-5) for name, value in found
        )


def test_predictions_leave_out_known_edges():
    known = {
        tail for head, relation, tail in zip(*TRIPLES, strict=True) if (head, relation) == ("f0m1", "kin")
    }
    found = {name for name, _ in predict(trained(), "f0m1", "kin", None, 1000, [TRAIN])}
    assert known and found == set(trained().entity_names.names.to_pylist()) - known - {"f0m1"}


def test_bad_questions():
    with pytest.raises(DataError, match=r"no entity 'Zurich'. Did you mean 'Zürich'"):
        predict(trained(), "Zurich", "kin", None, 1)
    with pytest.raises(UsageError, match="Give two"):
        predict(trained(), "007", None, None, 1)
    with pytest.raises(UsageError, match="whole number"):
        predict(trained(), "007", "kin", None, 0)


def test_unseen_edges_are_counted():
    metrics = evaluate(
        trained(), edge_table([("007", "kin", "nan"), ("7", "kin", "nan"), ("007", "new", "nan")])
    )
    assert (metrics.edges, metrics.unseen) == (1, 2)


def test_serving_gives_nan_for_unknown_names(device, tmp_path):
    model = trained()
    model_files.save(model, tmp_path)
    scorer, lookup = (
        kind(str(tmp_path), device=torch.device(device)) for kind in (TripleScorer, EntityLookup)
    )
    vectors = lookup(["007", "nan", "nobody"]).cpu()
    assert torch.equal(vectors[0], model.entities_ED[0]) and vectors[2].isnan().all()
    scores = scorer(["007", "nobody", "007", None], ["<b>", "<b>", "new", "<b>"], ["nan"] * 4).cpu()
    assert scores.dtype == torch.float32 and scores[1:].isnan().all()
    torch.testing.assert_close(scores[0], score("complex", vectors[0], model.relations_RD[0], vectors[1]))
    assert scorer([], [], []).shape == (0,) and lookup([]).shape == (0, 8)


@pytest.mark.parametrize("model", ["complex", "dot"])
def test_a_sharded_folder_round_trips(model, tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "_SHARD_BYTES", 200)
    model_files.save(trained(model), tmp_path)
    loaded = model_files.load(tmp_path)
    assert len(list(tmp_path.glob("entities-*"))) == 3
    assert (loaded.config, loaded.history, loaded.run) == (
        trained(model).config,
        trained(model).history,
        trained(model).run,
    )
    assert torch.equal(loaded.score(*TRIPLES), trained(model).score(*TRIPLES))


def test_each_damaged_or_missing_file_is_named(tmp_path):
    model_files.save(trained(), tmp_path)
    for path in list(tmp_path.iterdir()):
        whole = path.read_bytes()
        changed = whole.replace(b'"dim": 8', b'"dim": 4') if path.suffix == ".json" else whole[:-1] + b"?"
        for damaged in (changed, whole[:50], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(StorageError, match=re.escape(path.name)):
                model_files.load(tmp_path)
        path.write_bytes(whole)


def test_other_formats_are_neither_read_nor_replaced(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"format": "flink-gpu-embeddings", "version": 2}))
    with pytest.raises(StorageError, match=r"version 2.*Upgrade"):
        model_files.load(tmp_path)
    (tmp_path / "model.json").write_text("{}")
    with pytest.raises(StorageError, match="not an embedding model"):
        model_files.save(trained(), tmp_path)
    assert (tmp_path / "model.json").read_text() == "{}"


def test_a_failed_write_leaves_the_old_model_and_the_next_tidies_up(tmp_path, monkeypatch):
    model_files.save(trained(), tmp_path)
    (tmp_path / "notes.txt").touch()
    commit = replacing.put

    def fill_disk(partial, path, durable):
        if path.name == "model.json":
            raise OSError(28, "No space left on device")
        commit(partial, path)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(replacing, "put", fill_disk)
        model_files.save(trained("dot"), tmp_path)
    assert model_files.load(tmp_path).config.model == "complex"
    model_files.save(trained("transe"), tmp_path)
    assert len(list(tmp_path.iterdir())) == 4 and (tmp_path / "notes.txt").exists()


def read_export(path, stem, format):
    def lines(suffix):
        return [line.split("\t") for line in (path / f"{stem}{suffix}").read_text().split("\n")[:-1]]

    if format == "parquet":
        names, vectors = pq.read_table(path / f"{stem}.parquet").to_pydict().values()
        return dict(zip(names, np.float32(vectors), strict=True))
    if format == "npy":
        rows, vectors = lines(".txt"), np.load(path / f"{stem}.npy")
    elif format == "tsv":
        rows, vectors = lines(".tsv"), [row[1:] for row in lines(".tsv")]
    else:
        rows, vectors = lines(".metadata.tsv"), lines(".vectors.tsv")
        assert f'tensor_path: "{stem}.vectors.tsv"' in (path / "projector_config.pbtxt").read_text()
    names = [
        re.sub(r"\\(.)", lambda match: {"t": "\t", "n": "\n"}.get(match[1], match[1]), row[0]) for row in rows
    ]
    return dict(zip(names, np.array(vectors, dtype=np.float32), strict=True))


@pytest.mark.parametrize("format", ["parquet", "npy", "tsv", "projector"])
@pytest.mark.parametrize("model", list(BUILT_IN))
def test_scores_can_be_recomputed_from_an_export_alone(model, format, tmp_path):
    assert sorted(export(trained(model), tmp_path, format)) == sorted(tmp_path.iterdir())
    formula = json.loads((tmp_path / "export.json").read_text())["score"]
    entities = read_export(tmp_path, "entities", format)

    def recompute(head, relation, tail, stem):
        r = None if model == "dot" else read_export(tmp_path, stem, format)[relation]
        return eval(formula, {"np": np, "h": entities[head], "r": r, "t": entities[tail]})

    found = [recompute(*triple, "relations") for triple in zip(*TRIPLES, strict=True)]
    np.testing.assert_allclose(found, trained(model).score(*TRIPLES), atol=1e-5)
    ((head, value),) = predict(trained(model), None, "kin", "f0m0", 1)
    assert recompute("f0m0", "kin", head, "inverse_relations") == pytest.approx(value, abs=1e-5)


def test_bad_exports(tmp_path):
    with pytest.raises(UsageError, match="parquet, npy, tsv, projector"):
        export(trained(), tmp_path, "csv")
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Cannot export"):
        export(trained(), tmp_path / "file", "npy")


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_the_report_has_curves_and_a_map_with_names_as_text(tmp_path):
    model = trained()
    report.write_report(model, tmp_path / "report.html", evaluate(model, TRAIN))
    page = Page((tmp_path / "report.html").read_text())
    assert "script" not in page.tags and page.tags.count("polyline") == 2
    assert page.tags.count("circle") == 2 * 3 + len(model.entity_names)
    assert {*AWKWARD, "hits_at_10", f"epoch 3: {model.history[2].mrr:.4g}"} <= set(page.texts)


def test_the_report_of_a_degenerate_model_has_no_nan():
    model = trained("dot")
    flat = dataclasses.replace(model, entities_ED=0 * model.entities_ED[:, :1], history=model.history[:1])
    assert '"nan' not in report.render(flat)

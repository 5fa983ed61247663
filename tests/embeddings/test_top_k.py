"""Predictions for a table of queries, and the details of an evaluation."""

import html
import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch

import flink_gpu as gpu
from flink_gpu.compute.embeddings import evaluation, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.embeddings import Model
from flink_gpu.errors import UsageError
from tests.embeddings.reference import families

TRAIN, TEST = families()
PARTS = ("head", "relation", "tail")
KNOWN = set(zip(*(TRAIN[part].to_pylist() for part in PARTS), strict=True))


def trained(decoder="complex"):
    return trainer.train(TRAIN, TrainingConfig(model=decoder, dim=8, epochs=3), torch.device("cpu"))


def by_scoring_all(stored, query, asked, known):
    """Every answer, best first."""
    names = (stored.relation_names if asked == "relation" else stored.entity_names).names.to_pylist()
    edges = [tuple((query | {asked: name})[part] for part in PARTS) for name in names]
    edges = [edge for edge in edges if edge not in known and (edge[0] != edge[2] or asked == "relation")]
    rows = torch.tensor(
        [
            [stored.keys_of([h])[0], stored.relation_names.look_up([r])[0], stored.keys_of([t])[0]]
            for h, r, t in edges
        ]
    ).view(-1, 3)
    if asked == "head":
        rows = rows.flip(1) + torch.tensor([0, len(stored.relation_names), 0])
    scores = stored.decoder.score(
        stored.entities_ED[rows[:, 0]], stored.relations_RD[rows[:, 1]], stored.entities_ED[rows[:, 2]]
    )
    return sorted(
        zip((edge[PARTS.index(asked)] for edge in edges), scores.tolist(), strict=True), key=lambda a: -a[1]
    )


@pytest.mark.parametrize(("decoder", "asked"), itertools.product(["complex", "transe"], PARTS))
def test_answers_are_the_best_of_all_scores_for_any_tile(decoder, asked, device, monkeypatch):
    monkeypatch.setitem(evaluation.TILES, device, (5, 7))
    stored, queries = trained(decoder), TEST.drop([asked]).append_column("n", pa.array(range(len(TEST))))
    rows = Model(stored).top_k(queries, 3, known=[TRAIN], device=device).to_pylist()
    for query in queries.to_pylist():
        expected = by_scoring_all(stored, query, asked, KNOWN)[:3]
        found = [row for row in rows if row["n"] == query["n"]]
        assert [(row[asked], row["answer_rank"]) for row in found] == [
            (name, at + 1) for at, (name, _) in enumerate(expected)
        ]
        assert [row["score"] for row in found] == pytest.approx([score for _, score in expected], abs=1e-5)


QUERIES = pa.table(
    {
        "n": [0, 1, 2, 3, 4],
        "head": ["f0m1", None, "nobody", "f2m2", "f0m1"],
        "relation": ["home", "kin", "kin", "kin", "?"],
    }
)


def test_a_query_without_answers_keeps_its_row():
    model = Model(trained())
    rows = model.top_k(QUERIES, 2).to_pydict()
    assert rows["n"] == [0, 0, 1, 2, 3, 3, 4] and rows["answer_rank"] == [1, 2, None, None, 1, 2, None]
    assert rows["tail"][:2] == [answer.id for answer in model.predict("f0m1", "home", k=2)]
    assert model.top_k(QUERIES[:0]).num_rows == 0
    assert model.top_k(QUERIES[:1], 10**9).num_rows == 41


@pytest.mark.parametrize("streaming", [False, True])
def test_flink_gives_the_same_rows(streaming):
    t_env, model = gpu.environment(2, streaming=streaming), Model(trained())
    queries, known = gpu.from_arrow(t_env, QUERIES), gpu.from_arrow(t_env, TRAIN)
    found = gpu.to_arrow(model.top_k(queries.filter(queries.n >= 0), 4, known=[known]))
    order = [("n", "ascending"), ("answer_rank", "ascending")]
    assert found.sort_by(order).to_pylist() == model.top_k(QUERIES, 4, known=[TRAIN]).to_pylist()


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        (TEST, "They have head, relation, tail"),
        (TEST.select(["head"]), "several relations"),
        (pa.table({"head": [0.5], "relation": ["kin"]}), "CAST it to STRING"),
        (pa.table({"head": ["a"], "relation": ["kin"], "score": [1]}), "already have a column 'score'"),
    ],
)
def test_queries_that_ask_nothing_are_refused(queries, message):
    with pytest.raises(UsageError, match=message):
        Model(trained()).top_k(queries)


def test_an_evaluation_is_broken_down_by_relation_and_side(tmp_path):
    stored = trained()
    model, edges = Model(stored), TEST.to_pylist()
    metrics = model.evaluate(TEST, [TRAIN], hits=[2, 20])
    for relation in ("kin", "home"):
        own = TEST.filter(pa.array([edge["relation"] == relation for edge in edges]))
        alone = model.evaluate(own, [TRAIN, TEST], hits=[2, 20])
        assert metrics.by_relation[relation] == alone.by_side and alone.by_side["tail"].edges == len(own)
    known, ranks = KNOWN | {tuple(edge.values()) for edge in edges}, []
    for edge in edges:
        answers = by_scoring_all(stored, edge, "tail", known - {tuple(edge.values())})
        own = dict(answers)[edge["tail"]]
        itself = stored.score([edge["head"]], [edge["relation"]], [edge["head"]]).item()
        ranks.append(1 + sum(score > own for _, score in answers) + (itself > own))
    assert metrics.by_side["tail"].hits == {k: np.mean(np.array(ranks) <= k) for k in (1, 2, 3, 10, 20)}
    assert metrics.figures()["hits_at_20"] == pytest.approx(
        np.mean([side.hits[20] for side in metrics.by_side.values()])
    )

    model.report(tmp_path / "report.html", metrics)
    page = (tmp_path / "report.html").read_text()
    assert f"<td>home</td><td>5</td><td>{metrics.by_relation['home']['tail'].mrr:.3f}</td>" in page
    for sample in metrics.samples:
        edge = dict(zip(PARTS, sample, strict=False))
        assert sample.rank == ranks[edges.index(edge)] and html.escape(", ".join(sample.best)) in page
        assert sample.best == [
            name for name, _ in by_scoring_all(stored, edge, "tail", known - {sample[:3]})[:5]
        ]
    assert len(metrics.samples) == 12
    with pytest.raises(UsageError, match="Each k in hits"):
        model.evaluate(TEST, hits=[0])

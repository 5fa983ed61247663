"""Graphs whose edges have no direction, and nodes that must not predict themselves."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks.arrow_graphs import preprocess_arrow
from flink_gpu.compute.embeddings import model_files, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.partitioned import trainer as partitioned
from flink_gpu.compute.embeddings.splitting import split_edges
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.embeddings import Model
from flink_gpu.errors import UsageError
from tests.embeddings.reference import families
from tests.support.ranks import run_ranks

CPU = torch.device("cpu")


def communities():
    """Each edge is stored once, from the lower id to the higher."""
    random = np.random.default_rng(0)
    pairs = np.sort(random.integers(0, 10, (500, 2)) + 10 * random.integers(0, 12, (500, 1)), 1)
    pairs = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)
    edges = pa.table({"head": pairs[:, 0], "tail": pairs[:, 1], "weight": 1.0 + pairs[:, 0] % 3})
    return split_edges(edges, (0.9, 0, 0.1))[::2]


TRAIN, TEST = communities()


def reverse(edges):
    return edges.rename_columns([{"head": "tail", "tail": "head"}.get(n, n) for n in edges.column_names])


def pairs_of(edges):
    return list(zip(*(map(str, edges[end].to_pylist()) for end in ("head", "tail")), strict=True))


def train(edges=TRAIN, device="cpu", request=None, validation=None, **settings):
    config = TrainingConfig.create(**{"directed": False, "dim": 16, "epochs": 6} | settings)
    return Model(trainer.train(edges, config, torch.device(device), request, validation=validation))


def with_neighbours(model, share):
    names, vectors = model.to_numpy()
    links = np.zeros((len(names),) * 2)
    for (head, tail), weight in zip(pairs_of(TRAIN), TRAIN["weight"].to_pylist(), strict=True):
        links[names.index(head), names.index(tail)] = links[names.index(tail), names.index(head)] = weight
    roots = np.sqrt(links.sum(1))
    return vectors + share * (links / roots / roots[:, None]) @ vectors


def test_a_split_keeps_an_edge_with_its_reverse():
    both = pa.concat_tables([TRAIN, reverse(TRAIN).select(TRAIN.column_names)])
    for part in map(pairs_of, split_edges(both, (0.8, 0.1, 0.1))):
        assert part and set(part) == {(tail, head) for head, tail in part}


def test_ranks_leave_out_both_directions_and_the_node_itself(device):
    model = train(device=device)
    names, vectors = model.to_numpy()
    scores, known = vectors @ vectors.T, {frozenset(pair) for pair in pairs_of(TRAIN) + pairs_of(TEST)}
    ranks = []
    for source, target in pairs_of(TEST) + pairs_of(reverse(TEST)):
        row = dict(zip(names, scores[names.index(source)], strict=True))
        others = [name for name in names if name != source and frozenset((source, name)) not in known]
        ranks.append(1 + sum(row[name] > row[target] for name in others))
    metrics = model.evaluate(TEST, [TRAIN], device=device)
    assert model.config.model == "dot" and metrics.mrr == pytest.approx(np.mean(1 / np.array(ranks)))
    assert metrics.mrr > 0.3 and model.evaluate(reverse(TEST), [TRAIN]).mrr == pytest.approx(metrics.mrr)


@pytest.mark.parametrize("decoder", ["dot", "distmult", "complex", "transe", "rotate"])
def test_an_edge_and_its_reverse_get_the_same_answers(decoder, tmp_path):
    train(model=decoder, epochs=2).save(tmp_path)
    stored = model_files.load(tmp_path)
    heads, tails = map(list, zip(*pairs_of(TEST), strict=True))
    relations = ["edge"] * len(heads)
    assert torch.equal(stored.score(heads, relations, tails), stored.score(tails, relations, heads))
    answers = Model(stored).predict(head="15", k=1000, known=[TRAIN])
    assert answers == Model(stored).predict(tail="15", k=1000, known=[TRAIN])
    taken = {name for pair in pairs_of(TRAIN) if "15" in pair for name in pair}
    assert {name for name, _ in answers} == set(Model(stored).to_numpy()[0]) - taken
    assert not any("inverse" in path.name for path in Model(stored).export(tmp_path / "export"))


def test_only_a_graph_with_loops_lets_a_node_predict_itself():
    looped = pa.concat_tables([TRAIN, pa.table({"head": [3], "tail": [3], "weight": [1.0]})])
    for edges, decoder, expected in [
        (TRAIN, "complex", False),
        (looped, "complex", True),
        (looped, "dot", False),
    ]:
        model = train(edges, model=decoder, directed=True, epochs=1)
        assert ("5" in dict(model.predict("5", k=1000))) == expected


def test_several_relations_get_a_decoder_that_reads_them():
    edges, test = families()
    model = train(edges, epochs=30)
    assert model.config.model == "distmult" and model.evaluate(test, [edges]).mrr > 0.7
    assert model.predict("f1m1", tail="house1", k=1) == model.predict("house1", tail="f1m1", k=1)


def test_smoothing_adds_the_neighbours_once_even_after_a_resume(device, tmp_path):
    expected = with_neighbours(train(smoothing=0), 0.7)
    train(device=device, request=TrainingRequest(output=tmp_path), smoothing=0.7, epochs=2)
    resumed = train(device=device, request=TrainingRequest(output=tmp_path, resume=True), smoothing=0.7)
    if device == "cpu":
        np.testing.assert_allclose(resumed.to_numpy()[1], expected, atol=1e-5)
    assert resumed.evaluate(TEST, [TRAIN]).mrr > 0.3


@pytest.mark.parametrize("workers", [1, 2])
def test_a_partitioned_graph_is_smoothed_and_validated_alike(workers, tmp_path):
    graph = preprocess_arrow(TRAIN, tmp_path / "graph", 4, validation=TEST)

    def trained(name, **settings):
        config = TrainingConfig(directed=False, dim=16, epochs=1, buffer_partitions=2, **settings)
        request = TrainingRequest(output=tmp_path / name)
        run_ranks(workers, lambda group: partitioned.train(graph, config, CPU, request, group=group))
        return Model(model_files.load(tmp_path / name))

    model = trained("smoothed")
    np.testing.assert_allclose(
        model.to_numpy()[1], with_neighbours(trained("plain", smoothing=0), 1), atol=1e-5
    )
    assert model.history[0].mrr == pytest.approx(model.evaluate(TEST, [TRAIN]).mrr)


@pytest.mark.parametrize(
    "settings", [{"smoothing": 1}, {"smoothing": 1, "directed": False, "model": "complex"}]
)
def test_smoothing_is_refused_where_it_cannot_apply(settings):
    with pytest.raises(UsageError, match="smoothing applies only"):
        TrainingConfig.create(**settings)

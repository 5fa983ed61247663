import collections

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flink_gpu.compute.embeddings import sampling
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import name_columns
from flink_gpu.compute.embeddings.sampling import Sampler
from flink_gpu.compute.embeddings.splitting import split_edges
from flink_gpu.errors import DataError, UsageError
from tests.embeddings.reference import edge_table, families


def batches(triples, entities, device="cpu", **settings):
    config = TrainingConfig(**settings).for_graph(entities, len(triples))
    sampler = Sampler(config, triples.to(device), torch.ones(len(triples), device=device), entities, 1)
    return [
        type(batch)(*(part.cpu() for part in batch))
        for batch in sampler.epoch(torch.Generator(device).manual_seed(0))
    ]


def star(edges, leaves):
    tails = 1 + torch.arange(edges) % leaves
    return torch.stack([0 * tails, 0 * tails, tails], dim=1)


def negatives_of(batch):
    return batch.entity_ids[batch.weights_CQ.numel() :].view_as(batch.log_weights_CN)


@given(edges=st.integers(1, 60), batch_size=st.integers(4, 70), chunks=st.integers(1, 4))
def test_an_epoch_holds_each_edge_once_in_each_direction(edges, batch_size, chunks, monkeypatch):
    monkeypatch.setattr(sampling, "_IDS_PER_DRAW", 100)
    epoch = batches(star(edges, edges), edges + 1, batch_size=batch_size, chunks=chunks, negatives=5)
    weights = collections.Counter()
    for batch in epoch:
        assert [part.shape for part in batch] == [part.shape for part in epoch[0]]
        sources = batch.entity_ids[: batch.weights_CQ.numel()].view_as(batch.weights_CQ)
        targets = sources.roll(sources.shape[1] // 2, 1)
        parts = (sources, batch.relation_ids_CQ, targets, batch.weights_CQ)
        for *query, weight in zip(*(part.flatten().tolist() for part in parts), strict=True):
            weights[tuple(query)] += weight
    assert weights == {query: 1 for leaf in range(1, edges + 1) for query in ((0, 0, leaf), (leaf, 1, 0))}


@pytest.mark.parametrize("sampler", ["uniform", "degree", "batch"])
def test_softmax_weights_count_every_entity_once_on_average(device, sampler):
    epoch = batches(star(40_000, 19), 20, device, sampler=sampler, negatives=6, batch_size=4000, chunks=40)
    negatives = torch.cat([negatives_of(batch) for batch in epoch])
    weights = torch.cat([batch.log_weights_CN for batch in epoch]).exp()
    counted = torch.zeros(20).index_add_(0, negatives.flatten(), weights.flatten()) / len(negatives)
    assert counted.mean() == pytest.approx(1, abs=0.04) and (counted - 1).abs().max() < 0.35


@pytest.mark.parametrize(
    ("sampler", "fraction", "hub_share"), [("uniform", None, 0.01), ("degree", 0.0, 0.5)]
)
def test_the_hub_is_drawn_as_the_sampler_says(sampler, fraction, hub_share):
    settings = {"sampler": sampler, "uniform_fraction": fraction, "negatives": 4000, "loss": "margin"}
    (batch,) = batches(star(99, 99), 100, batch_size=99, **settings)
    counts = batch.log_weights_CN.exp()
    assert counts.sum() == pytest.approx(4000)
    assert counts[negatives_of(batch) == 0].sum() / 4000 == pytest.approx(hub_share, rel=0.3)


def test_batch_negatives_come_from_their_chunk():
    for batch in batches(star(200, 200), 201, sampler="batch", uniform_fraction=0.0, negatives=9, chunks=4):
        sources = batch.entity_ids[: batch.weights_CQ.numel()].view_as(batch.weights_CQ)
        assert all(torch.isin(*chunk).all() for chunk in zip(negatives_of(batch), sources, strict=True))


def rows_of(edges):
    return list(zip(*(column.to_pylist() for column in name_columns(edges)), strict=True))


def test_a_split_is_disjoint_complete_seeded_and_rankable():
    rows = rows_of(families()[0]) + [(f"leaf{at}", f"rare{at}", "f0m0") for at in range(15)]
    train, valid, test = map(rows_of, split_edges(edge_table(rows * 2), (8, 1, 1)))
    assert sorted(train + valid + test) == sorted(rows * 2)
    pairs = [{(frozenset(row[::2]), row[1]) for row in part} for part in (rows, valid, test)]
    assert len(pairs[1]) == len(pairs[2]) == round(len(pairs[0]) / 10)
    assert not (set(train) & set(valid + test) or set(valid) & set(test))
    assert {name for row in train for name in row} == {name for row in rows for name in row}
    assert set(rows_of(split_edges(edge_table(rows[::-1]), (8, 1, 1))[2])) == set(test)
    assert set(rows_of(split_edges(edge_table(rows), (8, 1, 1), seed=1)[2])) != set(test)


def test_splits_that_cannot_be_made():
    edges = edge_table([("a", "r", "b"), ("c", "r", "d")])
    with pytest.raises(DataError, match="only 0 can go"):
        split_edges(edges, (1, 1, 0))
    for ratios in ((1, 1), (0, 1, 1), (1, -1, 1), (1, float("nan"), 0)):
        with pytest.raises(UsageError, match="three ratios"):
            split_edges(edges, ratios)

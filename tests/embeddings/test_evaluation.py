import numpy as np
import pytest
import scipy.stats
import torch
from sklearn.metrics import roc_auc_score

from flink_gpu.compute.embeddings.decoders import BUILT_IN
from flink_gpu.compute.embeddings.evaluation import Ranker, RankingRules, sample_rows, tile_for
from flink_gpu.compute.embeddings.metrics import summarise
from flink_gpu.compute.embeddings.module_decoders import make_decoder
from flink_gpu.errors import NumericalError
from tests.embeddings.reference import score

ENTITIES, RELATIONS = 23, 3


class Score(torch.nn.Module):
    def forward(self, head, relation, tail):
        return (head * relation * tail).sum(-1)


def setting(model, dim=8):
    generator = torch.Generator().manual_seed(0)
    triples = torch.randint(1000, (150, 3), generator=generator) % torch.tensor(
        [ENTITIES, RELATIONS, ENTITIES]
    )
    entities = torch.randn(ENTITIES, dim, generator=generator)
    entities[5:9] = entities[4]
    relations = torch.randn(2 * RELATIONS, BUILT_IN[model].relation_dim(dim), generator=generator)
    return triples[:12], triples[12:], entities, relations


def one_by_one(model, test, known, entities, relations, candidates=range(ENTITIES)):
    """Each query's rank by SciPy and its AUC by scikit-learn."""
    true = {tuple(row) for row in torch.cat([test, known]).tolist()}
    true |= {(t, r + RELATIONS, h) for h, r, t in true}
    ranks, aucs = [], []
    for head, relation, tail in test.tolist():
        for h, r, t in ((head, relation, tail), (tail, relation + RELATIONS, head)):
            rivals = [t] + [other for other in candidates if (h, r, other) not in true]
            scores = score(model, entities[h].double(), relations[r].double(), entities[rivals].double())
            scores = scores.numpy().round(9)
            ranks.append(scipy.stats.rankdata(-scores)[0])
            aucs.append(roc_auc_score(np.arange(len(rivals)) == 0, scores))
    return np.array(ranks), np.array(aucs)


def measured(test, known, decoder, entities, relations, tile=None, sample=None):
    test, known, ids = (
        test.cpu().numpy(),
        known.cpu().numpy(),
        np.arange(ENTITIES) if sample is None else sample,
    )
    ranker, tile = (
        Ranker(test, [test, known], RankingRules(RELATIONS, RELATIONS)),
        tile or tile_for(entities.device),
    )
    ranks = ranker.ranks(decoder, relations, entities[ranker.ends], [(0, ids, entities[ids])], tile)
    return summarise(ranks, unseen=2, candidates=len(ids))


@pytest.mark.parametrize("model", [*BUILT_IN, "module"])
def test_matches_ranking_one_query_at_a_time(device, model):
    decoder, model = (
        (BUILT_IN[model], model) if model in BUILT_IN else (make_decoder("custom", Score()), "distmult")
    )
    ranks, aucs = one_by_one(model, *setting(model))
    test, known, entities, relations = (part.to(device) for part in setting(model))
    for tile in (None, (5, 7), (24, 1)):
        metrics = measured(test, known, decoder, entities, relations, tile)
        assert (metrics.edges, metrics.unseen, metrics.candidates) == (12, 2, ENTITIES)
        found = (
            metrics.mrr,
            metrics.mean_rank,
            metrics.auc,
            metrics.hits_at_1,
            metrics.hits_at_3,
            metrics.hits_at_10,
        )
        expected = 1 / ranks, ranks, aucs, ranks <= 1, ranks <= 3, ranks <= 10
        assert found == pytest.approx([np.mean(values) for values in expected])


def test_sampled_ranks_are_ranks_among_the_sample(device):
    test, known, entities, relations = (part.to(device) for part in setting("complex"))
    sample = sample_rows([ENTITIES], 12, 0, seed=5)
    ranks, aucs = one_by_one("complex", *setting("complex"), sample.tolist())
    metrics = measured(test, known, BUILT_IN["complex"], entities, relations, (7, 5), sample)
    assert (metrics.mean_rank, metrics.auc, metrics.candidates) == pytest.approx(
        (ranks.mean(), aucs.mean(), 12)
    )


@pytest.mark.parametrize("model", list(BUILT_IN))
@pytest.mark.parametrize("dim", [6, 200, 2000])
def test_identical_embeddings_score_at_chance_for_any_tile(device, model, dim):
    test, known, entities, relations = (part.to(device) for part in setting(model, dim))
    for row, table in (
        (entities[0], relations),
        (0 * entities[0] + 0.1, 0 * relations + 0.3),
        (0 * entities[0], relations),
    ):
        for tile in (None, (1, 23), (24, 1), (5, 7)):
            assert measured(test, known, BUILT_IN[model], row.repeat(ENTITIES, 1), table, tile).auc == 0.5


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_score_that_is_not_finite_is_an_error(device, value):
    test, known, entities, relations = (part.to(device) for part in setting("distmult"))
    bystander = next(entity for entity in range(ENTITIES) if entity not in test[:, ::2])
    entities[bystander, 0] = value
    with pytest.raises(NumericalError, match="NaN or infinite"):
        measured(test, known, BUILT_IN["distmult"], entities, relations)

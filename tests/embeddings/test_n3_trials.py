"""Choosing the N3 weight from a graph's own edges."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from benchmarks.arrow_graphs import preprocess_arrow
from flink_gpu.compute.embeddings import model_files, n3_trials, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.judging import evaluate
from flink_gpu.compute.embeddings.partitioned import trainer as partitioned
from flink_gpu.compute.embeddings.splitting import split_edges
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.formats.edges import scan_edges

CPU = torch.device("cpu")


def blocks():
    """A dense graph in which a relation joins classes of entities, and half of its edges are missing."""
    random = np.random.default_rng(0)
    classes, joins = random.integers(0, 10, 40), random.random((12, 10, 10)) < 0.2
    relations, heads, tails = np.nonzero(
        joins[:, classes][:, :, classes] & (random.random((12, 40, 40)) < 0.5)
    )
    return split_edges(pa.table({"head": heads, "relation": relations, "tail": tails}), (0.8, 0, 0.2))[::2]


TRAIN, TEST = blocks()


def test_caution_is_the_factor_that_makes_the_targets_likeliest():
    random = np.random.default_rng(0)
    scores, rows = random.normal(size=(400, 30)), np.arange(400)
    targets = (2.3 * scores + random.gumbel(size=scores.shape)).argmax(1)
    hidden = (targets + 1) % 30
    masks = np.zeros_like(scores)
    masks[rows, hidden] = -np.inf
    expected = minimize_scalar(lambda s: -log_softmax(s * scores + masks, 1)[rows, targets].sum(), (1, 3)).x
    parts = [torch.from_numpy(part) for part in (scores.astype(np.float32), targets, rows, hidden)]
    assert n3_trials._caution(*parts[:2], tuple(parts[2:])) == pytest.approx(expected, abs=0.01)


def test_trials_improve_on_a_bad_first_guess(device):
    config = TrainingConfig(dim=64)
    guess = config.for_graph(40, len(TRAIN)).n3
    chosen, guessed = (
        trainer.train(TRAIN, each, torch.device(device))
        for each in (config, TrainingConfig(dim=64, n3=guess))
    )
    assert guessed.config.n3 == guess and chosen.config.n3 > 3 * guess
    assert evaluate(chosen, TEST, [TRAIN]).mrr > evaluate(guessed, TEST, [TRAIN]).mrr + 0.02


def test_the_chosen_weight_repeats_the_model_and_outlasts_a_resume(tmp_path):
    chosen = trainer.train(TRAIN, TrainingConfig(dim=16, epochs=12), CPU, TrainingRequest(output=tmp_path))
    assert chosen.config.n3 != TrainingConfig(dim=16).for_graph(40, len(TRAIN)).n3
    request = TrainingRequest(output=tmp_path, resume=True)
    resumed = trainer.train(TRAIN, TrainingConfig(dim=16, epochs=20), CPU, request)
    given = trainer.train(TRAIN, TrainingConfig(dim=16, epochs=20, n3=chosen.config.n3), CPU)
    assert torch.equal(resumed.entities_ED, given.entities_ED)


def test_a_partitioned_graph_that_would_fit_gets_trials_too(tmp_path):
    graph, config = preprocess_arrow(TRAIN, tmp_path / "graph", 2), TrainingConfig(dim=16, epochs=12)
    partitioned.train(graph, config, CPU, TrainingRequest(output=tmp_path / "model"))
    assert model_files.load(tmp_path / "model").config.n3 > 2 * config.for_graph(40, len(TRAIN)).n3


def test_the_first_guess_stays_where_the_weight_hardly_changes_the_caution(data):
    edges = scan_edges(data / "cora" / "edges.tsv").to_arrow()
    assert trainer.train(edges, TrainingConfig(), CPU).config.n3 == 0.05

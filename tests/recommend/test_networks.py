"""Each network against its paper's formula, and the metrics against scikit-learn."""

import math
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn import metrics

from flink_gpu.compute.recommend import networks
from flink_gpu.compute.recommend.config import MODELS, TrainingConfig
from flink_gpu.compute.recommend.layer import EmbeddingLayer
from flink_gpu.compute.recommend.metrics import measure
from flink_gpu.compute.recommend.table_specs import EmbeddingTable
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import UsageError
from tests.recommend.gangs import fit
from tests.support.ranks import run_ranks


def formula(model, weights, dense, vectors, wide):
    def linear(name, values):
        return values @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def tower(name, values):
        return linear(f"{name}.layers.1", linear(f"{name}.layers.0", values).relu())

    joined = torch.cat([dense, *vectors], dim=1)
    if model == "dlrm":
        fields = [tower("bottom", dense).relu(), *vectors]
        dots = [(fields[i] * fields[j]).sum(1, True) for i in range(len(fields)) for j in range(i)]
        return tower("top", torch.cat([fields[0], *dots, dense.new_zeros(len(dense), 10)], dim=1))
    if model == "dcn_v2":
        crossed = joined
        for layer in range(2):
            crossed = joined * linear(f"crosses.{layer}", crossed) + crossed
        return linear("head", crossed) + tower("tower", joined)
    pairs = sum((a * b).sum(1, True) for a, b in combinations(vectors, 2)) if model == "deepfm" else 0
    return tower("tower", joined) + linear("linear", dense) + sum(wide) + pairs


@pytest.mark.parametrize("model", MODELS)
def test_logits_and_gradients_follow_the_formula(model, device):
    tables = {name: EmbeddingTable(5, 4, init_scale=1) for name in "abc"}
    if model in ("wide_deep", "deepfm"):
        tables |= {f"{name}:wide": EmbeddingTable(5, 1, input=name, init_scale=1) for name in "abc"}
    config = TrainingConfig(model=model, dim=4, hidden=(6,))
    rows = pa.table(dict.fromkeys([*"abcxy", "label"], (0, 1)))
    features = fit(rows, "label", dense=["x", "y"], categorical=list("abc"))
    network = networks.draw_weights(networks.build(config, features), 0).to(device)
    generator = torch.Generator().manual_seed(0)
    embedded = EmbeddingLayer(tables, device=device)({"ids": torch.randint(5, (7, 3), generator=generator)})
    dense, weights = torch.randn(7, 2, generator=generator).to(device), dict(network.named_parameters())
    wide = [embedded[name] for name in tables if ":" in name]
    expected = formula(model, weights, dense, [embedded[name] for name in "abc"], wide)
    found = network(dense, embedded)
    torch.testing.assert_close(found, expected)
    inputs = [*embedded.packs.values(), *weights.values()]
    gradients = [torch.autograd.grad(logits.square().sum(), inputs) for logits in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cuts", [[], [0, 20], [100, 101, 299]])
def test_metrics_are_over_all_rows_however_the_ranks_hold_them(cuts):
    random = np.random.default_rng(0)
    labels = np.sort(random.random(300) < 0.3).astype(np.float32)
    logits = (labels + random.normal(size=300)).round(1).astype(np.float32)
    parts = [list(map(torch.from_numpy, np.split(each, cuts))) for each in (logits, labels)]
    chances = 1 / (1 + np.exp(-logits.astype(float)))
    for found in run_ranks(len(cuts) + 1, lambda group: measure(*(p[group.rank] for p in parts), group)):
        assert found.auc == pytest.approx(metrics.roc_auc_score(labels, logits), abs=1e-12)
        assert found.log_loss == pytest.approx(metrics.log_loss(labels, chances))
        assert found.accuracy == metrics.accuracy_score(labels, chances > 0.5)
        assert (found.rows, found.positives) == (300, labels.sum())


def test_one_class_has_no_auc():
    found = measure(torch.zeros(3), torch.ones(3), Group())
    assert math.isnan(found.auc) and found.log_loss == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 1}, "Did you mean 'epochs'"),
        ({"model": "xgboost"}, "Choose one of: wide_deep"),
        ({"cross_layers": 2}, "only to model='dcn_v2'"),
        ({"hidden": 64}, "list of widths"),
        ({"dropout": 1}, "below 1"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"model": "custom", "hidden": [4]}, "not your module"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(UsageError, match=message):
        TrainingConfig.create(**settings)

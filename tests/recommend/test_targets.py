"""Held-out rows, regression, several labels, weights, and figures by group."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn import metrics as reference

from flink_gpu.compute.recommend.metrics import measure_groups
from flink_gpu.compute.recommend.scoring import Evaluation
from flink_gpu.errors import DataError, UsageError
from flink_gpu.recommend import Categorical
from tests.recommend.gangs import clicks, run_gang, scores, train
from tests.support.ranks import run_ranks

DEFAULTS = {"dim": None, "batch_size": None, "epochs": None}
PAIR = {"categorical": ["user", "item"], "dense": ["age"]}


def noise(count, seed):
    """Twenty ids a row, which say nothing of its label."""
    random = np.random.default_rng(seed)
    ids = {f"c{at}": random.integers(60, size=count) for at in range(20)}
    return pa.table(ids | {"clicked": random.random(count) < 0.22})


@pytest.mark.parametrize(("rows", "seed"), [(60, 0), (200, 1), (200, 2), (1000, 3)])
def test_ids_that_say_nothing_do_no_worse_than_the_constant(rows, seed):
    table, test = noise(rows, seed), noise(5000, 99)
    model = train(table, features={"categorical": table.column_names[:-1]}, **DEFAULTS)
    constant = reference.log_loss(test["clicked"], np.full(5000, np.mean(table["clicked"])))
    assert reference.log_loss(test["clicked"], scores(model, test)) < constant + 0.002
    assert model.history[0].validation.rows == pytest.approx(rows / 5, abs=2)


def test_what_can_be_learnt_still_is_on_any_number_of_workers(device):
    table, test = clicks(600), clicks(500, seed=1)
    found = [
        scores(train(table, n, features=PAIR, gang={"device": device}, **DEFAULTS), test)
        for n in ((1, 2) if device == "cpu" else (1,))
    ]
    assert reference.log_loss(test["clicked"], found[0]) < 0.05
    np.testing.assert_allclose(found[0], found[-1], atol=0.02)


def test_held_out_rows_are_not_learnt_from():
    table = clicks(300)
    is_held = (np.arange(300) * (5**0.5 - 1) / 2) % 1 < 0.3
    flipped = table.set_column(5, "clicked", pa.array(np.array(table["clicked"]) ^ is_held))
    first, second = (train(each, holdout=0.3, l2=0.01) for each in (table, flipped))
    assert torch.equal(first.vectors("user"), second.vectors("user"))
    assert first.history[0].validation.auc == pytest.approx(1 - second.history[0].validation.auc)


def outcomes(count, seed=0):
    """`bought` is only known where the row was clicked."""
    table, random = clicks(count, seed), np.random.default_rng(seed)
    items, clicked = np.array(table["item"]) - 2**62, np.array(table["clicked"])
    more = {
        "bought": pa.array(np.where(items < 4, "yes", "no"), mask=~clicked),
        "seconds": 5000 + 300 * items + 1000 * clicked + random.normal(0, 50, count),
        "worth": random.integers(0, 4, count),
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | more)


def evaluated(model, table, workers=1, positive=None, weight=None, by=None, k=None):
    evaluation = Evaluation.create(model.features, table.schema, positive, weight, by, k)
    return run_gang(workers, lambda gang: evaluation(gang, model.bundle), {"input": table})[0]


@pytest.mark.parametrize("network", ["wide_deep", "deepfm", "dlrm", "dcn_v2"])
def test_several_labels_share_a_network(network, device):
    labels = {
        "label": ["clicked", "bought", "seconds"],
        "positive": {"bought": "yes"},
        "regression": ["seconds"],
    }
    model = train(
        outcomes(1000), features=PAIR, labels=labels, model=network, epochs=12, dim=8, gang={"device": device}
    )
    test = outcomes(400, seed=1)
    clicked, bought, seconds = scores(model, test, device=device)
    found, is_known = evaluated(model, test, 2, weight="worth"), np.array(test["clicked"])
    worth, truth = np.array(test["worth"]), np.array(test["seconds"])
    assert found["clicked"].auc > 0.99 and found["bought"].accuracy > 0.99 and found["seconds"].rmse < 150
    assert found["bought"].rows == is_known.sum()
    said = test["bought"].drop_null().to_numpy() == "yes"
    pairs = [
        (found["clicked"].log_loss, reference.log_loss(is_known, clicked, sample_weight=worth)),
        (found["bought"].log_loss, reference.log_loss(said, bought[is_known], sample_weight=worth[is_known])),
        (found["seconds"].rmse, reference.mean_squared_error(truth, seconds, sample_weight=worth) ** 0.5),
        (found["seconds"].mae, reference.mean_absolute_error(truth, seconds, sample_weight=worth)),
        (found["seconds"].r2, reference.r2_score(truth, seconds, sample_weight=worth)),
    ]
    np.testing.assert_allclose(*zip(*pairs, strict=True), rtol=2e-3)


def test_a_weighted_row_counts_as_that_many_rows(device):
    table = outcomes(60)
    repeated = table.take(np.repeat(np.arange(60), table["worth"]))
    features = {"categorical": [Categorical(name, hash_buckets=64) for name in ("user", "item")]}
    settings = {
        "features": features,
        "batch_size": 1000,
        "epochs": 5,
        "l2": 0.01,
        "gang": {"device": device},
        "gpu_precision": "fp32",
    }
    weighted, plain = (
        train(table, labels={"label": "clicked", "weight": "worth"}, **settings),
        train(repeated, **settings),
    )
    np.testing.assert_allclose(scores(weighted, table), scores(plain, table), atol=1e-4)
    assert weighted.history[-1].loss == pytest.approx(plain.history[-1].loss, rel=1e-4)
    assert evaluated(plain, table, 3, weight="worth").auc == pytest.approx(evaluated(plain, repeated).auc)


@pytest.mark.parametrize("ranks", [1, 3])
def test_figures_by_group_match_scikit_learn_with_ties(ranks):
    random = np.random.default_rng(0)
    keys, points = (
        random.integers(30, size=400).astype(np.uint64),
        random.integers(6, size=400).astype(np.float32),
    )
    gains = (random.integers(4, size=400) * (random.random(400) < 0.2)).astype(np.float32)
    found = run_ranks(
        ranks,
        lambda group: measure_groups(
            *(each[group.rank :: ranks].copy() for each in (keys, points, gains)), 4, group
        ),
    )[0]
    groups = [keys == key for key in range(30) if gains[keys == key].any()]

    def recall(own):
        above, equal = (
            (compare(points[own][:, None], points[own])).sum(1) for compare in (np.less, np.equal)
        )
        return ((4 - above) / equal).clip(0, 1)[gains[own] > 0].mean()

    assert found["groups"] == len(groups) < 30
    assert found["ndcg"] == pytest.approx(
        np.mean([reference.ndcg_score([gains[own]], [points[own]], k=4) for own in groups])
    )
    assert found["recall"] == pytest.approx(np.mean(list(map(recall, groups))))


def test_an_evaluation_ranks_within_groups():
    table = outcomes(300)
    model = train(table, features=PAIR, labels={"label": "worth", "regression": True})
    found, predicted, users = (
        evaluated(model, table, 2, by="user", k=5),
        scores(model, table),
        np.array(table["user"]),
    )
    gains = np.array(table["worth"])
    expected = [
        reference.ndcg_score([gains[users == user]], [predicted[users == user]], k=5) for user in set(users)
    ]
    best = [(gains[users == user][np.argsort(-predicted[users == user])] > 0) for user in set(users)]
    assert (found.groups, found.ndcg) == (8, pytest.approx(np.mean(expected), abs=1e-3))
    assert found.recall == pytest.approx(np.mean([each[:5].sum() / each.sum() for each in best]), abs=1e-3)


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        ({"label": "seconds"}, DataError, "pass regression=True"),
        ({"label": "age", "regression": True}, DataError, "NULL or not finite"),
        ({"label": "clicked", "weight": "age"}, DataError, "NULL, negative or not finite"),
        ({"label": "bought", "regression": True}, UsageError, "a label of a regression needs"),
        ({"label": "clicked", "regression": ["seconds"]}, UsageError, "regression names 'seconds'"),
        ({"label": "seconds", "regression": True, "positive": 1}, UsageError, "no positive value"),
        ({"label": ["clicked", "clicked"]}, UsageError, "several different"),
    ],
)
def test_labels_that_cannot_be_learnt_are_refused(labels, error, message):
    with pytest.raises(error, match=message):
        train(outcomes(100), features={"categorical": ["user"]}, labels=labels)

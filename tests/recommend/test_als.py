import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from numpy.testing import assert_allclose

from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.compute.recommend import als as als_module
from flink_gpu.compute.recommend.als import AlsSettings, als
from flink_gpu.compute.recommend.top_items import top_items
from flink_gpu.errors import DataError, NumericalError
from tests.linalg.helpers import share_of
from tests.support.ranks import run_ranks


def fit(ranks, device, users, items, ratings, shape, **settings):
    def body(group):
        own = share_of(group, len(ratings))
        columns = (
            torch.tensor(column[own], device=device).tensor_split(2) for column in (users, items, ratings)
        )
        blocks = list(zip(*columns, strict=True))
        return als(group, torch.device(device), lambda: blocks, shape, AlsSettings(**settings))

    return run_ranks(ranks, body)[-1]


def scores_of(factors):
    biases = factors.mean + factors.user_biases[:, None] + factors.item_biases
    return (biases + factors.users @ factors.items.T).cpu().numpy()


@pytest.fixture(scope="module")
def movielens(data):
    """The training and held-out ratings as (users, items, ratings), and the shape."""
    table = np.loadtxt(data / "ml-latest-small" / "ratings.csv", delimiter=",", skiprows=1)
    users, items = (np.unique(table[:, column], return_inverse=True)[1] for column in (0, 1))
    held_out = np.random.default_rng(0).random(len(table)) < 0.2
    parts = [(users[rows], items[rows], table[rows, 2]) for rows in (~held_out, held_out)]
    return *parts, (users.max() + 1, items.max() + 1)


@pytest.fixture
def small():
    random = np.random.default_rng(0)
    return (
        random.integers(12, size=150),
        random.integers(9, size=150),
        random.integers(-1, 6, 150).astype(float),
    )


def test_it_beats_the_best_biases_only_predictor_on_held_out_ratings(device, movielens):
    train, (users, items, ratings), shape = movielens

    def one_hot(users, items):
        parts = [
            scipy.sparse.eye_array(n, format="csr")[ids] for n, ids in zip(shape, (users, items), strict=True)
        ]
        return scipy.sparse.hstack(parts)

    mean, baselines = train[2].mean(), []
    for ridge in (1, 3, 10):
        biases = scipy.sparse.linalg.lsqr(one_hot(*train[:2]), train[2] - mean, damp=ridge**0.5)[0]
        baselines.append(np.sqrt(np.mean((mean + one_hot(users, items) @ biases - ratings) ** 2)))
    error = np.sqrt(np.mean((scores_of(fit(1, device, *train, shape))[users, items] - ratings) ** 2))
    print(f"RMSE {error:.4f}, biases only {min(baselines):.4f}")
    assert error < min(baselines) - 0.01


def test_implicit_recommendations_beat_popularity(device, movielens):
    train, test, shape = movielens
    seen, liked = (
        scipy.sparse.csr_array((np.ones(len(u)), (u, i)), shape=shape) for u, i, _ in (train, test)
    )
    factors = fit(1, device, *train, shape, implicit=True, iterations=5)

    def precision(users, items):
        ranked = list(top_items(users, items, 10, Csr.from_scipy(seen)))
        user, item = (np.concatenate([tile[column] for tile in ranked]) for column in (0, 1))
        assert len(user) == 10 * shape[0]
        assert not seen[user, item].any()
        return liked[user, item].mean()

    found = precision(factors.users, factors.items)
    popular = precision(torch.ones(shape[0], 1), torch.tensor(seen.sum(axis=0)).float()[:, None])
    print(f"precision at 10 {found:.3f}, by popularity {popular:.3f}")
    assert found > 1.4 * popular


@pytest.mark.parametrize("batch_values", [20, 1 << 19])
def test_explicit_users_solve_their_ridge_regressions(device, small, monkeypatch, batch_values):
    monkeypatch.setitem(als_module._BATCH_VALUES, device, batch_values)
    users, items, ratings = small
    factors = fit(2, device, *small, (13, 9), rank=3, iterations=2, regularization=0.05)
    features = np.column_stack([factors.items.cpu(), np.ones(9)])
    targets = ratings - ratings.mean() - factors.item_biases.cpu().numpy()[items]
    for user in range(13):
        rated = features[items[users == user]]
        normal = rated.T @ rated + 0.05 * (len(rated) + 20) * np.eye(4)
        found = [*factors.users[user].tolist(), float(factors.user_biases[user])]
        assert_allclose(found, np.linalg.solve(normal, rated.T @ targets[users == user]), atol=1e-5)


def test_implicit_users_solve_their_weighted_regressions_over_all_items(device, small):
    factors = fit(2, device, *small, (12, 9), rank=3, iterations=2, implicit=True, alpha=2.0)
    events = scipy.sparse.csr_array((small[2], small[:2]))
    items = factors.items.cpu().numpy().astype(float)
    for user, row in enumerate(events.toarray()):
        weighted = items.T * (1 + 2 * abs(row))
        normal = weighted @ items + 0.1 * np.diff(events.indptr)[user] * np.eye(3)
        assert_allclose(factors.users[user].cpu(), np.linalg.solve(normal, weighted @ (row > 0)), atol=1e-4)


@pytest.mark.parametrize("implicit", [False, True])
def test_the_same_answer_on_any_number_of_ranks(device, small, implicit):
    alone, *others = (
        scores_of(fit(ranks, device, *small, (12, 9), rank=3, implicit=implicit)) for ranks in (1, 2, 3)
    )
    assert_allclose(others, [alone, alone], atol=1e-4)


def test_more_ranks_than_users(device):
    factors = fit(3, device, np.array([0]), np.array([0]), np.array([4.0]), (1, 1), rank=2)
    assert_allclose(scores_of(factors), [[4]])


def test_a_user_who_has_seen_nearly_everything_gets_fewer_items():
    seen = Csr.from_scipy(np.array([[0.0, 1, 1], [0, 0, 0]]))
    [(users, items, scores, ranks)] = top_items(torch.ones(2, 1), torch.tensor([[1.0], [3], [2]]), 2, seen)
    assert torch.stack([users, items, scores, ranks]).T.tolist() == [[0, 0, 1, 1], [1, 1, 3, 1], [1, 2, 2, 2]]


@pytest.mark.parametrize("ranks", [1, 3])
def test_what_cannot_be_fitted_is_reported(ranks, small):
    users, items, ratings = small
    with pytest.raises(NumericalError, match="singular"):
        fit(ranks, "cpu", *small, (12, 9), rank=20, regularization=0)
    with pytest.raises(DataError, match="NaN"):
        fit(ranks, "cpu", users, items, ratings * np.nan, (12, 9))
    with pytest.raises(DataError, match="no ratings"):
        fit(ranks, "cpu", users[:0], items[:0], ratings[:0], (0, 0))

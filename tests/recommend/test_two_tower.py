"""Retrieval from clicks alone."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy.special import logsumexp

import flink_gpu as gpu
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.recommend.learning import Learning
from flink_gpu.compute.recommend.pairs import Pairs
from flink_gpu.compute.recommend.serving import Predictor
from flink_gpu.distributed.collectives import Group
from flink_gpu.recommend import History
from tests.recommend.gangs import Share, learn

ITEMS = pa.table(
    {"item": np.arange(60), "kind": [f"k{item % 4}" for item in range(60)], "price": np.arange(60) / 7}
)


def choices(count=1500):
    """User u chooses items of the kind u % 4, the first ones most."""
    random = np.random.default_rng(0)
    users = random.integers(40, size=count)
    items = users % 4 + 4 * (14 * random.random(count) ** 2).astype(int)
    return ITEMS.take(items).append_column("user", pa.array([f"u{user}" for user in users]))


def test_the_loss_is_a_softmax_with_the_items_counts_taken_out():
    table, random = pa.table({"item": [5, 7, 5, 9, 5, 7]}), np.random.default_rng(0)
    pairs = Pairs(("user",), ("item",), 3, 0.5).fitted(Share(table), Group())
    users, items = random.normal(size=(2, 4, 3))
    labels = torch.from_numpy(pairs(table.to_batches()[0][:4])["label"])
    logits = users @ items.T / 0.5 - np.log([3, 2, 3, 1])
    logits[0, 2] = logits[2, 0] = -np.inf
    found = pairs.losses(torch.from_numpy(np.hstack([users, items])).float(), labels)
    np.testing.assert_allclose(found, logsumexp(logits, 1) - logits.diagonal(), atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"hidden": [16], "holdout": 0.2}])
def test_a_history_alone_tells_a_new_users_taste(settings, device):
    table = choices()
    recent = [[item % 4, item % 4 + 4] for item in table["item"].to_pylist()]
    table = table.append_column("recent", pa.array(recent))
    user = ["user", History("recent", "item", length=3)]
    learning = Learning.of_pairs(table.schema, TrainingRequest(), user, "item", dim=8, **settings)
    bundle = learn(learning, TrainingRequest(), table, gang={"device": device}).bundle
    users = Predictor(["user", "recent"], torch.device(device), bundle, side=0)(
        pa.array(["new"] * 4), pa.array([[0], [1], [2], [3]])
    )
    items = Predictor(["item"], torch.device(device), bundle, side=1)(pa.array(range(56)))
    assert ((users @ items.T).argsort(1)[:, -3:] % 4 == np.arange(4)[:, None]).all()


@pytest.fixture(scope="module")
def trained(t_env, tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("towers"), gpu.from_arrow(t_env, choices())
    settings = {"user": "user", "item": ["item", "kind", "price"], "dim": 8, "workers": 2, "output": folder}
    first = gpu.recommend.two_tower(table, **settings, epochs=2)
    assert gpu.recommend.two_tower(table, **settings, epochs=10, resume=True).history[:2] == first.history
    return gpu.recommend.load(folder)


@pytest.mark.parametrize("k", [3, 100])
def test_recommendations_are_the_best_unseen_items(t_env, trained, k):
    everything = pa.table({"user": ["u3"] * 60, "item": np.arange(60)})
    seen = pa.concat_tables([choices(300).select(["user", "item"]), everything])
    users = gpu.from_arrow(t_env, pa.table({"user": [*(f"u{user}" for user in range(40)), "new", None]}))
    items = gpu.from_arrow(t_env, ITEMS)
    rows = gpu.to_arrow(trained.recommend(users, items, k, exclude=gpu.from_arrow(t_env, seen))).to_pylist()
    vectors = np.stack(gpu.to_arrow(trained.item_vectors(items)).sort_by("item")["vector"].to_pylist())
    taken = set(zip(*seen.to_pydict().values(), strict=True))
    for user in gpu.to_arrow(trained.user_vectors(users)).to_pylist():
        points, name = vectors @ user["vector"], user["user"]
        best = [item for item in np.argsort(-points).tolist() if (name, item) not in taken][:k]
        found = sorted((row["item_rank"], row["item"], row["score"]) for row in rows if row["user"] == name)
        expected = [(rank, item, pytest.approx(points[item], abs=1e-5)) for rank, item in enumerate(best, 1)]
        assert found == (expected or [(None, None, None)])
        assert name in (None, "new", "u3") or best[0] % 4 == int(name[1:]) % 4


def test_what_two_towers_cannot_do_is_refused(t_env, trained):
    table, items = gpu.from_arrow(t_env, choices(20)), gpu.from_arrow(t_env, ITEMS)
    for user, item, message in [
        ("user", "price", "must begin with"),
        ("user", ["item", "user"], "in both"),
        ("who", "item", "no column 'who'"),
    ]:
        with pytest.raises(gpu.UsageError, match=message):
            gpu.recommend.two_tower(table, user=user, item=item)
    with pytest.raises(gpu.UsageError, match="already have a column 'item'"):
        trained.recommend(table, items)
    with pytest.raises(gpu.DataError, match="several rows with the same 'item'"):
        trained.recommend(table.select(table.user), table)

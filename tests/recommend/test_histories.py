"""Lists of earlier items, which share the item's table."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score

from flink_gpu.errors import UsageError
from flink_gpu.recommend import Categorical, EmbeddingLayer, EmbeddingTable, History
from tests.recommend.gangs import fit, scores, train


def sessions(count, seed=0):
    """A row is clicked if an item of its kind is among the last twelve. There are 200 items of 20 kinds."""
    random = np.random.default_rng(seed)
    items, earlier = (
        random.integers(200, size=count),
        [random.integers(200, size=n) for n in random.integers(20, size=count)],
    )
    clicked = [item % 20 in own[-12:] % 20 for item, own in zip(items, earlier, strict=True)]
    return pa.table({"item": items, "recent": pa.array(earlier, pa.list_(pa.int64())), "clicked": clicked})


FEATURES = {"categorical": ["item", History("recent", "item", length=12)]}


def test_a_history_holds_its_latest_values_as_the_items_rows():
    table = pa.table(
        {"item": ["a", "a", "b", "b"], "recent": [["a", "c", "b", "c"], None, [], ["z", None, "a"]]}
    )
    features = fit(table, categorical=["item", History("recent", "item", length=3)])
    batch = features(table.to_batches()[0])
    assert features.known["item"].to_pylist() == ["a", "b", "c"]
    assert batch["ids"].tolist() == [[2, 4, 3, 4], [2, 0, 0, 0], [3, 0, 0, 0], [3, 2, 1, 0]]
    np.testing.assert_allclose(batch["dense"][:, 0], [1, 0, 0, 2 / 3])


def test_tables_that_share_rows_train_them_together():
    tables = {"a": EmbeddingTable(4, 2, init_scale=0), "b": EmbeddingTable(4, 2, shares="a")}
    layer = EmbeddingLayer(tables, optimizer="sgd", learning_rate=1)
    layer({"a": torch.tensor([0, 1]), "b": torch.tensor([1, 3])}).concat().sum().backward()
    layer.step()
    assert layer.vectors("a")[:, 0].tolist() == layer.vectors("b")[:, 0].tolist() == [-1, -2, 0, -1]
    with pytest.raises(UsageError, match="a table of the same size"):
        EmbeddingLayer(tables | {"b": EmbeddingTable(5, 2, shares="a")})


def test_attention_finds_what_a_mean_of_the_list_hides(device):
    table, test = sessions(20_000), sessions(2000, seed=1)

    def auc(features):
        model = train(
            table, features=features, dim=16, batch_size=256, epochs=6, hidden=[32], gang={"device": device}
        )
        return roc_auc_score(test["clicked"], scores(model, test, device=device))

    assert auc(FEATURES) > max(0.9, auc({"categorical": ["item", "recent"]}) + 0.2)


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.LazyLinear(1)

    def forward(self, dense, embedded):
        assert set(embedded) == {"item", "all", "recent", "recent*item"}
        return self.head(embedded.concat())


@pytest.mark.parametrize("network", ["wide_deep", "deepfm", "dlrm", "dcn_v2", "custom"])
def test_every_network_takes_a_history_on_any_number_of_workers(network):
    table, modules = sessions(96), [Own()] * (network == "custom")
    features = {"categorical": [*FEATURES["categorical"], Categorical("recent", name="all")]}
    for module in modules:
        module.head(torch.zeros(1, 16))
    settings = {
        "features": features,
        "model": network,
        "shard_rows": 4,
        "request": {"module": next(iter(modules), None)},
    }
    alone, together = (scores(train(table, workers, **settings), table, modules) for workers in (1, 2))
    np.testing.assert_allclose(alone, together, atol=1e-3)


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (History("recent", "recent"), "no categorical feature"),
        (History("item", "item", name="h"), "needs lists of integers"),
    ],
)
def test_a_history_must_fit_its_feature(history, message):
    with pytest.raises(UsageError, match=message):
        fit(sessions(5), categorical=["item", history])

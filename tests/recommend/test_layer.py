import numpy as np
import pytest
import torch
from torch import nn

from flink_gpu.compute.recommend import layer as layers
from flink_gpu.compute.recommend.layer import EmbeddingLayer
from flink_gpu.compute.recommend.table_specs import EmbeddingTable
from flink_gpu.compute.training.batching import Batch, Ragged
from flink_gpu.errors import DataError, UsageError
from flink_gpu.kernels.sparse_update import RULES, SparseOptimizer
from tests.support.ranks import run_ranks

TABLES = {
    "tags": EmbeddingTable(11, 4, pooling="mean"),
    "user": EmbeddingTable(23, 4),
    "tiny": EmbeddingTable(3, 4),
    "bias": EmbeddingTable(23, 1, input="user"),
    "words": EmbeddingTable(5, 4, pooling="sqrtn"),
    "sums": EmbeddingTable(11, 2, pooling="sum", input="tags"),
}
WIDTH = sum(table.dim for table in TABLES.values())


def steps():
    """Lists of rows. The second step has fewer rows than there are ranks."""
    random = np.random.default_rng(0)

    def row():
        tags = random.integers(11, size=random.integers(4)).tolist()
        singles = {"user": int(random.integers(23)), "tiny": int(random.integers(3))}
        lists = {"tags": tags, "words": random.integers(5, size=random.integers(3)).tolist()}
        return (
            singles | lists | {"w": (random.random(len(tags)) + 0.5).tolist(), "y": random.normal(size=WIDTH)}
        )

    return [[row() for _ in range(count)] for count in (13, 1, 8, 9)]


def batch_of(rows, weight=1.0):
    def ragged(name, dtype):
        offsets = torch.tensor([0] + [len(row[name]) for row in rows]).cumsum(0)
        return Ragged(torch.tensor([value for row in rows for value in row[name]], dtype=dtype), offsets)

    batch = Batch(
        {name: torch.tensor([row[name] for row in rows], dtype=torch.int32) for name in ("user", "tiny")}
    )
    batch |= {"tags": ragged("tags", torch.int64), "words": ragged("words", torch.int64)}
    batch["tags.weights"], batch.weight = ragged("w", torch.float32), weight
    return batch


def loss_of(vectors, rows):
    targets = torch.tensor(np.reshape([row["y"] for row in rows], (-1, WIDTH))).to(vectors)
    return (vectors - targets).square().sum(1).mean()


def train(layer, group, schedule):
    own = [rows[group.rank :: group.size] for rows in schedule]
    batches = [
        batch_of(mine, len(mine) * group.size / len(rows)) for mine, rows in zip(own, schedule, strict=True)
    ]
    for index, rows in enumerate(own):
        embedded = layer(batches[index])
        if index % 2 == 0 and index + 1 < len(own):
            layer.prefetch(batches[index + 1])
        loss_of(embedded.concat(list(TABLES)), rows).backward()
        layer.step()
    return {name: layer.vectors(name) for name in TABLES}


def reference(rule):
    """One sparse nn.Embedding for each table, pooled row by row, under torch.optim."""
    start = EmbeddingLayer(TABLES)
    tables = {name: nn.Embedding.from_pretrained(start.vectors(name), False, sparse=True) for name in TABLES}
    kinds = {"adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam, "sgd": torch.optim.SGD}
    options = {"eps": 1e-8} if rule == "adagrad" else {}
    optimizer = kinds[rule]([table.weight for table in tables.values()], lr=0.1, **options)

    def vector(name, row):
        source, pooling = TABLES[name].input or name, TABLES[name].pooling
        found = tables[name](torch.tensor(row[source], dtype=torch.int64))
        if pooling is None:
            return found
        weights = torch.tensor(row["w"]) if source == "tags" else torch.ones(len(found))
        norm = {"sum": 1, "mean": weights.sum(), "sqrtn": weights.norm()}[pooling]
        return (weights / norm) @ found

    for rows in steps():
        optimizer.zero_grad()
        loss_of(
            torch.stack([torch.cat([vector(name, row) for name in TABLES]) for row in rows]), rows
        ).backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    return {name: table.weight.detach() for name, table in tables.items()}


def trained(size, device="cpu", **options):
    def body(group):
        return train(EmbeddingLayer(TABLES, group, device, learning_rate=0.1, **options), group, steps())

    return run_ranks(size, body)


@pytest.mark.parametrize("rule", RULES)
def test_every_placement_trains_as_separate_torch_tables_do(device, rule):
    expected = trained(1, optimizer=rule)[0] if rule == "rowwise_adagrad" else reference(rule)
    for size, options in [
        (1, {}),
        (1, {"device_budget": 150}),
        (2, {"shard_rows": 10}),
        (2, {"shard_rows": 10, "device_budget": "0.4kb", "deduplicate": False}),
        (3, {}),
        (4, {"shard_rows": 1}),
    ]:
        for found in trained(size, device, optimizer=rule, **options):
            torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (2, 3), (2, 4), (4, 2)])
def test_state_reshards_with_its_optimizer_even_a_3_row_table_on_4_ranks(before, after, monkeypatch):
    monkeypatch.setattr(layers, "_PIECE_VALUES", 12)
    options = {"optimizer": "adam", "learning_rate": 0.1, "shard_rows": 1}

    def first_half(group):
        layer = EmbeddingLayer(TABLES, group, device_budget=500, **options)
        train(layer, group, steps()[:2])
        return layer.state_dict()

    def second_half(group):
        layer = EmbeddingLayer(TABLES, group, seed=1, **options)
        layer.load_shards(states)
        return train(layer, group, steps()[2:])

    states = run_ranks(before, first_half)
    torch.testing.assert_close(run_ranks(after, second_half)[-1], reference("adam"), atol=2e-5, rtol=1e-4)
    with pytest.raises(UsageError, match="lacks rows"):
        EmbeddingLayer(TABLES, **options).load_state_dict(states[0])


def test_one_update_serves_all_tables_of_a_width_and_all_lookups_of_a_step(monkeypatch):
    sizes, step = [], SparseOptimizer.step
    monkeypatch.setattr(SparseOptimizer, "step", lambda *each: (sizes.append(len(each[1])), step(*each)))
    tables = {f"t{number}": EmbeddingTable(5, 8, init_scale=0) for number in range(50)}
    layer = EmbeddingLayer(tables, optimizer="sgd", learning_rate=1)
    for _ in range(2):
        layer({"ids": torch.ones(3, 50, dtype=torch.int64)}).stack().sum().backward()
    layer.step()
    assert sizes == [300] and layer.vectors("t49")[:, 0].tolist() == [0, -6, 0, 0, 0]


def test_each_distinct_id_crosses_the_wire_once():
    def body(group):
        sent = []
        for deduplicate in (True, False):
            layer = EmbeddingLayer({"x": EmbeddingTable(8, 4)}, group, shard_rows=1, deduplicate=deduplicate)
            layer({"x": torch.tensor([0, 1] * 10)})["x"].sum().backward()
            layer.step()
            sent.append((layer.traffic.ids, layer.traffic.vectors, layer.traffic.gradients))
        return sent

    assert run_ranks(2, body) == [[(4, 16, 16), (40, 160, 160)]] * 2


def test_the_cache_keeps_hot_rows_within_its_budget(device):
    layer = EmbeddingLayer(
        {"x": EmbeddingTable(10_000, 4)}, device=device, optimizer=None, device_budget=1600
    )
    expected = layer.vectors("x")
    for cold in torch.arange(50, 1850).split(30):
        ids = torch.cat([torch.arange(50), cold])
        assert torch.equal(layer({"x": ids})["x"].cpu(), expected[ids])
    assert layer.cache_hit_rate > 0.97 * 50 / 80
    assert layer._packs[0].store.table.nbytes <= 1600


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tiny": torch.tensor([3])}, DataError, "'tiny' holds the id 3, but its table has rows 0 to 2"),
        ({"words": (torch.tensor([-1]), torch.tensor([0, 1]))}, DataError, "'words' holds the id -1"),
        ({"words": (torch.tensor([1]), torch.tensor([0, 2]))}, DataError, "malformed"),
        ({"words": torch.tensor([[1]])}, UsageError, "ragged="),
        ({"user": torch.tensor([1, 2])}, DataError, "one id a row"),
        ({"user": ["ann"]}, UsageError, "fit_features"),
    ],
)
def test_bad_batches(change, error, message):
    with pytest.raises(error, match=message):
        EmbeddingLayer(TABLES)(batch_of(steps()[1]) | change)


def test_a_step_leaves_a_gradient_that_others_share_intact():
    tables, ids = {"x": EmbeddingTable(2, 4, init_scale=0)}, {"x": torch.tensor([1, 1, 1])}
    first, second = (EmbeddingLayer(tables, optimizer="sgd", learning_rate=1) for _ in range(2))
    (first(ids).concat() + second(ids).concat()).backward(gradient := torch.ones(3, 4))
    for layer in (first, second):
        layer.step()
        assert layer.vectors("x")[:, 0].tolist() == [0, -3]
    assert gradient.eq(1).all()

import datetime
import decimal
import itertools
import time

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from flink_gpu.compute.training.dealing import Schedule, moves
from flink_gpu.errors import DataError, UsageError
from tests.training.gangs import alone, samples

both_inputs = pytest.mark.parametrize("kind", ["stream", "stored"])


def ids_of(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


@both_inputs
def test_each_type_arrives_in_its_own_form(kind, device):
    day = datetime.date(2020, 2, 29)
    table = pa.table(
        {
            "small": pa.array([1, 2, 3], pa.int8()),
            "flag": [True, False, True],
            "price": [decimal.Decimal("1.25")] * 3,
            "image": [[[1.0, 2.0], [3.0, float("nan")]]] * 3,
            "tokens": [[1, 2], [], [3]],
            "text": ["a", None, "ü"],
            "words": [["a"], ["b"], ["c"]],
            "day": [day] * 3,
        }
    )

    def loop(ctx):
        [batch] = ctx.batches(8, ragged=["tokens"])
        assert {batch["image"].device.type, *(part.device.type for part in batch["tokens"])} == {device}
        return batch, batch["tokens"].padded(-1)

    batch, padded = alone(loop, device=device, **{kind: table})
    assert batch.rows == 3
    torch.testing.assert_close(batch["small"], torch.tensor([1, 2, 3], dtype=torch.int8))
    torch.testing.assert_close(batch["flag"], torch.tensor([True, False, True]))
    torch.testing.assert_close(batch["price"], torch.full((3,), 1.25, dtype=torch.float64))
    np.testing.assert_array_equal(batch["image"], table["image"].to_pylist())
    assert [part.tolist() for part in batch["tokens"]] == [[1, 2, 3], [0, 2, 2, 3]]
    assert padded.tolist() == [[1, 2], [-1, -1], [3, -1]]
    assert (batch["text"], batch["words"], batch["day"]) == (
        ["a", None, "ü"],
        [["a"], ["b"], ["c"]],
        [day] * 3,
    )


@both_inputs
@given(st.integers(0, 200), st.integers(1, 50), st.sampled_from([0, 2, 30, 10**9]), st.booleans())
def test_every_row_comes_once_and_whole(kind, device, count, size, shuffle_buffer, drop_last):
    points = pa.array([[[i, -i]] * (i % 3) for i in range(count)], pa.list_(pa.list_(pa.int32())))
    table = (
        samples(count).append_column("points", points).append_column("name", [list(map(str, range(count)))])
    )
    options = {"shuffle_buffer": shuffle_buffer, "drop_last": drop_last, "ragged": "points"}
    batches = alone(lambda ctx: list(ctx.batches(size, **options)), device=device, **{kind: table})

    full, rest = divmod(count, size)
    assert [batch.rows for batch in batches] == [size] * full + [rest] * (rest > 0 and not drop_last)
    ids = ids_of(batches)
    assert len(set(ids)) == len(ids)
    assert shuffle_buffer or ids == list(range(len(ids)))
    for batch in batches:
        values, offsets = batch["points"]
        for at, row in enumerate(table.take(batch["id"].numpy()).to_pylist()):
            assert batch["x"][at].tolist() == row["x"]
            assert batch["name"][at] == row["name"]
            assert values[offsets[at] : offsets[at + 1]].tolist() == row["points"]


@pytest.mark.parametrize("window_bytes", [1, 1 << 30])
def test_a_stored_table_is_mixed_anew_in_each_pass_by_the_seed(monkeypatch, window_bytes):
    monkeypatch.setattr("flink_gpu.compute.training.persisted_input._WINDOW_BYTES", window_bytes)

    def loop(ctx):
        return [ids_of(ctx.batches(100, shuffle_buffer=500)) for _ in range(2)]

    first, second = alone(loop, stored=samples(5000))
    assert first != second and sorted(first) == sorted(second)
    assert abs(np.corrcoef(first, range(5000))[0, 1]) < 0.2
    assert len({row // 500 for row in first[:100]}) >= 6
    assert alone(loop, stored=samples(5000)) == [first, second]
    assert alone(loop, stored=samples(5000), seed=1)[0] != first


def test_a_shuffled_stream_flows_before_its_end():
    endless = (samples(50, start).to_batches()[0] for start in itertools.count(0, 50))
    ids = alone(
        lambda ctx: ids_of(itertools.islice(ctx.batches(10, shuffle_buffer=200), 100)), stream=endless
    )
    assert len(set(ids)) == 1000
    assert 100 < np.std(np.array(ids) - np.arange(1000)) < 300


def test_a_stream_continues_after_a_peek_with_the_new_options(device):
    def loop(ctx):
        peeked = ids_of([next(iter(ctx.batches(1)))])
        return peeked, ids_of(ctx.batches(64, shuffle_buffer=1000))

    peeked, rest = alone(loop, stream=samples(300), device=device)
    assert peeked == [0] and sorted(rest) == list(range(1, 300))
    assert max(rest[:20]) > 150


@both_inputs
def test_a_batch_is_the_loops_own_copy(kind):
    table = samples(20)

    def loop(ctx):
        weight = torch.ones(4, requires_grad=True)
        sum((batch["x"].mul_(2) * weight).sum() for batch in ctx.batches(5)).backward()
        return weight.grad

    gradient = alone(loop, **{kind: table})
    assert table.equals(samples(20))
    np.testing.assert_allclose(gradient, 2 * np.sum(table["x"].to_pylist(), axis=0), atol=1e-5)


def test_a_slow_loop_stops_the_reading_and_rows_are_read_ahead():
    read = []

    def source():
        while True:
            read.append(10)
            yield samples(10).to_batches()[0]

    def loop(ctx):
        for _ in ctx.batches(10, prefetch=3):
            deadline = time.monotonic() + 10
            while sum(read) < 50 and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.1)
            return sum(read)

    assert 50 <= alone(loop, stream=source()) <= 60


def test_batches_are_a_dataset():
    def loop(ctx):
        dataset = ctx.batches(8, columns=["id"])
        return isinstance(dataset, IterableDataset), list(DataLoader(dataset, batch_size=None))

    is_dataset, batches = alone(loop, stream=samples(20))
    assert is_dataset and ids_of(batches) == list(range(20)) and list(batches[0]) == ["id"]


@both_inputs
@pytest.mark.parametrize(
    ("values", "options", "error", "message"),
    [
        ([[1, 2], [3, 4], [5]], {}, DataError, r"'v' holds an array of 1 values after arrays of 2 \(row 3 "),
        ([[1, 2]] * 37 + [[5]], {}, DataError, r"(?s)row 38 .*ragged=\['v'\]"),
        ([1, None], {}, DataError, "'v' holds a NULL in row 2"),
        ([[1], None], {"ragged": ["v"]}, DataError, "'v' holds a NULL in row 2"),
        ([[1, None]], {}, DataError, "'v' holds a NULL inside an array"),
        ([[[1], [2, 3]]], {"ragged": ["v"]}, DataError, "Only the outermost length may vary"),
        ([1], {"ragged": ["v"]}, UsageError, "not an array of numbers"),
        ([1], {"columns": ["w"]}, UsageError, r"no column 'w'. Its columns are v"),
        ([1], {"columns": []}, UsageError, "at least one name"),
        ([1], {"size": 0}, UsageError, "size of ctx.batches .* at least 1"),
        ([1], {"shuffle_buffer": True}, UsageError, "shuffle_buffer .* not True"),
    ],
)
def test_bad_input_is_named(kind, values, options, error, message):
    with pytest.raises(error, match=message):
        alone(lambda ctx: list(ctx.batches(**{"size": 4} | options)), **{kind: pa.table({"v": values})})


def test_a_second_pass_over_a_stream_says_how_to_get_epochs():
    with pytest.raises(UsageError, match=r"gpu.persist\(table\), or call gpu.train once for each epoch"):
        alone(lambda ctx: [list(ctx.batches(4)) for _ in range(2)], stream=samples(8))


def test_nested_passes_are_refused():
    with pytest.raises(UsageError, match="cannot be nested"):
        alone(lambda ctx: [list(ctx.batches(4)) for _ in ctx.batches(4)], stored=samples(8))


@settings(max_examples=400)
@given(st.integers(0, 300), st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_a_schedule_deals_every_row_and_avoids_empty_batches(rows, size, ranks, drop_last):
    schedule = Schedule.of(rows, size, ranks, drop_last)
    steps = [schedule.sizes(step) for step in range(schedule.steps)]
    assert sum(map(sum, steps)) == (rows - rows % (size * ranks) if drop_last else rows)
    assert all(max(step) <= size and max(step) - min(step) <= 1 for step in steps)
    assert size == 1 or rows < ranks or all(min(step) > 0 for step in steps)
    # BatchNorm needs two rows, wherever the steps have enough for that.
    assert ranks == 1 or rows < 2 * ranks * len(steps) or all(min(step) > 1 for step in steps)
    owners = [rank for step in steps for rank, count in enumerate(step) for _ in range(count)]
    assert schedule.owners(rows // 3, rows).tolist() == (owners + [-1] * rows)[rows // 3 : rows]


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6))
def test_moves_fill_every_rank(held):
    sizes = [sum(held) // len(held)] * len(held)
    for giver, taker, rows in moves(held, sizes):
        held[giver] -= rows
        held[taker] += rows
    assert min(held) >= sizes[0]


@pytest.mark.parametrize("source", ["stream", "stored"])
def test_a_transform_makes_what_batches_hold(source):
    def repeated(rows):
        ids = rows["id"].to_numpy()
        return {"id": ids, "copies": (np.repeat(ids, ids % 3), np.append(0, np.cumsum(ids % 3)))}

    def loop(ctx):
        batches = list(ctx.batches(16, shuffle_buffer=20, transform=repeated))
        return [
            torch.cat([batch["id"] for batch in batches]),
            torch.cat([b["copies"].values for b in batches]),
        ]

    ids, copies = alone(loop, **{source: samples(50)})
    assert sorted(ids.tolist()) == list(range(50)) and torch.equal(copies, ids.repeat_interleave(ids % 3))
    with pytest.raises(DataError, match="does not have the batch's 37 rows"):
        alone(lambda ctx: list(ctx.batches(4, transform=lambda rows: {"x": [1]})), **{source: samples(50)})

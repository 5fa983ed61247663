import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from flink_gpu.compute.recommend import feature_fitting, parquet_rows
from flink_gpu.compute.recommend.features import Features
from flink_gpu.compute.recommend.specs import Bucketed, Categorical, Cross, Dense, FeatureSpecs
from flink_gpu.errors import DataError, StorageError, UsageError
from flink_gpu.formats.listing import find_files
from flink_gpu.kernels import category_keys
from tests.recommend.gangs import FEATURES, Share, clicks, fit
from tests.support.ranks import run_ranks

MASK = 2**64 - 1
WORDS = st.sampled_from([None, "", "a", "b", "é", "a\0", "a longer word"])


@pytest.fixture(params=["c", "numpy"])
def kernels(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(category_keys, "_native", lambda: None)


def encode(features, **columns):
    return features(pa.record_batch(columns))


def as_lists(pair):
    return [part.tolist() for part in np.split(pair[0], pair[1][1:-1])]


def comparable(encoded):
    return {
        name: as_lists(each) if isinstance(each, tuple) else each.tolist() for name, each in encoded.items()
    }


def bucket_of(value, buckets):
    key = value & MASK if isinstance(value, int) else 0xCBF29CE484222325
    for byte in b"" if isinstance(value, int) else value.encode():
        key = (key ^ byte) * 0x100000001B3 & MASK
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & MASK
    key = (key ^ key >> 27) * 0x94D049BB133111EB & MASK
    return 1 + (key ^ key >> 31) % buckets


def test_strings_hash_to_the_published_fnv_values(kernels):
    found = category_keys.hash_strings(pa.array(["skipped", "", "a", "foobar"])[1:])
    assert found.tolist() == [0xCBF29CE484222325, 0xAF63DC4C8601EC8C, 0x85944171F73967E8]


@pytest.mark.parametrize("values", [["a", "é", "", None], [0, -1, 2**63 - 1, -(2**63), 2**53 + 1, None]])
def test_hashing_is_stable(kernels, values):
    features = fit(pa.table({"x": values}), categorical=Categorical("x", hash_buckets=1_000_003))
    expected = [0 if value is None else bucket_of(value, 1_000_003) for value in values]
    assert encode(features, x=values)["ids"][:, 0].tolist() == expected


@given(st.lists(st.none() | st.lists(WORDS, max_size=3), min_size=1, max_size=12), st.integers(1, 3))
def test_vocabularies_match_counting_in_python(kernels, lists, min_count):
    column = pa.array(lists, pa.list_(pa.string()))
    features = fit(pa.table({"x": column}), categorical=Categorical("x", min_count=min_count, max_size=4))
    counts = Counter(word for row in lists for word in row or () if word is not None)
    kept = sorted((word for word in counts if counts[word] >= min_count), key=lambda w: (-counts[w], w))[:4]
    rows = {None: 0} | {word: row for row, word in enumerate(kept, 2)}
    expected = [[rows.get(word, 1) for word in ([None] if row is None else row)] for row in lists]
    assert as_lists(encode(features, x=column[1:])["x.ids"]) == (expected[1:] or [[]])
    assert features.tables()["x"].rows == 2 + len(kept)


def test_every_arrow_layout_gives_the_same_rows(kernels):
    words = pa.array(["b", None, "a", "new", "b", "b"])
    features = fit(pa.table({"x": ["b", "b", "b", "a", "a", "rare"]}), categorical="x")
    in_dictionary = pa.DictionaryArray.from_arrays(pa.array([0, 1, 2, 3, 0, 0], pa.int8()), words[:4])
    for column in (words, words.cast(pa.large_string()), words.dictionary_encode(), in_dictionary):
        assert encode(features, x=column)["ids"][:, 0].tolist() == [2, 0, 3, 1, 2, 2]
        assert encode(features, x=column[4:5])["ids"].tolist() == [[2]]
    assert encode(features, x=pa.nulls(2, pa.string()).dictionary_encode())["ids"].tolist() == [[0], [0]]


def test_integers_that_floats_would_merge_stay_apart(kernels):
    ids = [2**63 - 1, 2**63 - 2, -1, 7]
    features = fit(pa.table({"x": ids}), categorical=Categorical("x", min_count=1))
    assert encode(features, x=[*ids, 0])["ids"][:, 0].tolist() == [5, 4, 2, 3, 1]
    assert encode(features, x=pa.array([7, -1], pa.int8()))["ids"][:, 0].tolist() == [3, 2]


def test_unsigned_ids_have_the_same_rows_in_parquet_and_in_flink():
    ids = pa.array([2**64 - 1, 2**64 - 2, 3, None], pa.uint64())
    decimals = ids.cast(pa.decimal128(20, 0))
    features = fit(pa.table({"x": decimals}), categorical=Categorical("x", min_count=1))
    for column in (ids, decimals):
        assert encode(features, x=column)["ids"][:, 0].tolist() == [3, 2, 4, 0]


@given(st.lists(st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1), max_size=40))
def test_deduplication_matches_torch(ids):
    ids = torch.tensor(ids, dtype=torch.int64)
    assert all(map(torch.equal, category_keys.deduplicate(ids), torch.unique(ids, return_inverse=True)))


def test_dense_values_are_standardised_and_gaps_are_the_mean():
    values = 1e9 + np.random.default_rng(0).normal(size=200)
    logs = np.log1p(values - values.min())
    table = pa.table(
        {"x": values, "y": values - values.min(), "same": [3] * 200, "v": [[1, 2], [3, 2]] * 100}
    )
    features = fit(table, dense=["x", Dense("y", transform="log"), Dense("same", transform="none"), "v"])
    expected = [(values - values.mean()) / values.std(), (logs - logs.mean()) / logs.std()]
    expected += [[3] * 200, [-1, 1] * 100, [0] * 200]
    assert_allclose(features(table.to_batches()[0])["dense"].T, expected, atol=1e-5)
    odd = [None, float("nan"), float("inf")]
    found = encode(features, x=odd, y=odd, same=odd, v=[None, [None, 2], [1e300, 2]])["dense"]
    assert found.tolist() == [[0, 0, 3, 0, 0], [0, 0, 3, 0, 0], [10, 10, 3, 10, 0]]
    with pytest.raises(DataError, match="vector of 1 values beside vectors of 2"):
        encode(features, x=[1], y=[1], same=[1], v=[[1]])


def test_buckets_hold_equal_shares_and_a_common_value_takes_one():
    spread = np.random.default_rng(0).lognormal(size=1000)
    table = pa.table({"x": spread, "y": np.where(np.arange(1000) < 910, 0, spread)})
    features = fit(table, dense=[Bucketed("x", 10), Bucketed("y", 10)])
    ids = features(table.to_batches()[0])["ids"]
    assert np.bincount(ids[:, 0]).tolist() == [0] + [100] * 10
    assert np.bincount(ids[:, 1]).tolist() == [0, 910] + [10] * 9
    odd = [None, float("nan"), -1e9, float("inf")]
    assert encode(features, x=odd, y=odd)["ids"][:, 0].tolist() == [0, 0, 1, 10]


def test_crosses_tell_all_combinations_apart():
    columns = {"a": [1, 2, None, 1], "b": [[2, 1], [1], None, []], "c": ["x|y", "x", "x", "x"]}
    features = fit(
        pa.table(columns),
        categorical=["a", "b", Categorical("c", separator="|")],
        crosses=[Cross(["a", "b", "c"], min_count=1)],
    )
    crossed = as_lists(encode(features, **columns)["a*b*c.ids"])
    assert list(map(len, crossed)) == [4, 1, 1, 0]
    assert sorted(row for rows in crossed for row in rows) == list(range(2, 8))
    again = encode(features, a=[1, 2, 1], b=[[1], [2], [1]], c=["y", "x", ""])
    assert as_lists(again["a*b*c.ids"]) == [[crossed[0][3]], [1], []]


def test_weights_follow_their_values():
    columns = {"x": [["a", "b"], None, ["a"], []], "w": [[2.0, None], [9.0], None, []]}
    features = fit(pa.table(columns), categorical=Categorical("x", weights="w"))
    assert as_lists(encode(features, **columns)["x.weights"]) == [[2, 1], [1], [1], []]
    for weights, message in (([[1.0]], "1 weights for a list of 2"), ([[1, float("nan")]], "not finite")):
        with pytest.raises(DataError, match=message):
            encode(features, x=[["a", "b"]], w=weights)


def test_ranks_fit_what_one_does_and_it_survives_storage(monkeypatch):
    monkeypatch.setattr(feature_fitting, "_SAMPLE_ROWS", 50)
    monkeypatch.setattr(feature_fitting, "_UNMERGED_VALUES", 4)
    table = clicks()
    specs, rows = FeatureSpecs.create(table.schema, **FEATURES), table.to_batches()[0]
    shared = run_ranks(
        3, lambda group: feature_fitting.fit_features(Share(table).share(group.rank, 3), group, specs, None)
    )
    alone = fit(table, **FEATURES)
    for other in (*shared, Features.from_arrays(*alone.to_arrays()), pickle.loads(pickle.dumps(alone))):
        assert comparable(other(rows)) == comparable(alone(rows))


@pytest.mark.parametrize(
    ("values", "positive", "expected"),
    [
        (["<=50K", ">50K"], ">50K", [0, 1]),
        ([True, False], None, [1, 0]),
        ([True, False], False, [0, 1]),
        ([1.0, 0.0], None, [1, 0]),
        ([-1, 1], np.int64(-1), [1, 0]),
        (pa.array([0.1, 0.2], pa.float32()), 0.1, [1, 0]),
    ],
)
def test_labels(values, positive, expected):
    columns = {"x": [1, 2], "y": values}
    assert encode(fit(pa.table(columns), "y", positive, dense="x"), **columns)["label"].tolist() == expected


@pytest.mark.parametrize(
    ("values", "positive", "error", "message"),
    [
        (["no", "yes", "maybe"], "yes", DataError, "third value: it holds 'maybe', 'no', 'yes'"),
        (["no", "yes", "no"], "Yes", DataError, "but not positive='Yes'"),
        (["no", "yes", "no"], None, UsageError, "as positive="),
        (["no", "yes", "no"], 1, UsageError, "holds strings"),
        ([0, 1, 5], None, DataError, "holds 0, 1, 5, but must be 0 or 1"),
        ([0, 1, None], None, DataError, "NULL"),
        ([0, 1, float("nan")], None, DataError, "NaN"),
        ([1, 1, 1], None, DataError, "nothing to learn"),
    ],
)
def test_bad_labels(values, positive, error, message):
    with pytest.raises(error, match=message):
        fit(pa.table({"x": [1, 2, 3], "y": values}), "y", positive, dense="x")


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (dict, "Name features"),
        (lambda: {"dense": ["height"]}, "no column 'height'"),
        (lambda: {"dense": ["user"]}, "holds strings, but a dense feature"),
        (lambda: {"categorical": ["age"]}, "holds floats"),
        (lambda: {"categorical": ["user", "user"]}, "Two features are named 'user'"),
        (lambda: {"categorical": [Dense("age")]}, "a name, Categorical or History"),
        (lambda: {"categorical": ["user"], "crosses": ("user", "item")}, r"as in \[\('a', 'b'\)\]"),
        (lambda: {"categorical": ["user"], "crosses": [("user", "item")]}, "names 'item'"),
        (lambda: {"crosses": [("user", "user")]}, "two or more different"),
        (lambda: {"categorical": Categorical("user", weights="shares")}, "Only a list"),
        (lambda: {"categorical": Categorical("user", hash_buckets=9, min_count=2)}, "no vocabulary"),
        (lambda: {"categorical": Categorical("user", hash_buckets=0)}, "hash_buckets must be"),
    ],
)
def test_bad_features(features, message):
    with pytest.raises(UsageError, match=message):
        FeatureSpecs.create(clicks(5).schema, **features())


def test_parquet_is_read_in_any_range_with_strings_in_their_dictionaries(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_rows, "_BATCH_VALUES", 100)
    table, paths = clicks(), [tmp_path / "0.parquet", tmp_path / "1.parquet"]
    pq.write_table(table[:150], paths[0], row_group_size=60)
    pq.write_table(table[150:], paths[1], dictionary_pagesize_limit=1, write_batch_size=4)
    features = fit(table, **FEATURES)
    rows = parquet_rows.ParquetRows(find_files(paths), features.columns)
    assert rows.holds(table.schema) and not rows.holds(table.schema.set(1, pa.field("user", pa.int64())))
    done = 37
    for batch in rows.slice(37, 181).arrow():
        assert pa.types.is_dictionary(batch["user"].type) and len(batch) < 60
        assert pa.types.is_dictionary(batch["tags"].type.value_type)
        assert comparable(features(batch)) == comparable(
            features(table.slice(done, len(batch)).to_batches()[0])
        )
        done += len(batch)
    assert done == 181
    refitted = run_ranks(1, lambda group: feature_fitting.fit_features(rows, group, features.specs, None))[0]
    assert refitted.known == features.known
    paths[1].write_bytes(b"rewritten")
    with pytest.raises(StorageError, match="changed after"):
        list(rows.arrow())


def test_parquet_strings_without_a_dictionary_are_read_as_they_are(tmp_path):
    pq.write_table(clicks(20), path := tmp_path / "plain.parquet", use_dictionary=False)
    [batch] = parquet_rows.ParquetRows(find_files(path), ["user"]).arrow()
    assert batch["user"].equals(clicks(20)["user"].chunk(0))

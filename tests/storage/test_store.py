import os
import random
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import flink_gpu as gpu
from flink_gpu.cli import cache
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.cache import CacheKey, Tier
from flink_gpu.storage.cleanup import collect
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.worker.sources import assign_splits
from tests.support.stores import generations, read, write


def save(store, values, name="t", block_bytes=64):
    return write(store, {"n": pa.array(values, pa.int64())}, name, block_bytes=block_bytes)


def load(store, name="t"):
    return read(store, name)["n"].to_pylist()


@given(rows=st.integers(0, 60), shares=st.integers(1, 7))
def test_shares_hold_each_row_once_and_in_order(store, rows, shares):
    table = StoredRows(save(store, range(rows)))
    parts = [table.share(share, shares).to_arrow()["n"].to_pylist() for share in range(shares)]
    assert [value for part in parts for value in part] == list(range(rows))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


@given(sizes=st.lists(st.integers(0, 10**9)), shares=st.integers(1, 9))
def test_every_split_has_a_share_in_order(sizes, shares):
    owners = assign_splits(sizes, shares)
    assert len(owners) == len(sizes) and owners == sorted(owners) and set(owners) <= set(range(shares))


@pytest.mark.parametrize("name", ["../escape", "/etc/passwd", "a/b", ".", "ü `'\"\0", "x" * 5000])
def test_names_are_never_paths(store, name):
    save(store, [7], name)
    assert load(store, name) == [7] and store.names() == [name]
    assert sorted(os.listdir(store.root)) == ["generations", "leases", "names", "versions"]


@given(data=st.data())
def test_a_flipped_bit_is_reported_with_its_file_or_changes_nothing(tmp_path_factory, data):
    store = BlockStore(str(tmp_path_factory.mktemp("flipped")))
    save(store, range(20))
    files = sorted(file for file in Path(store.root).rglob("*.*") if file.suffix in (".json", ".arrows"))
    file = files[data.draw(st.integers(0, len(files) - 1))]
    contents = bytearray(file.read_bytes())
    contents[data.draw(st.integers(0, 10**6)) % len(contents)] ^= 1 << data.draw(st.integers(0, 7))
    file.write_bytes(contents)
    collect(store)
    assert len(generations(store)) == 2
    try:
        assert load(store) == list(range(20)) and file.suffix == ".json"
    except gpu.StorageError as failure:
        assert f"{file} is damaged" in str(failure)


def test_a_newer_format_asks_for_an_upgrade(store):
    folder = store.folder(save(store, [1]).generation)
    folder.write_record("manifest.json", {"format": 99})
    with pytest.raises(gpu.StorageError, match=r"format 99.*Upgrade"):
        load(store)


def test_the_least_recently_used_leave_first():
    tier = Tier(budget=3)
    keys = {name: CacheKey("root", "generation", name) for name in "abcde"}
    for name in "abc":
        tier.put(keys[name], name, 1)
    tier.get(keys["a"])
    tier.put(keys["d"], "d", 1)
    tier.put(keys["e"], "too large", 4)
    assert {key.file for key in tier.keys()} == {"a", "c", "d"}  # noqa: SIM118


def scan(tier, keys):
    """The part of a pass's reads that hit."""
    missed = [tier.put(key, "block", 1) for key in keys if tier.get(key) is None]
    return 1 - len(missed) / len(keys)


@pytest.mark.parametrize("shuffles", [False, True])
def test_repeated_scans_keep_most_of_a_table_that_does_not_fit(shuffles):
    tier, keys = Tier(budget=100), [CacheKey("root", "generation", str(block)) for block in range(120)]
    orders = (random.Random(seed).sample(keys, len(keys)) if shuffles else keys for seed in range(8))
    assert min([scan(tier, order) for order in orders][1:]) >= 0.75


def test_a_table_that_is_read_again_takes_over_from_one_that_is_not():
    tier = Tier(budget=100)
    first, second = ([CacheKey("root", name, str(block)) for block in range(90)] for name in "ab")
    assert [scan(tier, keys) for keys in (first, second, second)] == [0, 0, 1]
    assert [scan(tier, first) for _ in range(4)][-1] == 1


def test_the_cache_command_lists_and_drops(store):
    save(store, range(1200), "[red]mine", block_bytes=1 << 20)
    run = CliRunner(env={"COLUMNS": "200"}).invoke
    listing = run(cache.app, ["list", "--dir", store.root]).output
    assert "[red]mine" in listing and "1,200" in listing and "n BIGINT" in listing
    assert run(cache.app, ["drop", "[red]mine", "--dir", store.root]).exit_code == 0
    assert not generations(store)
    assert "No table named" in str(run(cache.app, ["drop", "[red]mine", "--dir", store.root]).exception)

"""What is kept, what is deleted, and where the folder is."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import flink_gpu as gpu
from flink_gpu.cli import cache
from flink_gpu.runtime.types import parse_type, schema_to_json
from flink_gpu.storage import leases
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.cleanup import collect
from flink_gpu.storage.folders import Folder, MissingFileError
from flink_gpu.storage.following import Follower
from flink_gpu.storage.location import open_store
from flink_gpu.storage.table_rows import StoredRows
from tests.support.stores import block_files, generations, read, write

FORMAT_1 = Path(__file__).parents[1] / "samples" / "persisted-v1"


def values(manifest):
    return StoredRows(manifest).to_arrow()["n"].to_pylist()


def test_a_replaced_version_lasts_as_long_as_its_readers(store):
    write(store, {"n": [1]})
    with store.resolve("t") as old:
        new = write(store, {"n": [2]})
        collect(store)
        assert (values(old), values(new)) == ([1], [2])
    collect(store)
    assert generations(store) == {new.generation, *new.generations}


@pytest.mark.parametrize("name", [None, "t", "never committed"])
def test_a_killed_writer_leaves_nothing(store, name):
    write(store, {"n": [1]})
    before = generations(store)
    program = (
        "import os, sys, pyarrow as pa; from flink_gpu.storage.block_store import BlockStore; "
        "s = BlockStore(sys.argv[1]); "
        f"s.write_block(s.begin({name!r}).generation, pa.record_batch({{'n': [2]}})); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", program, store.root])
    assert generations(store) > before
    collect(store)
    assert generations(store) == before and store.names() == ["t"]


@pytest.mark.parametrize(
    "holder",
    [
        {"machine": "elsewhere", "pid": 1, "start": 1},
        {"machine": leases._machine(), "pid": 1, "start": -1, "grace": 60},
    ],
    ids=["of another machine", "of a dead worker whose job may come back"],
)
def test_a_lease_holds_until_it_expires(store, holder):
    old = write(store, {"n": [1]})
    write(store, {"n": [2]})
    lease = Path(store.root, "leases", f"{old.generation}.{'0' * 32}")
    lease.write_text(json.dumps(holder))
    collect(store)
    assert values(old) == [1]
    os.utime(lease, (0, 0))
    collect(store)
    assert len(block_files(store)) == 1


def test_what_a_savepoint_needs_stays_until_it_is_released(store):
    old = write(store, {"n": [1]})
    leases.keep(store.leases, old.generation, "scan-0-savepoint", "job7")
    store.drop("t")
    run = CliRunner().invoke
    assert "checkpoint of job job7" in run(cache.app, ["list", "--dir", store.root]).output
    assert values(old) == [1]
    assert "Nothing is kept" in str(run(cache.app, ["release", "job8", "--dir", store.root]).exception)
    assert run(cache.app, ["release", "job7", "--dir", store.root]).exit_code == 0
    assert not generations(store)


def test_no_listing_or_read_that_finds_nothing_costs_a_file(tmp_path, monkeypatch):
    """As on HDFS, where any error looks like that. Each call fails in turn, and then all from it on."""
    store = BlockStore(str(shutil.copytree(FORMAT_1, tmp_path / "tables")))
    write(store, {"n": [1]})
    write(store, {"n": [2]}, mode="append")
    with store.resolve("t"), store.begin():
        write(store, {"n": [3]})
        collect(store)
        files = set(Path(store.root).glob("generations/*/*"))
        monkeypatch.setattr(Folder, "is_local", False)
        calls, failing = [], range(0)

        def failable(original, fail):
            return lambda *arguments: (
                calls.append(0) or (fail() if len(calls) in failing else original(*arguments))
            )

        def not_found():
            raise MissingFileError("not found")

        monkeypatch.setattr(Folder, "entries", failable(Folder.entries, dict))
        monkeypatch.setattr(Folder, "read", failable(Folder.read, not_found))
        collect(store)
        for first in range(1, len(calls) + 1):
            for failing in (range(first, first + 1), range(first, 1000)):  # noqa: B007
                calls.clear()
                collect(store)
                assert set(Path(store.root).glob("generations/*/*")) == files


def test_a_table_of_format_1_takes_changes_and_is_then_collected(tmp_path):
    store = BlockStore(str(shutil.copytree(FORMAT_1, tmp_path / "tables")))
    before, old_files = read(store, "a/sample").to_pylist(), block_files(store)
    write(store, {"id": [1, 3], "name": ["new", "added"]}, "a/sample", "upsert", ("id",), block_bytes=1 << 20)
    collect(store)
    after = {row["id"]: row for row in read(store, "a/sample").to_pylist()}
    assert after == {
        **{row["id"]: row | ({"name": "new"} if row["id"] == 1 else {}) for row in before},
        3: dict.fromkeys(before[0]) | {"id": 3, "name": "added"},
    }
    write(store, {"n": [1]}, "a/sample")
    collect(store)
    assert old_files.isdisjoint(block_files(store))


@pytest.mark.parametrize("damaged", ["names/*", "generations/*/manifest.json"])
def test_a_damaged_table_can_be_persisted_again(store, damaged):
    write(store, {"n": [1]})
    next(Path(store.root).glob(damaged)).write_text("{")
    assert values(write(store, {"n": [2]})) == [2] and store.names() == ["t"]


def follow(store, manifest, grace=0, **more):
    reference = manifest.reference | {"declared": schema_to_json({"n": parse_type("BIGINT")}), **more}
    return Follower(store, reference, grace, lambda: None)


def test_a_failed_search_keeps_its_version_for_the_grace_and_then_moves_on(store):
    old = write(store, {"n": [1]})
    with pytest.raises(KeyError), follow(store, old, grace=60, name="t"):
        write(store, {"n": [2]})
        raise KeyError
    collect(store)
    with follow(store, old, name="t") as restarted:
        assert not restarted.refresh() and values(restarted.manifest) == [1]
    leases.end_reservation(store.leases, old.generation)
    collect(store)
    with follow(store, old, name="t") as restarted:
        assert values(restarted.manifest) == [2]


def test_a_follower_moves_on_but_outlasts_a_drop_and_refuses_other_columns(store):
    with follow(store, write(store, {"n": [1]}), name="t", refresh=0) as follower:
        write(store, {"n": [2]}, mode="append")
        assert follower.refresh() and values(follower.manifest) == [1, 2]
        store.drop("t")
        collect(store)
        assert not follower.refresh() and values(follower.manifest) == [1, 2]
        write(store, {"n": ["text"]})
        with pytest.raises(gpu.UsageError, match="stores it as STRING"):
            follower.refresh()


@pytest.mark.parametrize("former_is", ["a folder", "a link", "on another disk"])
def test_the_tables_move_out_of_the_cache_folder(tmp_path, monkeypatch, small_disk, former_is):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    folder = tmp_path / ".local/share/flink-gpu/tables"
    if former_is == "on another disk":
        monkeypatch.setenv("XDG_DATA_HOME", str(disk := small_disk("1m")))
        folder = disk / "flink-gpu/tables"
    former = shutil.copytree(FORMAT_1, tmp_path / ".cache/flink-gpu/tables")
    expected = read(BlockStore(str(former)), "a/sample")
    if former_is == "a link":
        former.symlink_to(former.rename(tmp_path / "large disk"))

    assert open_store(None).root == str(folder)
    assert read(BlockStore(str(former)), "a/sample").to_pylist() == expected.to_pylist()
    shutil.rmtree(tmp_path / ".cache")
    assert read(open_store(None), "a/sample").to_pylist() == expected.to_pylist()

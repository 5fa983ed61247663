"""Appends, upserts and deletions, against plain Python."""

import datetime
import os
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from itertools import count
from random import Random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flink_gpu as gpu
from flink_gpu.runtime.types import parse_type
from flink_gpu.storage import changes, key_search
from flink_gpu.storage.block_store import BlockStore, hash_of
from flink_gpu.storage.blocks import REMOVES, ROW_ID
from flink_gpu.storage.cache import BlockCache
from flink_gpu.storage.cleanup import collect, collect_table
from flink_gpu.storage.folders import Folder
from flink_gpu.storage.manifests import WriterProgress
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.storage.versions import VersionLog
from tests.support.stores import block_files, generations, read, write

COLUMNS = pa.schema({"id": pa.int64(), "a": pa.int64(), "b": pa.string(), REMOVES: pa.bool_()})


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def batch(rows, *names):
    return pa.RecordBatch.from_pylist(rows, pa.schema([COLUMNS.field(name) for name in names]))


@pytest.mark.parametrize("seed", range(4))
def test_a_table_is_its_dict_whatever_writers_readers_and_clean_ups_do(store, seed):
    random, values, cache = Random(seed), count(), BlockCache(host_budget=4000)
    model, readers = {}, []
    write(store, batch([], "id", "a", "b"), key=("id",))

    def some(most=12):
        ids = [random.randrange(80) for _ in range(random.randrange(most))]
        return [{"id": id_, "a": next(values), "b": f"b{next(values)}"} for id_ in ids]

    def put(row):
        model[row["id"]] = {"a": None, "b": None, **model.pop(row["id"], {}), **row}

    def append():
        rows = some(4)
        ids = [row["id"] for row in rows]
        if len(set(ids) - model.keys()) < len(ids):
            with pytest.raises(gpu.DataError, match="several rows with id = "):
                write(store, batch(rows, "id", "a", "b"), mode="append")
        else:
            write(store, batch(rows, "id", "a", "b"), mode="append")
            [put(row) for row in rows]

    def change():
        names = random.choice([("id", "a", "b"), ("id", "a", "b"), ("id", "a"), ("b", "id")])
        rows = [{name: row[name] for name in names} | {REMOVES: random.random() < 0.25} for row in some(30)]
        write(store, batch(rows, *names, REMOVES), mode="upsert")
        for row in rows:
            model.pop(row["id"], None) if row.pop(REMOVES) else put(row)

    def update_by_row_id():
        rows = read(store, columns=["id", ROW_ID]).to_pylist()
        chosen = random.sample(rows, min(len(rows), 5))
        removes = [random.random() < 0.5 for _ in chosen]
        ids = pa.array([row[ROW_ID] for row in chosen], pa.int64())
        columns = {
            "a": pa.array([-1] * len(ids), pa.int64()),
            ROW_ID: ids,
            REMOVES: pa.array(removes, pa.bool_()),
        }
        write(store, columns, mode="modify")
        for row, is_removed in zip(chosen, removes, strict=True):
            model.pop(row["id"]) if is_removed else put({"id": row["id"], "a": -1})

    def replace():
        rows = some(60)
        if random.random() < 0.3:
            store.drop("t")
        write(store, batch(rows, "id", "a", "b"), mode="overwrite", key=("id",))
        model.clear()
        [put(row) for row in rows]

    def open_reader():
        readers.append((store.resolve("t"), list(model.values())))

    def close_reader():
        if readers:
            snapshot, expected = readers.pop(random.randrange(len(readers)))
            with snapshot as manifest:
                assert StoredRows(manifest).to_arrow().to_pylist() == expected

    steps = [append, change, update_by_row_id, replace, open_reader, close_reader, lambda: collect(store)]
    for step in random.choices(steps, [2, 8, 2, 0.3, 1, 1, 4], k=120):
        step()
        with store.resolve("t") as manifest:
            shares = [StoredRows(manifest, cache).share(share, 3).to_arrow() for share in range(3)]
        assert pa.concat_tables(shares).to_pylist() == list(model.values())
    while readers:
        close_reader()
    collect(store)
    assert block_files(store) == {block.file for block in manifest.blocks}


def test_a_change_writes_its_rows_and_a_manifest_and_compaction_keeps_up(store):
    random, size = np.random.default_rng(0), {"block_bytes": 64 << 10}

    def rows(ids):
        return {"id": ids, "text": ["x" * 200] * len(ids)}

    first = write(store, rows(np.arange(4000)), key=("id",), **size)
    second = write(store, rows(np.arange(0, 4000, 400)), mode="upsert", **size)
    assert [block.file for block in second.blocks[:-1]] == [block.file for block in first.blocks]
    assert (second.blocks[-1].rows, second.rows) == (10, 4000)
    for _ in range(100):
        last = write(store, rows(random.integers(0, 4000, 30)), mode="upsert", **size)
    assert sum(block.written for block in last.blocks) < 1.2 * 4000
    assert len(last.blocks) < 2 * len(first.blocks) + 10
    assert sorted(read(store)["id"].to_pylist()) == list(range(4000))


def appending_at_once(store, writers, each):
    def run(writer):
        for number in range(each):
            write(store, {"id": [100 * writer + number, -1], "n": [1, 1]}, mode="upsert", key=("id",))
            collect_table(store, "t")

    with ThreadPoolExecutor(writers) as pool:
        list(pool.map(run, range(writers)))
    expected = [-1, *(100 * writer + number for writer in range(writers) for number in range(each))]
    assert sorted(read(store)["id"].to_pylist()) == expected


def test_concurrent_writers_all_land(store):
    appending_at_once(store, 4, 10)


def test_concurrent_writers_all_land_on_s3(bucket):
    appending_at_once(BlockStore(bucket[0]), 2, 2)


class Stop(BaseException):
    pass


@pytest.mark.parametrize("seed", range(3))
def test_voters_agree_however_they_interleave_and_die(tmp_path, seed):
    """Before each file operation of one voter, another may run for some steps, and then stop for good."""
    random = Random(seed)

    for trial in range(40):
        winners, candidates = set(), [f"{n:032x}" for n in range(1, 5)]
        path = str(tmp_path / str(trial))

        def vote(steps, path=path, winners=winners, candidates=candidates):
            class Interrupted(Folder):
                def touch(self, name, **keywords):
                    pause()
                    if name.count(".") == 1:
                        winners.add(name)
                    super().touch(name)

                def names(self):
                    pause()
                    return super().names()

            def pause():
                nonlocal steps
                if (steps := steps - 1) < 0:
                    raise Stop
                if candidates and random.random() < 0.4:
                    vote(random.randrange(1, 9))

            own, plain = candidates.pop(random.randrange(len(candidates))), Folder.at(path)
            try:
                if VersionLog(Interrupted(plain.system, plain.path)).propose(1, own):
                    winners.add(f"1.{own}")
            except Stop:
                pass

        (log := VersionLog(Folder.at(path))).start("0" * 32)
        vote(1000)
        assert winners == {f"1.{log.settled().generation}"}


def test_a_writer_that_died_while_voting_is_settled_by_the_first_reader(store, monkeypatch):
    write(store, {"n": [1]})

    def vote_once(log, version, generation):
        log._folder.touch(f"{version}.{generation}.1")
        raise Stop

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(VersionLog, "propose", vote_once)
        write(store, {"n": [2]}, mode="append")
    collect(store)
    assert read(store)["n"].to_pylist() == [1, 2]


def test_a_change_that_is_repeated_lands_once(store):
    def append(value, sequence):
        write(
            store,
            {"n": [value]},
            mode="append",
            writer="job",
            progress=WriterProgress(sequence, "line", None),
        )

    append(1, 5), append(1, 5), append(2, 6), append(1, 5)
    assert read(store)["n"].to_pylist() == [1, 2]
    write(store, {"n": [9]})
    append(2, 6)
    assert read(store)["n"].to_pylist() == [9]


def test_an_update_conflicts_with_a_change_of_its_rows_but_not_with_compaction(store):
    write(store, {"id": np.arange(40), "n": np.arange(40)}, key=("id",))
    ids = read(store, columns=[ROW_ID])[ROW_ID].combine_chunks()
    before = block_files(store)
    moved = write(store, {"id": np.arange(10), "n": np.arange(10)}, mode="upsert")
    assert moved.blocks[0].file not in before
    with pytest.raises(gpu.ConflictError, match="Run the statement again"):
        write(store, {"n": [-1, -1], ROW_ID: ids[9:11]}, mode="modify")
    with pytest.raises(gpu.DataError, match="several rows with id = 30"):
        write(store, {"id": [30], ROW_ID: ids[10:11]}, mode="modify")
    write(store, {"n": [-1], ROW_ID: ids[10:11]}, mode="modify")
    assert read(store).sort_by("id")["n"].to_pylist() == [*range(10), -1, *range(11, 40)]


def test_rows_deleted_during_a_compaction_stay_deleted(store, monkeypatch):
    write(store, {"id": np.arange(20)}, key=("id",))
    rewrite = changes.compaction.rewrite

    def interrupted(*arguments):
        monkeypatch.setattr(changes.compaction, "choose", lambda *_: [])
        write(store, {"id": [15], REMOVES: [True]}, mode="upsert")
        return rewrite(*arguments)

    monkeypatch.setattr(changes.compaction, "rewrite", interrupted)
    write(store, {"id": np.arange(10), REMOVES: [True] * 10}, mode="upsert")
    with store.resolve("t") as manifest:
        assert [block.written for block in manifest.blocks] == [10]
    assert read(store)["id"].to_pylist() == [10, 11, 12, 13, 14, 16, 17, 18, 19]


def test_a_writer_that_never_gets_its_turn_has_a_conflict(store, monkeypatch):
    write(store, {"n": [1]})
    monkeypatch.setattr(VersionLog, "propose", lambda *_: False)
    with pytest.raises(gpu.ConflictError, match="Nothing was changed"):
        write(store, {"n": [2]}, mode="append")
    collect(store)
    assert len(generations(store)) == 2 and store.log(hash_of("t")).look().version == 1


@pytest.mark.parametrize(
    ("rows", "keywords", "error", "message"),
    [
        ({"id": [3], "other": [1]}, {}, gpu.UsageError, "has no such column"),
        ({"id": [3.0]}, {}, gpu.UsageError, "stores it as BIGINT"),
        ({"v": [[1]]}, {}, gpu.UsageError, "need the column 'id'"),
        ({"id": [3], "v": [[1]]}, {"key": ("v",)}, gpu.UsageError, r"has the key \['id'\]"),
        ({"id": [3, None], "v": [[1], [1]]}, {}, gpu.DataError, "'id' of 't' is BIGINT NOT NULL"),
        ({"id": [3], "v": [[1, None]]}, {}, gpu.DataError, "'v' of 't' is ARRAY<BIGINT NOT NULL>"),
        ({"id": [1, 3]}, {}, gpu.DataError, "'v' of 't' is"),
        ({"id": [3]}, {"mode": "overwrite"}, gpu.UsageError, "would destroy the columns .* v ARRAY"),
        ({"id": [3, 3]}, {"mode": "replace", "key": ("id",)}, gpu.DataError, "several rows with id = 3"),
        ({"x": [0.5]}, {"mode": "replace", "key": ("x",)}, gpu.UsageError, "cannot be looked up"),
        (
            {ROW_ID: [1], "id": [1]},
            {"mode": "replace", "types": {ROW_ID: parse_type("BIGINT")}},
            gpu.UsageError,
            "Rename",
        ),
    ],
)
def test_a_change_that_does_not_fit_leaves_the_table_as_it_was(store, rows, keywords, error, message):
    stored = {"id": [1, 2], "v": [[1], [2]]}
    write(store, stored, key=("id",), types={"v": parse_type("ARRAY<BIGINT NOT NULL> NOT NULL")})
    with pytest.raises(error, match=message):
        write(store, rows, **{"mode": "upsert", **keywords})
    assert read(store).to_pydict() == stored


def test_a_table_takes_a_key_only_if_its_rows_have_one(store):
    write(store, {"id": [1, 1, 2], "n": [1, 2, 3], "gaps": [1, 2, None]})
    with pytest.raises(gpu.UsageError, match="needs a key"):
        write(store, {"id": [2]}, mode="upsert")
    with pytest.raises(gpu.DataError, match="has several rows with id = 1"):
        write(store, {"id": [2]}, mode="upsert", key=("id",))
    with pytest.raises(gpu.DataError, match="has NULL in the column 'gaps'"):
        write(store, {"gaps": [2]}, mode="upsert", key=("gaps",))
    assert write(store, {"id": [1], "n": [2], "gaps": [7]}, mode="upsert", key=("n", "id")).key == ("n", "id")
    assert read(store)["gaps"].to_pylist() == [1, None, 7]


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["", "é" * 100, "z"]),
        pa.array([b"", b"\xff", b"\0"]),
        pa.array([b"a", b"\xff", b"\xc3"]).view(pa.string()),
        pa.array([Decimal("-0.01"), Decimal("9" * 36), Decimal("1.10")], pa.decimal128(38, 2)),
        pa.array([datetime.date(1900, 1, 1), datetime.date(2024, 2, 29), datetime.date(9999, 1, 1)]),
        pa.array([-1, 2**62, 2**62 + 1], pa.timestamp("ns", "UTC")),
        pa.array([-(2**63), 2**63 - 1, 2**63 - 2]),
    ],
    ids=lambda values: str(values.type),
)
def test_keys_of_each_type(store, values):
    write(store, {"k": values, "n": [0, 0, 0]}, key=("k",), block_bytes=1)
    write(store, {"k": values[1:2], "n": [1]}, mode="upsert")
    assert read(store)["n"].to_pylist() == [0, 0, 1] and read(store)["k"].combine_chunks() == values.take(
        [0, 2, 1]
    )


TRIPLES = st.lists(st.tuples(st.integers(0, 2), st.sampled_from("ab"), st.booleans()), max_size=12)


@given(wanted=TRIPLES, among=TRIPLES)
def test_rows_are_found_by_several_columns(wanted, among):
    def columns(rows):
        return [pa.array([row[at] for row in rows], t) for at, t in enumerate(["int64", "string", "bool"])]

    expected = [among.index(row) if row in among else -1 for row in wanted]
    assert key_search.find(columns(wanted), columns(among)).tolist() == expected

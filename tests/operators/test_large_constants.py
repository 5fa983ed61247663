"""Large constants travel by content, outside the job's graph."""

import copy
import gc
import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from pyflink.java_gateway import get_gateway

import flink_gpu as gpu
from flink_gpu.operators.gang import run_gang
from flink_gpu.runtime import blobs
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.worker.blob_copies import BLOB_FILE, BlobCopies
from tests.support.sessions import eventually

# More than one of Flink's messages holds.
TABLE = np.arange(3_000_000, dtype=np.float64)
OUT = {"inputs": ["id"], "outputs": {"out": "DOUBLE"}}


def test_a_packed_value_comes_back_as_it_was_and_each_copy_is_its_own():
    frozen, layer = TABLE.copy(), torch.nn.Linear(600, 600).to(torch.bfloat16)
    frozen.flags.writeable = False
    arrays = [TABLE, frozen, TABLE.reshape(1000, -1).T, TABLE[::2], TABLE[:0], TABLE[:5000].astype(">f4")]
    tensors = [
        torch.ones(3, 9000).T,
        torch.arange(9000) > 5,
        torch.tensor(1j).conj(),
        torch.eye(200).to_sparse(),
    ]
    blob = blobs.pack((arrays, tensors, torch.nn.Sequential(layer, layer)))
    blobs.unpack(blob)[0][0][:] = -1

    found_arrays, found_tensors, model = blobs.unpack(blob)
    for found, given in zip(found_arrays, arrays, strict=True):
        np.testing.assert_array_equal(found, given, strict=True)
    assert [array.flags.writeable for array in found_arrays[:2]] == [True, False]
    torch.testing.assert_close(found_tensors, tensors, rtol=0, atol=0)
    assert (
        model[0] is model[1] and torch.equal(model[0].weight, layer.weight) and model[0].weight.requires_grad
    )


def test_equal_values_share_a_file_and_a_small_one_needs_none():
    first = blobs.pack(TABLE)
    assert blobs.pack(TABLE.copy()) is first and blobs.pack(TABLE + 1).digest != first.digest
    np.testing.assert_array_equal(blobs.unpack(copy.deepcopy(blobs.pack(-TABLE))), -TABLE)
    small = blobs.pack(TABLE[:50_000])
    assert isinstance(small, bytes)
    np.testing.assert_array_equal(blobs.unpack(small), TABLE[:50_000])


def test_a_full_temporary_folder_is_named(small_disk, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(small_disk("1m")))
    with pytest.raises(gpu.StorageError, match=r"No space left on device.*TMPDIR"):
        blobs.pack(TABLE - 1)


def check_every_kind_of_call(t_env):
    """Each gets the constant as it was when the call was made."""
    table = TABLE.copy()
    rows = gpu.from_numpy(t_env, np.ones((4, 1)))
    mapped = gpu.map_batches(rows, lambda n, table: table[-1 - n], constants={"table": table}, **OUT)
    lookup = gpu.udf("DOUBLE")(lambda n: table[-1 - n])
    table[:] = 0
    expected = TABLE[:-5:-1].tolist()

    assert gpu.to_numpy(mapped, "out", order_by="id").tolist() == expected
    with rows.select(lookup(rows.id)).execute().collect() as found:
        assert sorted((row[0] for row in found), reverse=True) == expected
    assert run_gang(lambda gang, table=TABLE: table[-1], name="last", t_env=t_env, workers=1).values == [
        TABLE[-1]
    ]


@pytest.mark.flink
def test_an_embedded_jobs_workers_open_the_clients_file(t_env):
    check_every_kind_of_call(t_env)


@pytest.mark.cluster
def test_a_cluster_is_sent_the_file(cluster_env):
    check_every_kind_of_call(cluster_env)


def last_of(t_env, table):
    rows = gpu.from_numpy(t_env, np.ones((1, 1)))
    mapped = gpu.map_batches(rows, lambda n, table: table[-1 - n], constants={"table": table}, **OUT)
    return gpu.to_numpy(mapped, "out")[0]


def shared_files(root):
    return {file: file.stat().st_mtime_ns for file in root.glob("generations/*/blob")}


@pytest.mark.cluster
def test_a_cluster_is_sent_a_constant_once_and_the_last_four_are_kept(make_env, cluster, tmp_path):
    t_env = make_env(cluster=cluster.address, config={"gpu.persist.dir": tmp_path})
    assert last_of(t_env, TABLE) == TABLE[-1]
    first = shared_files(tmp_path)
    assert last_of(t_env, TABLE.copy()) == TABLE[-1]
    assert len(first) == 1 and shared_files(tmp_path) == first

    next(iter(first)).unlink()
    for step in range(6):
        assert last_of(t_env, TABLE[:200_000] + step) == 199_999 + step
    assert len(shared_files(tmp_path)) == 4
    assert last_of(t_env, TABLE) == TABLE[-1]


@pytest.mark.cluster
def test_a_constant_that_cannot_be_shared_fails_the_call_and_starts_no_job(make_env, cluster, small_disk):
    t_env = make_env(cluster=cluster.address, config={"gpu.persist.dir": (root := small_disk("4m"))})
    with pytest.raises(gpu.StorageError, match="No space left on device"):
        last_of(t_env, TABLE)
    assert not shared_files(root) and last_of(t_env, TABLE[:200_000]) == 199_999


def shared(root, contents):
    store = BlockStore(str(root))
    store.folder(generation := store.begin().generation).write(BLOB_FILE, contents)
    checksum = hashlib.sha256(contents).hexdigest()
    blob = {"root": store.root, "generation": generation, "bytes": len(contents), "sha256": checksum}
    return blob, root / "generations" / generation / BLOB_FILE


def test_a_task_managers_workers_share_one_checked_copy_until_the_client_drops_it(tmp_path, monkeypatch):
    monkeypatch.setattr("flink_gpu.worker.blob_copies._PIECE_BYTES", 7)
    blob, source = shared(tmp_path / "tables", contents := bytes(range(100)))
    workers = []
    for name in "ab":
        (folder := tmp_path / "pool" / name).mkdir(parents=True)
        workers.append(BlobCopies(folder))

    source.write_bytes(contents[::-1])
    with pytest.raises(gpu.StorageError, match="has been changed"):
        workers[0].open(blob)
    assert not list(tmp_path.glob("pool/*/*"))

    source.write_bytes(contents)
    for worker in (*workers, *workers):
        with open(worker.open(blob), "rb") as copied:
            assert copied.read() == contents
        source.write_bytes(b"no longer read")

    for is_dropped in (False, True):
        for worker in workers:
            worker.forget_what_is_gone()
        assert len(list(tmp_path.glob("pool/*/*"))) == (0 if is_dropped else 2)
        source.unlink(missing_ok=True)


@pytest.mark.flink
def test_a_job_that_restarts_finds_its_constant_which_goes_when_nothing_needs_it(make_env, tmp_path):
    restarts = {"restart-strategy.type": "fixed-delay", "restart-strategy.fixed-delay.delay": "100 ms"}
    t_env, jvm = make_env(1, config=restarts), get_gateway().jvm
    pid, table = jvm.ProcessHandle.current().pid(), np.arange(1_234_567.0)

    def is_open():
        gc.collect()
        jvm.System.gc()
        sizes = []
        for file in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                sizes.append(file.stat().st_size)
        return any(0 < size - table.nbytes < 1 << 16 for size in sizes)

    def fails_once(n, table):
        if not (tmp_path / "failed").exists():
            eventually((tmp_path / "go").exists)
            (tmp_path / "failed").touch()
            raise ValueError
        return table[-1 - n]

    rows = gpu.from_numpy(t_env, np.ones((1, 1)))
    result = gpu.map_batches(rows, fails_once, constants={"table": table}, **OUT).execute()
    assert is_open()
    (tmp_path / "go").touch()
    with result.collect() as found:
        assert [row[-1] for row in found] == [table[-1]]
    del result, found
    eventually(lambda: not is_open())

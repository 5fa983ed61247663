"""Models, checkpoints and Parquet output behind an s3:// URI, on a server on loopback."""

import io
import os
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from typer.testing import CliRunner

import flink_gpu as gpu
from benchmarks.arrow_graphs import preprocess_arrow
from flink_gpu.checks import check_local_path
from flink_gpu.cli.main import app
from flink_gpu.compute import bundles
from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gnn import trainer as gnn_trainer
from flink_gpu.compute.embeddings.gnn.classes import ClassObjective
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig
from flink_gpu.compute.embeddings.partitioned import trainer as partitioned_trainer
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.training import checkpoints
from flink_gpu.operators import event_files, parquet_remote
from flink_gpu.runtime.types import schema_of, schema_to_json
from flink_gpu.storage.folders import Folder
from flink_gpu.storage.paths import RemotePath, as_path
from flink_gpu.storage.replacing import transfer_folder
from flink_gpu.worker.serving.tensors import WeightMatrix
from tests.support.s3 import s3_server

SAMPLES = Path(__file__).parent / "samples"
CPU = torch.device("cpu")
EDGES = pa.table({"head": [f"n{n % 40}" for n in range(200)], "tail": [f"n{n * 7 % 41}" for n in range(200)]})
OLD_PARTS = ["_SUCCESS", "day=1/part-0.parquet", "part-00000.parquet"]


@pytest.fixture(scope="module")
def server():
    with s3_server() as running:
        yield running


@pytest.fixture
def uri(server, tmp_path, monkeypatch):
    """Makes URIs in this test's own prefix. Afterwards no object holds the secret, and no copy is left."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def make(name="out"):
        return server[0].replace("/tables?", f"/{tmp_path.name}/{name}?")

    yield make
    root = as_path(make()).parent
    assert not any(b"key:secret" in (root / name).read_bytes() for name in files(root))
    assert not list(tmp_path.glob("flink-gpu-transfer-*"))


def files(folder):
    folder = as_path(folder)
    found = folder.system.get_file_info(pa.fs.FileSelector(folder.path, allow_not_found=True, recursive=True))
    return sorted(info.path.removeprefix(f"{folder.path}/") for info in found if info.is_file)


def put(folder, *names):
    for name in names:
        (as_path(folder) / name).write_bytes(b"theirs")
    return names


def are_intact(folder, names):
    return all((as_path(folder) / name).read_bytes() == b"theirs" for name in names)


def rows(folder):
    folder = as_path(folder)
    return pq.read_table(folder.path, filesystem=folder.system)


def fail_upload(monkeypatch, name, failure=gpu.StorageError):
    upload = RemotePath.upload

    def failing(path, source):
        if path.name.startswith(name):
            raise failure("The connection broke.")
        upload(path, source)

    monkeypatch.setattr(RemotePath, "upload", failing)


def publish(target, count=2):
    with parquet_remote.staging_for(target) as staging:
        for number in range(count):
            (staging / str(number)).write_bytes(b"new")
        parquet_remote.publish([staging / str(number) for number in range(count)], target, overwrite=True)


def test_a_bad_uri_is_explained_without_its_credentials(uri):
    model = gpu.embeddings.load(SAMPLES / "embeddings-v1")
    no_bucket = uri().replace("@bucket/", "@absent/")
    for call, message in [
        (lambda: model.save(no_bucket), "no bucket s3://absent. Create it"),
        (lambda: gpu.load_checkpoint(no_bucket), "no bucket s3://absent"),
        (lambda: gpu.load_checkpoint(uri()), r"no checkpoint in s3://bucket/\w+/out\. "),
        (lambda: gpu.embeddings.load(uri()), r"no model in s3://bucket/\w+/out "),
        (lambda: gpu.recommend.load(uri()), r"no model in s3://bucket/\w+/out "),
        (lambda: model.save(uri().replace("s3:", "s4:")), "s4:// .* scheme is unknown"),
        (lambda: model.save(uri().replace("secret", "12/secret")), "%2F"),
        (lambda: model.save(Path(uri())), "Pass the URI as a string"),
        (lambda: TrainingConfig(swap_dir=uri()), "local or mounted path, not a URI"),
        (lambda: check_local_path(uri(), "output"), "memory-mapped"),
    ]:
        with pytest.raises(gpu.FlinkGpuError, match=message) as caught:
            call()
        assert "secret" not in str(caught.value)
    assert "secret" not in repr(as_path(uri()))


def test_ctrl_c_never_leaves_half_a_file(uri):
    class Interrupted(io.BytesIO):
        def read(self, size):
            if self.tell():
                signal.raise_signal(signal.SIGINT)
            return super().read(2)

    with pytest.raises(KeyboardInterrupt):
        as_path(uri()).upload(Interrupted(b"whole"))
    assert as_path(uri()).read_bytes() == b"whole"


def test_ctrl_c_never_empties_a_file_of_a_persisted_table(uri):
    folder = Folder.at(uri())
    folder.write("manifest", b"old")

    class Interrupted:
        type_name = "s3"

        @contextmanager
        def open_output_stream(self, path, compression):
            with folder.system.open_output_stream(path, compression=compression) as file:
                signal.raise_signal(signal.SIGINT)
                yield file

    with pytest.raises(KeyboardInterrupt):
        Folder(Interrupted(), folder.path).write("manifest", b"whole")
    assert folder.read("manifest") == b"whole"


def test_a_file_that_is_replaced_as_it_is_opened_is_read_whole(uri, monkeypatch):
    path, open_file, pending = as_path(uri()), RemotePath.open, [b"new, and longer"]
    path.write_bytes(b"old")

    @contextmanager
    def open_and_replace(path, mode):
        with open_file(path, mode) as file:
            if pending:
                path.write_bytes(pending.pop())
            yield file

    monkeypatch.setattr(RemotePath, "open", open_and_replace)
    assert path.read_bytes() == b"new, and longer"


def test_the_local_copies_of_a_killed_process_are_removed(uri, tmp_path):
    (abandoned := tmp_path / "flink-gpu-transfer-killed").mkdir()
    with transfer_folder() as in_use:
        for folder in (abandoned, in_use):
            os.utime(folder, (0, 0))
        with transfer_folder():
            assert in_use.exists() and not abandoned.exists()


@pytest.mark.parametrize(
    ("load", "old", "new"),
    [
        (gpu.embeddings.load, "embeddings-v1", "classifier-v2"),
        (gpu.recommend.load, "als-v1", "recommender-v1"),
    ],
    ids=["embeddings", "recommend"],
)
def test_a_model_is_replaced_whole_among_the_users_files(uri, monkeypatch, tmp_path, load, old, new):
    old, new = load(SAMPLES / old), load(SAMPLES / new)
    theirs = put(uri(), "adapter-2024010512000000.safetensors", ".partial", "notes/model.json")
    old.save(uri())
    with monkeypatch.context() as patch, pytest.raises(gpu.StorageError, match="broke"):
        fail_upload(patch, "model.json")
        new.save(uri())
    assert repr(load(uri())) == repr(old) != repr(new)

    open_file, pending = RemotePath.open, [lambda: new.save(uri())]

    def replace_under_the_reader(path, mode):
        if path.name.endswith(".safetensors") and pending:
            pending.pop()()
        return open_file(path, mode)

    monkeypatch.setattr(RemotePath, "open", replace_under_the_reader)
    assert repr(load(uri())) == repr(new)
    new.save(local := tmp_path / "local")
    assert files(uri()) == sorted([*os.listdir(local), *theirs]) and are_intact(uri(), theirs)
    put(uri(), "model.json")
    with pytest.raises(gpu.StorageError, match=r"model\.json is not a"):
        old.save(uri())


def test_a_file_system_with_folders_and_renames_takes_the_same_route():
    # PyArrow's file system in memory, which stands in for HDFS.
    folder = as_path("mock:///models/one")
    (bundle := bundles.Bundle.read(SAMPLES / "als-v1")).write(folder)
    checkpoints.save(folder, 0, {"n": 1}, lambda value: [value])
    assert bundles.Bundle.read(folder).files == bundle.files and gpu.load_checkpoint(folder) == {"n": 1}
    for count in (2, 1):
        publish(folder / "rows", count)
    assert [part.read_bytes() for part in (folder / "rows").iterdir()] == [b"new"]


def test_an_export_replaces_only_an_exports_files(uri):
    model, theirs = gpu.embeddings.load(SAMPLES / "embeddings-v1"), put(uri(), "entities.tsv")
    for _ in range(2):
        entities, *_ = model.export(uri())
    assert rows(entities)["id"].to_pylist() == model.to_numpy()[0]
    with pytest.raises(gpu.StorageError, match=r"entities\.tsv is not from an export"):
        model.export(uri(), "tsv")
    model.report(uri("page.html"))
    assert are_intact(uri(), theirs) and b"<html" in as_path(uri("page.html")).read_bytes()


def test_two_checkpoints_are_kept_and_an_unfinished_one_does_not_count(uri, monkeypatch):
    def save(n):
        return checkpoints.save(as_path(uri()), 0, {"n": n}, lambda value: [value])

    theirs = put(uri(), "checkpoints/00000001/notes.txt")
    first = save(1)
    with monkeypatch.context() as patch, pytest.raises(gpu.StorageError, match="broke"):
        fail_upload(patch, "manifest.json")
        save(2)
    assert first.name == "00000002" and gpu.load_checkpoint(uri()) == {"n": 1}
    kept = [save(3), save(4)]
    assert [gpu.load_checkpoint(folder) for folder in kept] == [{"n": 3}, {"n": 4}]
    assert len((as_path(uri()) / "checkpoints").iterdir()) == 3 and are_intact(uri(), theirs)


def test_tensorboard_files_arrive_during_a_run(uri, monkeypatch):
    monkeypatch.setattr(event_files, "_UPLOAD_SECONDS", 0)
    events = event_files.EventFile(as_path(uri()))
    for step in (1, 2):
        events.add(step, 0.0, {"loss": 0.5})
        events.flush()
        assert len(files(uri())) == step
    events.close()
    assert [b"loss" in file.read_bytes() for file in as_path(uri()).iterdir()] == [True, True]


def test_a_model_trained_out_of_core_resumes_and_stays_in_its_bucket(uri, tmp_path, monkeypatch):
    graph = preprocess_arrow(EDGES, tmp_path / "graph", 3)

    def train(output, epochs, **keywords):
        config = TrainingConfig(dim=4, epochs=epochs, placement="disk", buffer_partitions=2)
        partitioned_trainer.train(graph, config, CPU, TrainingRequest(output=as_path(output), **keywords))
        return gpu.embeddings.load(output)

    monkeypatch.setattr(model_files, "LARGEST_IN_MEMORY", 0)
    for output in (tmp_path / "local", uri()):
        train(output, 1)
    local, remote = (train(output, 2, resume=True) for output in (tmp_path / "local", uri()))
    remote.save(tmp_path / "fetched")
    local.save(uri("sent"))
    for model in (remote, gpu.embeddings.load(tmp_path / "fetched"), gpu.embeddings.load(uri("sent"))):
        assert np.array_equal(model.to_numpy()[1], local.to_numpy()[1])
    assert len(files(uri())) == sum(path.is_file() for path in (tmp_path / "local").rglob("*"))


def test_a_classifier_resumes_and_starts_another(uri, tmp_path):
    graph = preprocess_arrow(EDGES, tmp_path / "graph", 1)
    labels = pa.table({"id": [f"n{n}" for n in range(20)], "label": [n % 2 for n in range(20)]})

    def train(output, epochs, **keywords):
        task = ClassObjective(graph, ClassifierConfig.create(epochs=epochs), [labels], None)
        gnn_trainer.train(task, CPU, TrainingRequest(output=as_path(output), **keywords))
        return gpu.embeddings.load(output).history

    first = train(uri(), 1)
    resumed = train(uri(), 2, resume=True)
    assert len(resumed) == 2 and resumed[0] == first[0]
    assert train(tmp_path / "warm", 1, warm_start=as_path(uri()))[0].loss < first[0].loss


def test_a_file_of_weights_is_read_from_a_uri_with_options(uri):
    def load():
        columns = schema_to_json(schema_of(pa.schema({"v": pa.list_(pa.float32())})))
        return WeightMatrix(columns, columns, CPU, uri("w.npy"))

    with pytest.raises(gpu.StorageError, match=r"^s3://bucket/\w+/w\.npy does not exist"):
        load()
    np.save(buffer := io.BytesIO(), 2 * np.eye(2))
    as_path(uri("w.npy")).write_bytes(buffer.getvalue())
    assert load()(torch.ones(1, 2)).tolist() == [[2, 2]]


@pytest.mark.parametrize("name", ["customers.parquet", "_delta_log/0.json", "_INCOMPLETE"])
def test_a_folder_with_other_data_is_not_overwritten(uri, name):
    theirs = put(uri(), name, "part-00000.parquet")
    with pytest.raises(gpu.UsageError, match="nothing is replaced"):
        publish(as_path(uri()))
    assert are_intact(uri(), theirs) and len(files(as_path(uri()).parent)) == 2


def test_a_failed_copy_leaves_the_old_parts(uri, monkeypatch):
    put(uri(), *OLD_PARTS)
    copy = parquet_remote.copy_file

    def copy_one(source, target):
        assert "_INCOMPLETE" in files(uri())
        if source.name == "1":
            raise gpu.StorageError("The connection broke.")
        copy(source, target)

    monkeypatch.setattr(parquet_remote, "copy_file", copy_one)
    with pytest.raises(gpu.StorageError, match="broke"):
        publish(as_path(uri()))
    assert files(as_path(uri()).parent) == [f"out/{name}" for name in OLD_PARTS]


@pytest.mark.parametrize("has_copied_all", [False, True])
def test_the_next_writer_settles_a_killed_exchange(uri, monkeypatch, has_copied_all):
    target = as_path(uri())
    put(target, *OLD_PARTS)
    with monkeypatch.context() as killed:
        killed.setattr(parquet_remote, "_settle", lambda *_: True)
        killed.setattr(RemotePath, "delete_tree", lambda _: None)
        publish(target)
    new = [path.name for path in target.glob("part-*-*")]
    (target / (OLD_PARTS[-1] if has_copied_all else new[1])).unlink()
    assert "_INCOMPLETE" in files(target)
    with parquet_remote.staging_for(target):
        assert files(target) == (new if has_copied_all else OLD_PARTS)
    assert [path.name for path in target.parent.iterdir()] == ["out"]


@pytest.mark.flink
def test_write_parquet(t_env, uri):
    table = gpu.from_arrow(t_env, pa.table({"n": range(1000)}))
    kept = put(uri(), ".keep")
    gpu.write_parquet(table, uri())
    assert rows(uri())["n"].to_pylist() == list(range(1000))
    with pytest.raises(gpu.UsageError, match=r"^s3://bucket/\w+/out exists. Pass overwrite"):
        gpu.write_parquet(table, uri())
    before = files(uri())
    with pytest.raises(gpu.FunctionError, match="ZeroDivisionError"):
        failing = gpu.map_batches(table, lambda n: 1 // 0, inputs=["n"], outputs={"m": "BIGINT"})
        gpu.write_parquet(failing, uri(), overwrite=True)
    assert files(uri()) == before
    gpu.write_parquet(gpu.from_arrow(t_env, pa.table({"m": pa.array([], pa.int64())})), uri(), overwrite=True)
    assert rows(uri()).to_pydict() == {"m": []} and are_intact(uri(), kept)
    assert len(files(as_path(uri()).parent)) == 2


@pytest.mark.flink
def test_a_gang_resumes_from_the_bucket_after_a_failure(t_env, uri):
    def loop(ctx):
        seen = ctx.resume(seen=[])["seen"]
        for batch in ctx.batches(5):
            seen += batch["n"].tolist()
            ctx.log(rows=len(seen))
            ctx.checkpoint(seen=seen)
            if not ctx.attempt:
                raise RuntimeError("The machine is lost.")
        return seen

    table = gpu.from_arrow(t_env, pa.table({"n": range(20)}))
    seen = gpu.train(table, loop, workers=2, output=uri(), restarts=1)
    assert sorted(seen[0] + seen[1]) == list(range(20))
    assert gpu.load_checkpoint(uri(), rank=1) == {"seen": seen[1]}
    folders = {name.rpartition("/")[0] for name in files(uri())}
    assert folders == {
        "checkpoints/00000001",
        "checkpoints/00000002",
        "tensorboard/rank-0",
        "tensorboard/rank-1",
    }


@pytest.mark.flink
def test_the_commands_and_sql_take_uris(t_env, predicting_env, uri, tmp_path, monkeypatch):
    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0 and "secret" not in result.output
        return result.output

    monkeypatch.setattr(gpu, "environment", lambda *_, **__: t_env, raising=False)
    data = tmp_path / "rows.csv"
    pyarrow.csv.write_csv(EDGES, data)
    assert "Report: s3://bucket/" in run("embed", "train", data, "--output", uri(), "--dim", 4, "--epochs", 1)
    assert "/vectors/entities.parquet" in run("embed", "export", uri(), "--output", uri("vectors"))
    predicting_env.execute_sql(
        "CREATE TEMPORARY MODEL from_s3 INPUT (id STRING) OUTPUT (found ARRAY<FLOAT>) "
        f"WITH ('provider' = 'gpu', 'trained' = '{uri()}')"
    )
    exported = rows(uri("vectors/entities.parquet"))
    names = gpu.from_arrow(predicting_env, exported)
    served = gpu.to_arrow(
        predicting_env.sql_query(f"SELECT * FROM ML_PREDICT(TABLE {names}, MODEL from_s3, DESCRIPTOR(id))")
    )
    assert len(served) == 41 and served["found"].to_pylist() == served["vector"].to_pylist()

    pyarrow.csv.write_csv(EDGES.append_column("label", pa.array([n % 2 for n in range(200)])), data)
    train = [
        "recommend",
        "train",
        data,
        "--label",
        "label",
        "--categorical",
        "head",
        "--output",
        uri("clicks"),
    ]
    assert "Model: s3://bucket/" in run(*train, "--epochs", 1)
    first = gpu.recommend.load(uri("clicks")).history
    run(*train, "--epochs", 2, "--resume")
    assert gpu.recommend.load(uri("clicks")).history[:-1] == first
    run("recommend", "predict", uri("clicks"), data, "--output", uri("scores"))
    assert len(rows(uri("scores"))["score"]) == 200

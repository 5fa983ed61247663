"""Nothing of the user's is deleted or replaced, and their folders keep their permissions and links."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flink_gpu as gpu
from flink_gpu.compute import bundles
from flink_gpu.compute.embeddings import model_files, report
from flink_gpu.compute.embeddings.export import export
from flink_gpu.operators import parquet_folder
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.cleanup import collect

SAMPLES = Path(__file__).parent / "samples"
SPARK_PART = "part-00000-5c1d0f3e-8a52-4a7e-9f0b-2d6c1e7b9a34-c000.snappy.parquet"


def put(*files):
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("theirs")
    return files


def are_intact(files):
    return all(file.read_text() == "theirs" for file in files)


def publish(target):
    with parquet_folder.staging_for(target) as staging:
        (staging / "finished").mkdir()
        (staging / "finished" / "part-00000.parquet").write_text("new")
        parquet_folder.publish(staging / "finished", target, overwrite=True)


@pytest.mark.flink
def test_overwriting_keeps_the_folder_its_link_and_its_permissions(t_env, tmp_path, monkeypatch):
    real = tmp_path / "real"
    parts = put(
        real / SPARK_PART, real / f".{SPARK_PART}.crc", real / "_SUCCESS", real / "day=1/part-0.parquet"
    )
    kept = put(real / ".gitkeep")
    parts[0].chmod(0o600)
    real.chmod(0o700)
    (tmp_path / "link").symlink_to(real)
    monkeypatch.chdir(real)
    for number, path in enumerate([tmp_path / "link", "."]):
        gpu.write_parquet(gpu.from_arrow(t_env, pa.table({"n": [number]})), path, overwrite=True)
        assert sorted(os.listdir()) == [".gitkeep", "part-00000.parquet"] and are_intact(kept)
        assert pq.read_table(tmp_path / "link")["n"].to_pylist() == [number]
    assert (tmp_path / "link").is_symlink() and sorted(os.listdir(tmp_path)) == ["link", "real"]
    assert [path.stat().st_mode & 0o777 for path in (real, real / "part-00000.parquet")] == [0o700, 0o600]


@pytest.mark.parametrize(
    "name",
    [
        "customers.parquet",
        "part-list.parquet",
        "day=1/budget.parquet",
        "_delta_log/0.json",
        "old/part-0.parquet",
    ],
)
def test_a_folder_with_other_data_is_not_overwritten(tmp_path, name):
    files = put(tmp_path / "out" / name, tmp_path / "out" / "part-00000.parquet")
    with pytest.raises(gpu.UsageError, match="is not a part of a Parquet data set"):
        publish(tmp_path / "out")
    assert are_intact(files) and os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("renames", range(6))
def test_a_writer_killed_at_any_point_leaves_the_old_parts_or_the_new(tmp_path, renames):
    target = tmp_path / "out"
    put(target / "part-00000.parquet", target / "part-00001.parquet", target / ".keep")
    if (child := os.fork()) == 0:
        rename, left = Path.rename, iter(range(renames))
        Path.rename = lambda *paths: os._exit(0) if next(left, None) is None else rename(*paths)
        publish(target)
        os._exit(0)
    os.waitpid(child, 0)
    with parquet_folder.staging_for(target):
        found = sorted(path.read_text() for path in target.iterdir())
    assert found in (["theirs"] * 3, ["new", "theirs"]) and os.listdir(tmp_path) == ["out"]


def test_an_export_replaces_only_an_exports_files(tmp_path):
    model, theirs = model_files.load(SAMPLES / "embeddings-v1"), put(tmp_path / "entities.tsv")
    for format in ("parquet", "npy", "parquet"):
        export(model, tmp_path, format)
    with pytest.raises(gpu.StorageError, match=r"entities\.tsv is not from an export"):
        export(model, tmp_path, "tsv")
    assert are_intact(theirs) and not (tmp_path / "relations.tsv").exists()


def test_a_report_keeps_a_link_and_its_mode_and_passes_over_the_users_page(tmp_path):
    model, [page] = model_files.load(SAMPLES / "embeddings-v1"), put(tmp_path / "report.html")
    for _ in range(2):
        report.write_report(model, report.place_in(tmp_path))
    assert are_intact([page]) and sorted(os.listdir(tmp_path)) == ["report-2.html", "report.html"]
    page.chmod(0o600)
    (tmp_path / "link").symlink_to(page)
    report.write_report(model, tmp_path / "link")
    assert "<html" in page.read_text() and page.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: model_files.save(model_files.load(SAMPLES / "embeddings-v1"), folder),
        lambda folder: bundles.Bundle.read(SAMPLES / "als-v1").write(folder),
    ],
)
def test_saving_a_model_keeps_weights_whose_names_look_like_its_own(tmp_path, save):
    theirs = put(tmp_path / "adapter-2024010512000000.safetensors", tmp_path / ".partial")
    save(tmp_path)
    assert are_intact(theirs) and json.loads((tmp_path / "model.json").read_text())["files"]


def test_the_persist_folder_may_hold_the_users_files(tmp_path):
    root = shutil.copytree(SAMPLES / "persisted-v1", tmp_path / "tables")
    theirs = put(root / "leases" / "office.pdf", root / "generations" / ("a" * 32) / "image.png")
    os.utime(theirs[0], (0, 0))
    collect(BlockStore(str(root)))
    assert are_intact(theirs)

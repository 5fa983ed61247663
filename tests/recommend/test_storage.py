import hashlib
import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose

import flink_gpu as gpu
from flink_gpu.compute import bundles
from flink_gpu.runtime.types import schema_of, schema_to_json
from flink_gpu.storage.part_folders import json_digest
from flink_gpu.worker.serving.trained import TrainedModel
from tests.support.fuzzing import damaged_bytes, damaged_json, randoms, success_or_a_clear_error

SAMPLES = Path(__file__).parents[1] / "samples"
ROWS = pa.table(
    {
        "shares": [[1.0, 3.0], None, [1.0]],
        "tags": [["a", "c"], None, ["new"]],
        "item": [2**62 + 1, None, -5],
        "user": ["u3", None, "new"],
        "age": [31.0, None, 99.0],
    }
)
EXPECTED = [0.5824244022369385, 0.5734280347824097, 0.1102047935128212]
PAIRS = pa.table({"what": [7, 2**62, 1, None], "who": ["ann", "bo", "ann", "bo"]})
INPUTS = {"recommender-v1": ROWS, "als-v1": PAIRS}


def served(folder, rows, output="FLOAT"):
    inputs, outputs = schema_to_json(schema_of(rows.schema)), [{"name": "score", "type": output}]
    model = TrainedModel(str(folder), "", inputs, outputs, torch.device("cpu"))
    return model(*(column.combine_chunks() for column in rows.columns))


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(SAMPLES / "recommender-v1", tmp_path / "model"))


def test_version_1_of_a_network_still_gives_its_scores():
    model = gpu.recommend.load(SAMPLES / "recommender-v1")
    assert (model.config.model, model.history[0].validation.rows) == ("wide_deep", 8)
    assert_allclose(served(SAMPLES / "recommender-v1", ROWS), EXPECTED, atol=1e-6)


@pytest.mark.parametrize(
    ("sample", "columns", "expected"),
    [
        ("recommender-v2", 4, [[0.692996, 0.399494, 0.634662], [18.28302, 28.99527, 15.62189]]),
        ("two-tower-v2", 3, [[0.636464, -0.785296, 0.813589]]),
        ("stream-recommender-v2", 3, [[0.731246, 0.447685, 0.609272]]),
    ],
)
def test_version_2_of_a_network_still_gives_its_scores(sample, columns, expected):
    rows = {"user": ["u1", None, "new"], "item": [2, 3, 99], "age": [31.0, None, 99.0]}
    rows = pa.table(rows | {"recent": [[1, 2], None, []]}).select(range(columns))
    outputs = [{"name": f"score_{at}", "type": "DOUBLE"} for at in range(len(expected))]
    inputs = schema_to_json(schema_of(rows.schema))
    model = TrainedModel(str(SAMPLES / sample), "", inputs, outputs, torch.device("cpu"))
    found = model(*(column.combine_chunks() for column in rows.columns))
    assert_allclose(found if len(expected) > 1 else [found], expected, rtol=1e-5)


def test_version_1_of_als_still_gives_its_scores(tmp_path):
    gpu.recommend.load(SAMPLES / "als-v1").save(tmp_path)
    for folder in (SAMPLES / "als-v1", tmp_path):
        assert served(folder, PAIRS).to_pylist() == [4.5, -1.25, 3.5, None]
        assert served(folder, PAIRS.select([1, 0]).rename_columns(["a", "b"]))[0].as_py() == 4.5
    assert bundles.Bundle.read(tmp_path).files.keys() == {"users", "items", "seen"}


@pytest.mark.parametrize(
    ("sample", "rows", "output", "message"),
    [
        ("recommender-v1", ROWS.drop(["age"]), "FLOAT", "inputs lack 'age'"),
        ("recommender-v1", ROWS.set_column(2, "item", ROWS["user"]), "FLOAT", "'item' holds strings"),
        ("recommender-v1", ROWS, "INT", "one score"),
        ("als-v1", ROWS, "FLOAT", "strings and integers"),
    ],
)
def test_a_declaration_must_match_the_model(sample, rows, output, message):
    with pytest.raises(gpu.UsageError, match=message):
        served(SAMPLES / sample, rows, output)


def test_saving_replaces_a_model_and_its_leftovers_but_nothing_else(folder):
    (folder / "notes.txt").write_text("mine")
    (folder / f".partial-{32 * '0'}").write_text("a killed write")
    gpu.recommend.load(SAMPLES / "als-v1").save(folder, seen=False)
    assert sorted(path.name.split("-")[0] for path in folder.iterdir()) == [
        "items",
        "model.json",
        "notes.txt",
        "users",
    ]
    with pytest.raises(gpu.UsageError, match="without its rated pairs"):
        gpu.recommend.load(folder).recommend()
    (folder / "model.json").write_text('{"format": "someone else\'s"}')
    with pytest.raises(gpu.StorageError, match="not a recommender"):
        gpu.recommend.load(SAMPLES / "als-v1").save(folder)


def test_a_full_disk_leaves_the_old_model(folder, monkeypatch):
    before, calls = sorted(folder.iterdir()), iter(range(100))

    def fsync(descriptor):
        if next(calls) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(gpu.StorageError, match="No space left"):
        gpu.recommend.load(SAMPLES / "als-v1").save(folder)
    assert sorted(folder.iterdir()) == before
    assert_allclose(served(folder, ROWS), EXPECTED, atol=1e-6)


def test_damage_and_newer_versions_are_named(folder):
    [part] = folder.glob("tables-1-*")
    part.write_bytes(part.read_bytes()[:-1])
    with pytest.raises(gpu.StorageError, match=f"{part.name} is missing or damaged"):
        gpu.recommend.load(folder)
    manifest = folder / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    with pytest.raises(gpu.StorageError, match="version 3"):
        gpu.recommend.load(folder)
    with pytest.raises(gpu.StorageError, match="There is no model"):
        gpu.recommend.load(folder / "missing")


@pytest.mark.parametrize("sample", INPUTS)
def test_nonsense_under_right_checksums_is_a_clear_error(sample, tmp_path):
    folder = Path(shutil.copytree(SAMPLES / sample, tmp_path / "model"))
    originals = {path: path.read_bytes() for path in folder.iterdir()}
    for random in randoms(150):
        for path, content in originals.items():
            path.write_bytes(content)
        manifest, kind = json.loads(originals[folder / "model.json"]), random.random()
        if kind < 0.6:
            manifest = damaged_json(manifest, random)
        else:
            entry = random.choice(list(manifest["files"].values()))
            (folder / entry["name"]).write_bytes(
                content := damaged_bytes(originals[folder / entry["name"]], random)
            )
            entry["sha256"] = hashlib.sha256(content).hexdigest()
        (folder / "model.json").write_text(json.dumps(signed(manifest)))
        with success_or_a_clear_error(manifest):
            gpu.recommend.load(folder)
            assert len(served(folder, INPUTS[sample])) == len(INPUTS[sample])


def signed(manifest):
    unsigned = {key: value for key, value in manifest.items() if key != "sha256"}
    return unsigned | {"sha256": json_digest(unsigned)}

"""A damaged checkpoint is named, and never half-read."""

import hashlib
import json

import pytest
import torch

import flink_gpu as gpu
from flink_gpu.compute.training import checkpoints, state
from flink_gpu.storage.part_folders import json_digest
from tests.support.fuzzing import damaged_bytes, damaged_json, randoms, success_or_a_clear_error

VALUES = {"model": torch.nn.Linear(2, 2).state_dict(), "plain": {"best": 0.5, 3: (None, b"x", [1])}}


@pytest.fixture
def folder(tmp_path):
    return checkpoints.save(tmp_path, 0, VALUES, lambda value: [value])


def test_nonsense_under_right_checksums_is_an_error(folder):
    file = folder / "manifest.json"
    original = json.loads(file.read_text())
    for random in randoms(200):
        manifest = damaged_json(original, random)
        if random.random() < 0.5:
            contents = damaged_bytes(state.encode("plain", VALUES), random)
            digest = hashlib.sha256(contents).hexdigest()
            (folder / f"{digest}.safetensors").write_bytes(contents)
            manifest = {**original, "ranks": [{"plain": digest}]}
        file.write_text(json.dumps({**manifest, "checksum": json_digest(manifest.get("ranks"))}))
        with success_or_a_clear_error(manifest):
            assert set(gpu.load_checkpoint(folder)) <= {*VALUES, "x"}

"""The samples were trained on EDGES and FEATURES, and every later version must open them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import flink_gpu as gpu
from flink_gpu.compute.embeddings.gnn import applying
from flink_gpu.compute.embeddings.model_files import MODEL
from flink_gpu.compute.embeddings.partitioned.placement import Budget
from flink_gpu.storage import part_folders
from tests.support.fuzzing import damaged_json, randoms, success_or_a_clear_error

SAMPLES = Path(__file__).parents[1] / "samples"
EDGES = pa.table({"head": ["a", "b", "c", "d"], "tail": ["b", "c", "a", "e"]})
FEATURES = pa.table({"id": list("abcde"), "vector": [[2.0, 0], [1, 0], [1, 1], [0, 3], [0, 1]]})
EXPECTED = {
    "classifier-v1": [0.688248, 0.311752],
    "encoder-v1": [-0.914049, 0.675649, 0.777083, 0.291826],
}


def outputs_of_a(path):
    model = gpu.embeddings.load(path)
    if isinstance(model, gpu.embeddings.Classifier):
        model.evaluate(pa.table({"id": ["a"], "label": ["x"]}))
        model.predict(pa.table({"id": ["a"]}))
        return model.to_arrow().sort_by("id")["probabilities"][0].as_py()
    names, vectors = model.to_numpy()
    return vectors[names.index("a")]


def applied(source, graph, output):
    applying.apply(source, graph, torch.device("cpu"), output, Budget(1 << 30))
    return output


@pytest.mark.parametrize("sample", EXPECTED)
def test_a_sample_opens_and_its_encoder_gives_the_stored_outputs(lab, sample):
    again = applied(SAMPLES / sample, lab.graph(EDGES, nodes=FEATURES), lab.folder())
    for path in (SAMPLES / sample, again):
        np.testing.assert_allclose(outputs_of_a(path), EXPECTED[sample], atol=1e-5)


@pytest.mark.parametrize("sample", EXPECTED)
def test_nonsense_under_a_right_checksum_is_a_clear_error(lab, sample):
    graph, copy = lab.graph(EDGES, nodes=FEATURES), Path(shutil.copytree(SAMPLES / sample, lab.folder()))
    manifest = MODEL.at(copy).open().manifest
    for random in randoms(50):
        key = random.choice([key for key in manifest if key != "run"] + ["encoder"] * 6)
        given = damaged_json({key: manifest[key]}, random)
        changed = {name: value for name, value in manifest.items() if name != key} | given
        (copy / MODEL.manifest).write_text(
            json.dumps(changed | {"sha256": part_folders.json_digest(changed)})
        )
        with success_or_a_clear_error(given):
            np.testing.assert_allclose(outputs_of_a(copy), EXPECTED[sample], atol=1e-5)
        with success_or_a_clear_error(given):
            applied(copy, graph, lab.folder())


def test_a_sample_whose_features_have_bounds(lab):
    """Its first feature is a year."""
    vectors = [[2020 + first, second] for first, second in FEATURES["vector"].to_pylist()]
    graph = lab.graph(EDGES, nodes=FEATURES.set_column(1, "vector", pa.array(vectors)))
    again = applied(SAMPLES / "classifier-v2", graph, lab.folder())
    for path in (SAMPLES / "classifier-v2", again):
        np.testing.assert_allclose(outputs_of_a(path), [0.554845, 0.445155], atol=1e-5)

"""Whatever is stored with checksums gives, after any damage, a clear error or the undamaged answer."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

import flink_gpu as gpu
from flink_gpu.compute import bundles
from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.gnn.encoder_files import StoredEncoder
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.linalg.models import Fitted
from flink_gpu.compute.training import checkpoints, state
from flink_gpu.formats.delimited import scan_csv
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.table_rows import StoredRows
from tests.support.fuzzing import check_damaged_files, flipped_bit, randoms, success_or_a_clear_error

SAMPLES = Path(__file__).parent / "samples"


def plain(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def table(path):
    store = BlockStore(str(path))
    with store.resolve("a/sample") as manifest:
        return manifest.schema, manifest.level, manifest.created, StoredRows(manifest).to_arrow().to_pylist()


def checkpoint(path):
    found = checkpoints.latest(path)
    ranks = enumerate(found.ranks)
    return [{name: state.encode(name, found.read(rank, name)) for name in names} for rank, names in ranks]


def embeddings(path):
    model = model_files.open_model(path)
    shards = [(names.to_pylist(), vectors.tolist()) for names, vectors in model.shards()]
    return model.config, model.history, shards, model.relations_RD.tolist()


def embeddings_left_on_disk(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_files, "LARGEST_IN_MEMORY", 0)
        return embeddings(path)


def every_part(path):
    return model_files.MODEL.at(path).read(
        lambda found: (found.manifest, [plain(found.part(n)) for n in found.files])
    )


def classifier(path):
    return gpu.embeddings.load(path).to_arrow().to_pylist(), plain(StoredEncoder(path).encoder.state_dict())


def graph(path):
    found = PartitionedGraph(path)
    edges = [part.to_pylist() for split in found.edge_counts for part in found.named_edges(split)]
    return edges, [
        (plain(found.entity_part(at)), found.features(at).tolist()) for at in range(found.partitions)
    ]


def recommender(path):
    bundle = bundles.Bundle.read(path)
    return bundle.description, bundle.files


def linear(path):
    return {name: np.asarray(value).tolist() for name, value in Fitted.load(path).values.items()}


@pytest.mark.parametrize(
    ("sample", "read"),
    [
        ("persisted-v1", table),
        ("training-v1", checkpoint),
        ("training-position-v2", checkpoint),
        ("embeddings-v1", embeddings),
        ("embeddings-v1/checkpoint", every_part),
        ("partitioned-embeddings-v1", embeddings_left_on_disk),
        ("encoder-v1", every_part),
        ("classifier-v1", classifier),
        ("embedding-graph-v1", graph),
        ("recommender-v1", recommender),
        ("stream-recommender-v2", recommender),
        ("als-v1", recommender),
        ("pca-v1", linear),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_never_gives_another_answer(tmp_path, sample, read):
    home = shutil.copytree(SAMPLES / sample, tmp_path / "copy")
    files = [path for path in home.rglob("*") if path.is_file() and path.stat().st_size]
    check_damaged_files(files, lambda: read(home), rounds=150)


def test_a_damaged_compressed_file_never_gives_other_rows(tmp_path):
    file, original = tmp_path / "t.csv.gz", gzip.compress(b"a,b\n1,2.5\n3,4.5\n", compresslevel=0, mtime=0)
    for random in randoms(60):
        file.write_bytes(contents := flipped_bit(original, random))
        with success_or_a_clear_error(contents):
            assert scan_csv(file).to_arrow().to_pydict() == {"a": [1, 3], "b": [2.5, 4.5]}

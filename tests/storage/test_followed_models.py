"""Following any model's folder."""

import shutil

import pyarrow as pa
import torch

from flink_gpu.compute.embeddings import model_files, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.runtime.types import parse_type, schema_to_json
from flink_gpu.worker.serving.trained import TrainedModel
from tests.embeddings.reference import families
from tests.recommend.gangs import clicks, train

CPU = torch.device("cpu")


def test_a_version_that_cannot_be_used_leaves_the_last_in_place(tmp_path, caplog):
    folder = tmp_path / "model"

    def publish(seed):
        model = trainer.train(families()[0], TrainingConfig(dim=4, epochs=1, seed=seed), CPU)
        model_files.save(model, folder)
        return model.vectors(["f0m0"])[0].tolist()

    def served():
        vectors, versions = following(pa.array(["f0m0"]))
        return vectors[0].as_py(), versions[0]

    first = publish(0)
    columns = ({"id": "STRING"}, {"v": "ARRAY<FLOAT>", "n": "BIGINT"})
    declared = (schema_to_json({name: parse_type(text) for name, text in each.items()}) for each in columns)
    following = TrainedModel(str(folder), "", *declared, CPU, refresh=0, version_column="n")
    assert served() == (first, 1)
    second = publish(1)
    (part := next(folder.glob("entities-*"))).rename(tmp_path / "aside")
    assert served() == (first, 1) and "version 1 of" in caplog.text
    (tmp_path / "aside").rename(part)
    assert served() == (second, 2)
    shutil.rmtree(folder)
    assert served() == (second, 2)
    train(clicks(50), request={"output": folder})
    assert served() == (second, 2)
    shutil.rmtree(folder)
    assert (third := publish(2)) != second and served() == (third, 1)

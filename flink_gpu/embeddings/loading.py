"""`load`: a stored model of either kind."""

from __future__ import annotations

import torch

from flink_gpu.compute.embeddings.gnn.classifier import NodeClasses
from flink_gpu.compute.embeddings.model_files import CLASSIFICATION, MODEL, open_model
from flink_gpu.embeddings.classifier import Classifier
from flink_gpu.embeddings.model import Model
from flink_gpu.errors import UsageError
from flink_gpu.storage.part_folders import Contents
from flink_gpu.storage.paths import Location, locate


def load(folder: Location, *, decoder: torch.nn.Module | None = None) -> Model | Classifier:
    """Load a model, checking every file's checksum before its first use. No code is stored or run.

    A model that was trained with a torch module needs an instance of it as `decoder` to give scores.
    """

    def opened(contents: Contents) -> Model | Classifier:
        if contents.manifest.get("task") != CLASSIFICATION:
            return Model(open_model(contents.folder, decoder))
        if decoder is not None:
            raise UsageError("This model classifies nodes, and takes no module. Leave out decoder=.")
        return Classifier(NodeClasses(contents.folder))

    return MODEL.at(locate(folder, "folder")).read(opened)

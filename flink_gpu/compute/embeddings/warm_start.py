"""Starting from another model's vectors, wherever the names match."""

from __future__ import annotations

import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import Vocabulary
from flink_gpu.errors import UsageError
from flink_gpu.storage.paths import AnyPath

_NAMES_AT_ONCE = 1 << 16


class WarmStart:
    def __init__(self, path: AnyPath, config: TrainingConfig, module: torch.nn.Module | None) -> None:
        self._old = model_files.open_model(path)
        stored = self._old.config
        if (stored.model, stored.dim) != (config.model, config.dim):
            raise UsageError(
                f"{path} holds a {stored.model} model of dim {stored.dim}, which cannot start "
                f"a {config.model} model of dim {config.dim}. Use the same model and dim."
            )
        if module is not None:
            self._old = model_files.open_model(path, module)

    def fill_entities(self, names: pa.Array, entities_ED: Tensor) -> None:
        for start in range(0, len(names), _NAMES_AT_ONCE):
            rows = entities_ED[start : start + _NAMES_AT_ONCE]
            old = self._old.vectors(names[start : start + _NAMES_AT_ONCE].to_pylist()).to(rows.device)
            rows.copy_(torch.where(old.isnan(), rows, old))

    def fill_relations(self, names: Vocabulary, relations_RD: Tensor, module: torch.nn.Module | None) -> None:
        old, device = self._old, relations_RD.device
        rows = old.relation_names.encode(names.names)
        rows = torch.cat([rows, rows.where(rows < 0, rows + old.inverse_offset)])[: len(relations_RD)]
        relations_RD[(rows >= 0).to(device)] = old.relations_RD[rows[rows >= 0]].to(device)
        if module is not None and old.module is not None:
            module.load_state_dict(old.module.state_dict())

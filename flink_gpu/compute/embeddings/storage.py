"""How embeddings map onto a folder. A checkpoint is a model with further parts.

Entities are stored as a list of shards, each with its own names and vectors, in row order.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import folder
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import make_decoder
from flink_gpu.compute.embeddings.edges import Vocabulary, pack_names, unpack_names
from flink_gpu.compute.embeddings.model import Embeddings, Epoch
from flink_gpu.errors import UsageError

_SHARD_BYTES = 1 << 30


def save(
    model: Embeddings,
    path: Path,
    extra_description: Mapping[str, Any] | None = None,
    extra_parts: folder.Parts | None = None,
) -> None:
    stride = max(1, _SHARD_BYTES // (4 * model.config.dim))
    shards = {
        f"entities-{index:05}": _named_rows(
            model.entity_names.names[start : start + stride], model.entities_ED[start : start + stride]
        )
        for index, start in enumerate(range(0, len(model.entity_names), stride))
    }
    parts = shards | {"relations": _named_rows(model.relation_names.names, model.relations_RD)}
    if model.module is not None:
        # Tied parameters share memory, which safetensors refuses.
        parts["decoder"] = {name: value.clone() for name, value in model.module.state_dict().items()}
    description = {
        "config": dataclasses.asdict(model.config),
        "entities": len(model.entity_names),
        "relations": len(model.relation_names),
        "entity_shards": list(shards),
        "run": model.run,
        "history": [dataclasses.asdict(epoch) for epoch in model.history],
    }
    folder.write(path, description | dict(extra_description or {}), parts | (extra_parts or {}))


def load(path: Path, module: torch.nn.Module | None = None) -> Embeddings:
    """Load a model onto the CPU. A custom decoder's weights go into a copy of `module`.

    Without `module`, such a model gives its vectors but no scores.
    """
    return assemble(*folder.read(path), module)


def assemble(manifest: Mapping[str, Any], parts: folder.Parts, module: torch.nn.Module | None) -> Embeddings:
    config = TrainingConfig.create(**manifest["config"])
    if module is not None:
        make_decoder(config.model, module)
        module = copy.deepcopy(module).cpu().eval()
        restore_module(module, parts["decoder"])
    shards = [parts[name] for name in manifest["entity_shards"]]
    return Embeddings(
        config=config,
        entity_names=Vocabulary(pa.concat_arrays([_names(shard) for shard in shards])),
        relation_names=Vocabulary(_names(parts["relations"])),
        entities_ED=torch.cat([shard["vectors"] for shard in shards]),
        relations_RD=parts["relations"]["vectors"].clone(),
        module=module,
        history=tuple(Epoch(**epoch) for epoch in manifest["history"]),
        run=manifest["run"],
    )


def restore_module(module: torch.nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(
            f"The stored weights do not fit this {type(module).__name__}. "
            f"Build the module as it was built for training.\n{error}"
        ) from error


def _named_rows(names: pa.Array, vectors: Tensor) -> dict[str, Tensor]:
    offsets, text = pack_names(names)
    return {
        "vectors": vectors,
        "name_offsets": torch.from_numpy(offsets),
        "name_bytes": torch.from_numpy(text),
    }


def _names(part: Mapping[str, Tensor]) -> pa.Array:
    return unpack_names(part["name_offsets"].numpy().copy(), part["name_bytes"].numpy().copy())

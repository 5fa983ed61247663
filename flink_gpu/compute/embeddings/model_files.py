"""How embeddings map onto a folder. A checkpoint is a model with further parts.

Entities are stored as a list of shards, each with its own names and vectors, in row order. A partitioned
graph's model has a shard for each partition, with the names' keys, so a name is found without loading it.
"""

from __future__ import annotations

import copy
import copyreg
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.checks import check_count
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import Vocabulary, name_part, part_names
from flink_gpu.compute.embeddings.history import Epoch, GraphEpoch
from flink_gpu.compute.embeddings.mapped_model import StoredEmbeddings
from flink_gpu.compute.embeddings.model import Embeddings, Extras, Trained
from flink_gpu.compute.embeddings.module_decoders import make_decoder
from flink_gpu.compute.fitting.modules import restore_module
from flink_gpu.compute.fitting.settings import CUSTOM_MODEL
from flink_gpu.storage.part_folders import Contents, FolderKind, Parts
from flink_gpu.storage.paths import AnyPath

LARGEST_IN_MEMORY = 256 << 20
"""The most bytes of entities that travel to the client, or that it loads."""

MODEL = FolderKind(
    formats=("flink-gpu-embeddings",), description="an embedding model", writer="embeddings.train"
)
CLASSIFICATION = "node_classification"
"""A classifier's `task` in its manifest."""
R = TypeVar("R", bound=GraphEpoch)
_SHARD_BYTES = 1 << 30
_OWN_FIELDS = {"format", "version", "files", "config", "entities", "relations", "run", "history"}
_OWN_FIELDS |= {"entity_shards", "entity_keys", "checkpoint"}
_OWN_PARTS = ("entities-", "relations", "decoder", "optimizer", "best")


def save(
    model: Trained,
    path: AnyPath,
    extra_description: Mapping[str, Any] | None = None,
    extra_parts: Parts | None = None,
) -> None:
    if isinstance(model, StoredEmbeddings):
        return _copy(model.contents, path)
    assert isinstance(model, Embeddings)
    stride = max(1, _SHARD_BYTES // (4 * model.config.dim))
    shards = {
        f"entities-{index:05}": named_rows(
            model.entity_names.names[start : start + stride], model.entities_ED[start : start + stride]
        )
        for index, start in enumerate(range(0, len(model.entity_names), stride))
    }
    parts = shards | small_parts(model.relation_names, model.relations_RD, model.module)
    sizes = {"entities": model.entity_count, "relations": len(model.relation_names)}
    description = (
        describe_run(model.config, model.run, model.history) | sizes | {"entity_shards": list(shards)}
    )
    MODEL.at(path).write(
        model.extras.description | description | dict(extra_description or {}),
        model.extras.parts | parts | (extra_parts or {}),
    )


def small_parts(names: Vocabulary, relations_RD: Tensor, module: torch.nn.Module | None) -> Parts:
    parts = {"relations": named_rows(names.names, relations_RD)}
    if module is not None:
        # Tied parameters share memory, which safetensors refuses.
        parts["decoder"] = {name: value.clone() for name, value in module.state_dict().items()}
    return parts


def named_rows(names: pa.Array, vectors: Tensor) -> dict[str, Tensor]:
    return {"vectors": vectors, **name_part(names)}


def load(path: AnyPath, module: torch.nn.Module | None = None) -> Embeddings:
    """Load a model onto the CPU. A custom decoder's weights go into a copy of `module`.

    Without `module`, such a model gives its vectors but no scores.
    """
    return MODEL.at(path).read(lambda contents: _load(contents, module))


def open_model(path: AnyPath, module: torch.nn.Module | None = None) -> Embeddings | StoredEmbeddings:
    """`load`, except that the entities of a large model stay in their files."""
    return MODEL.at(path).read(lambda contents: _open(contents, module))


def assemble(manifest: Mapping[str, Any], parts: Parts, module: torch.nn.Module | None) -> Embeddings:
    shared = _shared_fields(manifest, parts)
    shards = [parts[name] for name in manifest["entity_shards"]]
    model = Embeddings(
        entity_names=Vocabulary(pa.concat_arrays([part_names(shard) for shard in shards])),
        entities_ED=torch.cat([shard["vectors"] for shard in shards]),
        module=_restored(module, shared["config"], parts),
        **shared,
    )
    if model.entities_ED.shape != (len(model.entity_names), model.config.dim):
        raise ValueError("The vectors do not match their description.")
    return model


def _open(contents: Contents, module: torch.nn.Module | None) -> Embeddings | StoredEmbeddings:
    size = sum(entry["bytes"] for name, entry in contents.files.items() if name.startswith("entities-"))
    if "entity_keys" not in contents.manifest or size <= LARGEST_IN_MEMORY:
        return _load(contents, module)
    return _mapped(contents, module)


def _mapped(contents: Contents, module: torch.nn.Module | None) -> StoredEmbeddings:
    manifest = contents.manifest
    contents.check_sizes()
    parts = {name: contents.part(name) for name in model_parts(contents) if not name.startswith("entities-")}
    with contents.interpreting():
        sizes = [check_count(size, "size", 0) for size in manifest["entity_keys"]["sizes"]]
        if sum(sizes) != manifest["entities"] or len(sizes) != len(manifest["entity_shards"]):
            raise ValueError
        salt = check_count(manifest["entity_keys"]["salt"], "salt", 0)
        shared = _shared_fields(manifest, parts)
    module = _restored(module, shared["config"], parts)
    return StoredEmbeddings(contents=contents, sizes=sizes, salt=salt, module=module, **shared)


# Its folder's URI may hold credentials. Without its vectors it is too small a blob to be written to a file.
copyreg.pickle(StoredEmbeddings, lambda model: (_mapped, (model.contents, model.module)))


def _load(contents: Contents, module: torch.nn.Module | None) -> Embeddings:
    parts = {name: contents.part(name) for name in model_parts(contents)}
    with contents.interpreting():
        model = assemble(contents.manifest, parts, None)
    return dataclasses.replace(model, module=_restored(module, model.config, parts))


def model_parts(contents: Contents) -> list[str]:
    """The parts that are the model, and not only its checkpoint."""
    return [name for name in contents.files if not name.startswith(("optimizer", "best"))]


def model_description(contents: Contents) -> dict[str, Any]:
    return {key: value for key, value in contents.manifest.items() if key not in ("files", "checkpoint")}


def _copy(contents: Contents, path: AnyPath) -> None:
    (folder := MODEL.at(path)).prepare()
    files = {name: contents.files[name] for name in model_parts(contents)}
    contents.check_sizes()
    with folder.locked():
        folder.link(contents.folder, files.values())
        folder.commit(model_description(contents), files)


def describe_run(
    config: TrainingConfig, run: Mapping[str, Any], history: Sequence[GraphEpoch]
) -> dict[str, Any]:
    epochs = [dataclasses.asdict(epoch) for epoch in history]
    return {"config": dataclasses.asdict(config), "run": dict(run), "history": epochs}


def _shared_fields(manifest: Mapping[str, Any], parts: Parts) -> dict[str, Any]:
    config, relations = TrainingConfig.create(**manifest["config"]), parts["relations"]
    names, vectors = Vocabulary(pa.concat_arrays([part_names(relations)])), relations["vectors"].clone()
    is_custom = config.model == CUSTOM_MODEL
    width = vectors.shape[1] if is_custom else make_decoder(config.model).relation_dim(config.dim)
    if vectors.shape != (config.relation_rows(len(names)), width):
        raise ValueError("The relations do not match their description.")
    return {
        "config": config,
        "relation_names": names,
        "relations_RD": vectors,
        "history": read_history(manifest, Epoch),
        "run": dict(manifest["run"].items()),
        "extras": Extras(
            {key: value for key, value in manifest.items() if key not in _OWN_FIELDS},
            {name: part for name, part in parts.items() if not name.startswith(_OWN_PARTS)},
        ),
    }


def read_history(manifest: Mapping[str, Any], record: type[R]) -> tuple[R, ...]:
    history = tuple(record(**epoch) for epoch in manifest["history"])
    for number, epoch in enumerate(history, start=1):
        optional = (value for value in dataclasses.astuple(epoch) if value is not None)
        if epoch.epoch != number or not all(map(math.isfinite, (epoch.loss, epoch.seconds, *optional))):
            raise ValueError("An epoch is out of order, or not finite.")
        if (epoch.merit is None) != (history[0].merit is None):
            raise ValueError("Only some epochs are validated.")
    return history


def copy_into(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    """Raises KeyError or ValueError where they do not match."""
    for name, target in targets.items():
        if sources[name].shape != target.shape:
            raise ValueError(name)
        target.copy_(sources[name])


def _restored(module: torch.nn.Module | None, config: TrainingConfig, parts: Parts) -> torch.nn.Module | None:
    if module is not None:
        make_decoder(config.model, module)
        module = copy.deepcopy(module).cpu().eval()
        restore_module(module, parts.get("decoder", {}))
    return module

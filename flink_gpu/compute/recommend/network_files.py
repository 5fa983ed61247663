"""How a trained network maps onto a bundle.

The files are `features`, `network`, and `tables-<rank>-<n>`. A tensor in the last is named
`<table's number>.<start>.<step>`, and holds the rows `start`, `start + step`, ... of that table.

A stream's model has `<table's number>.rows` and `.vectors` there instead, and `keys-<n>` with the keys of
some rows. Its later files replace rows of its earlier ones.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor, nn

from flink_gpu.compute.bundles import STREAM, TABLE_FILES, Bundle
from flink_gpu.compute.fitting.modules import restore_module
from flink_gpu.compute.fitting.settings import CUSTOM_MODEL
from flink_gpu.compute.recommend import networks
from flink_gpu.compute.recommend.attention import inside
from flink_gpu.compute.recommend.config import TrainingConfig, config_from
from flink_gpu.compute.recommend.features import Features
from flink_gpu.compute.recommend.keyed_features import KeyedFeatures
from flink_gpu.compute.recommend.layer import Shard
from flink_gpu.compute.recommend.metrics import Result, by_label, result_from
from flink_gpu.compute.recommend.stream_vocabulary import Places
from flink_gpu.compute.recommend.table_memory import VECTORS
from flink_gpu.compute.training import state
from flink_gpu.errors import UsageError

KEY_FILES = "keys-"
_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class Epoch:
    number: int
    loss: float
    """The mean loss of its steps' rows."""
    validation: Result | None = None

    @property
    def merit(self) -> tuple[float, ...] | None:
        return (
            None
            if self.validation is None
            else (-sum(each.loss for each in by_label(self.validation).values()),)
        )

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> Epoch:
        metrics = saved["validation"] and result_from(saved["validation"])
        return Epoch(saved["number"], saved["loss"], metrics)


def describe(
    config: TrainingConfig, features: Features, weights: Mapping[str, Tensor], history: Sequence[Epoch]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """A bundle's description, and its files but for the tables."""
    described, arrays = features.to_arrays()
    epochs = [dataclasses.asdict(epoch) for epoch in history]
    description = {"config": dataclasses.asdict(config), "features": described, "history": epochs}
    files = {"features": safetensors.numpy.save(arrays), "network": safetensors.torch.save(dict(weights))}
    return description, files


def table_files(pieces: Sequence[Shard], tables: Sequence[str], mark: object) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content. `mark` tells them from those of other calls."""
    numbers, names = {name: number for number, name in enumerate(tables)}, map(str, itertools.count())
    tensors: dict[str, Tensor] = {}
    for at, piece in enumerate(pieces, 1):
        number = numbers[piece["table"]]
        if "rows" in piece:
            tensors |= {f"{number}.rows": piece["rows"].int(), f"{number}.vectors": piece[VECTORS]}
        else:
            tensors[f"{number}.{piece['start']}.{piece['step']}"] = piece[VECTORS]
        if at == len(pieces) or sum(each.nbytes for each in tensors.values()) >= _FILE_BYTES:
            yield f"{TABLE_FILES}{mark}-{next(names)}", safetensors.torch.save(host_copies(tensors))
            tensors = {}


def host_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies that share no memory, as safetensors requires."""
    return {name: state.whole(each) for name, each in tensors.items()}


class Recommender:
    """A bundle, read. Nothing of the tables' size is allocated until `check` has passed."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        with bundle.interpreting():
            description = bundle.description
            self.config = config_from(description["config"])
            arrays = safetensors.numpy.load(bundle.files["features"])
            self.stream: Mapping[str, Any] | None = description.get(STREAM)
            self.features = (KeyedFeatures if self.stream else Features).from_arrays(
                description["features"], arrays
            )
            if isinstance(self.features, KeyedFeatures):
                self.features.table_rows = description[STREAM]["rows"]
            self.history = tuple(map(Epoch.from_dict, description["history"]))
            if self.features.label is None:
                raise ValueError("it has no label")
            self.tables = networks.tables_of(self.config, self.features)

    def check(self) -> Recommender:
        """Make sure that the files hold all that the description says. `mapped` checks the rest."""
        with self.bundle.interpreting():
            if self.bundle.folder is None and not self.stream:
                self._check_rows(self.pieces())
            if self.config.model != CUSTOM_MODEL:
                self.network(None)
        return self

    def mapped(self) -> list[Shard]:
        with self.bundle.interpreting():
            self._check_rows(pieces := list(self.pieces()))
        return pieces

    def places(self, earlier: Places | None = None) -> Places:
        """Which key of a stream's model has which row. The files may hold only the changes to `earlier`."""
        assert isinstance(self.features, KeyedFeatures)
        places = earlier or Places(self.features.table_rows, len(self.features.specs.sparse))
        for name, content in self.bundle.files.items():
            if name.startswith(KEY_FILES):
                changes = safetensors.numpy.load(content)
                places.keys[changes["rows"]] = changes["keys"].view(np.uint64)
        return places

    def _check_rows(self, pieces: Iterable[Shard]) -> None:
        rows = {name: 0 for name, table in self.tables.items() if table.shares is None}
        for piece in pieces:
            table, vectors = self.tables[piece["table"]], piece[VECTORS]
            last = piece["start"] + piece["step"] * (len(vectors) - 1)
            fits = vectors.shape[1:] == (table.dim,) and 0 <= piece["start"] <= last < table.rows
            rows[piece["table"]] += len(vectors) if fits else table.rows + 1
        if odd := [name for name, count in rows.items() if count != self.tables[name].rows]:
            raise ValueError(f"the rows of {odd[0]!r} do not add up")

    def pieces(self) -> Iterator[Shard]:
        """Those of a model that stays in its folder are mapped from there."""
        bundle = self.bundle
        for file in (name for name in (*bundle.files, *bundle.left_out) if name.startswith(TABLE_FILES)):
            yield from self.pieces_in(
                bundle.folder.part(file) if bundle.folder else safetensors.torch.load(bundle.files[file])
            )

    def pieces_in(self, tensors: Mapping[str, Tensor]) -> Iterator[Shard]:
        names = list(self.tables)
        for key, tensor in tensors.items():
            number, *place = key.split(".")
            if place == ["rows"]:
                yield {
                    "table": names[int(number)],
                    "rows": tensor.long(),
                    VECTORS: tensors[f"{number}.vectors"],
                }
            elif place != ["vectors"]:
                yield {
                    "table": names[int(number)],
                    "start": int(place[0]),
                    "step": int(place[1]),
                    VECTORS: tensor,
                }

    def vectors(self, name: str) -> Tensor:
        whole = torch.empty(self.tables[name].rows, self.tables[name].dim, dtype=torch.float32)
        for piece in self.pieces():
            if piece["table"] == name:
                whole[piece["start"] :: piece["step"]][: len(piece[VECTORS])] = piece[VECTORS]
        return whole

    def weights(self) -> dict[str, Tensor]:
        with self.bundle.interpreting():
            return safetensors.torch.load(self.bundle.files["network"])

    def network(self, module: nn.Module | None) -> nn.Module:
        """The network on the CPU. A user's weights go into a copy of their `module`."""
        weights = self.weights()
        if self.config.model != CUSTOM_MODEL:
            if module is not None:
                raise UsageError(f"This is a built-in {self.config.model} model. Leave out module=.")
            network = networks.build(self.config, self.features)
            network.load_state_dict(weights, assign=True)
            return network.float().eval()
        if not isinstance(module, nn.Module):
            raise UsageError(
                "This model was trained with a torch module of your own, whose code is not stored. Score it "
                "from Python, after gpu.recommend.load(folder, module=YourModule())."
            )
        network = networks.around(copy_of(inside(module)), self.config, self.features)
        restore_module(network, weights)
        return network.eval()


def copy_of(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).cpu()

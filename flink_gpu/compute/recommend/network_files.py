"""How a trained network maps onto a bundle.

The files are `features`, `network`, and `tables-<rank>-<n>`. A tensor in the last is named
`<table's number>.<start>.<step>`, and holds the rows `start`, `start + step`, ... of that table.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor, nn

from flink_gpu.compute.bundles import Bundle
from flink_gpu.compute.fitting.modules import restore_module
from flink_gpu.compute.fitting.settings import CUSTOM_MODEL
from flink_gpu.compute.recommend import networks
from flink_gpu.compute.recommend.config import TrainingConfig
from flink_gpu.compute.recommend.features import Features
from flink_gpu.compute.recommend.layer import Shard
from flink_gpu.compute.recommend.metrics import Metrics
from flink_gpu.compute.recommend.table_memory import VECTORS
from flink_gpu.compute.training import state
from flink_gpu.errors import UsageError

_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class Epoch:
    number: int
    loss: float
    """The mean log loss of its steps' rows."""
    validation: Metrics | None = None

    @property
    def merit(self) -> tuple[float, ...] | None:
        return None if self.validation is None else (-self.validation.log_loss,)

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> Epoch:
        metrics = saved["validation"] and Metrics(**saved["validation"])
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


def table_files(pieces: Sequence[Shard], tables: Sequence[str], rank: int) -> dict[str, bytes]:
    numbers = {name: number for number, name in enumerate(tables)}
    batches: list[dict[str, Tensor]] = []
    size = _FILE_BYTES
    for piece in pieces:
        if size >= _FILE_BYTES:
            batches.append({})
            size = 0
        batches[-1][f"{numbers[piece['table']]}.{piece['start']}.{piece['step']}"] = piece[VECTORS]
        size += piece[VECTORS].nbytes
    return {
        f"tables-{rank}-{index}": safetensors.torch.save(host_copies(tensors))
        for index, tensors in enumerate(batches)
    }


def host_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies that share no memory, as safetensors requires."""
    return {name: state.whole(each) for name, each in tensors.items()}


class Recommender:
    """A bundle, read. Nothing of the tables' size is allocated until `check` has passed."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        with bundle.interpreting():
            description = bundle.description
            self.config = TrainingConfig(**description["config"])
            arrays = safetensors.numpy.load(bundle.files["features"])
            self.features = Features.from_arrays(description["features"], arrays)
            self.history = tuple(map(Epoch.from_dict, description["history"]))
            self.tables = networks.tables_of(self.config, self.features)

    def check(self) -> Recommender:
        """Make sure that the files hold all that the description says."""
        with self.bundle.interpreting():
            if self.features.label is None:
                raise ValueError("it has no label")
            rows = dict.fromkeys(self.tables, 0)
            for piece in self.pieces():
                table, vectors = self.tables[piece["table"]], piece[VECTORS]
                last = piece["start"] + piece["step"] * (len(vectors) - 1)
                fits = vectors.shape[1:] == (table.dim,) and 0 <= piece["start"] <= last < table.rows
                rows[piece["table"]] += len(vectors) if fits else table.rows + 1
            if odd := [name for name, table in self.tables.items() if rows[name] != table.rows]:
                raise ValueError(f"the rows of {odd[0]!r} do not add up")
            if self.config.model != CUSTOM_MODEL:
                self.network(None)
        return self

    def pieces(self) -> Iterator[Shard]:
        names = list(self.tables)
        for file, content in self.bundle.files.items():
            for key, vectors in safetensors.torch.load(content).items() if file.startswith("tables-") else ():
                number, start, step = map(int, key.split("."))
                yield {"table": names[number], "start": start, "step": step, VECTORS: vectors}

    def vectors(self, name: str) -> Tensor:
        whole = torch.empty(self.tables[name].rows, self.tables[name].dim, dtype=torch.float32)
        for piece in self.pieces():
            if piece["table"] == name:
                whole[piece["start"] :: piece["step"]][: len(piece[VECTORS])] = piece[VECTORS]
        return whole

    def network(self, module: nn.Module | None) -> nn.Module:
        """The network on the CPU. A user's weights go into a copy of their `module`."""
        with self.bundle.interpreting():
            weights = safetensors.torch.load(self.bundle.files["network"])
        if self.config.model != CUSTOM_MODEL:
            if module is not None:
                raise UsageError(f"This is a built-in {self.config.model} model. Leave out module=.")
            network = networks.build(self.config, self.features.dense_width, self.tables)
            network.load_state_dict(weights, assign=True)
            return network.float().eval()
        if not isinstance(module, nn.Module):
            raise UsageError(
                "This model was trained with a torch module of your own, whose code is not stored. Score it "
                "from Python, after gpu.recommend.load(folder, module=YourModule())."
            )
        network = copy_of(module)
        restore_module(network, weights)
        return network.eval()


def copy_of(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).cpu()

"""A trained network as a stage of a job, for Python and for SQL."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from flink_gpu.checks import is_kind
from flink_gpu.compute.bundles import NETWORK_FORMAT, RECOMMENDERS, STREAM, TABLE_FILES, Bundle
from flink_gpu.compute.recommend.network_files import KEY_FILES, Recommender
from flink_gpu.compute.recommend.pairs import Pairs
from flink_gpu.compute.recommend.scoring import Scorer, bounded
from flink_gpu.compute.recommend.targets import Targets
from flink_gpu.errors import UsageError
from flink_gpu.storage.followed_models import FollowedModel
from flink_gpu.storage.part_folders import Contents
from flink_gpu.storage.paths import AnyPath


class Predictor:
    """The stage that gives each row's probability or number for each label. Threads may share one.

    Of two towers, it gives the vectors of the `side` whose columns it gets.
    """

    def __init__(
        self,
        columns: Sequence[str],
        device: torch.device,
        model: Bundle,
        module: Sequence[nn.Module] = (),
        side: int | None = None,
    ) -> None:
        self._columns, self._side = list(columns), side
        self._module, self.version = module[0] if module else None, model.revision
        self.scorer = Scorer.load(Recommender(model), self._module, device)
        self._run, self._applied = model.description.get(STREAM, {}).get("run"), _row_files(model)
        is_safe = self.scorer.is_stateless and not module
        self._lock: AbstractContextManager[Any] = nullcontext() if is_safe else threading.Lock()

    def advance(self, folder: AnyPath) -> int | None:
        """See `FollowedModel`. It reads only the changed rows of a stream's model."""

        def changes_in(contents: Contents) -> Bundle | None:
            listed = {name: entry["sha256"] for name, entry in contents.files.items()}
            if (
                contents.manifest.get(STREAM, {}).get("run") != self._run
                or self._applied.items() - listed.items()
            ):
                return None
            contents.files = {
                name: entry for name, entry in contents.files.items() if name not in self._applied
            }
            return Bundle.of(contents)

        if self._run is None or (changes := RECOMMENDERS.at(folder).read(changes_in)) is None:
            return None
        self.scorer.take_changes(Recommender(changes), self._module)
        self._applied |= _row_files(changes)
        return changes.revision

    def outputs(self, *columns: pa.Array) -> Tensor:
        features, outputs = self.scorer.features, [torch.empty(0, self.scorer.objective.width).float()]
        for batch in bounded(
            [features.filled(dict(zip(self._columns, columns, strict=True)), len(columns[0]))]
        ):
            encoded = features(batch)
            with self._lock:
                outputs.append(self.scorer.outputs(encoded))
        return (
            torch.cat(outputs)
            if self._side is None
            else torch.cat(outputs).chunk(2, 1)[self._side].contiguous()
        )

    def __call__(self, *columns: pa.Array) -> np.ndarray | tuple[np.ndarray, ...]:
        outputs, objective = self.outputs(*columns), self.scorer.objective
        if isinstance(objective, Pairs):
            return (outputs if self._side is not None else torch.mul(*outputs.chunk(2, 1)).sum(1)).numpy()
        first, *others = (each.numpy() for each in objective.predictions(outputs))
        return (first, *others) if others else first


class FollowingPredictor:
    """`Predictor` for the newest version in a folder, which must have the same columns and labels.

    `job` differs between calls, so that a worker does not keep an earlier one's version.
    """

    def __init__(
        self,
        columns: Sequence[str],
        device: torch.device,
        folder: AnyPath,
        module: Sequence[nn.Module],
        schema: pa.Schema,
        job: str,
        labels: Sequence[str],
        refresh: float | None,
        version_place: int | None,
    ) -> None:
        def load() -> Predictor:
            bundle = Bundle.read(folder)
            if bundle.format != NETWORK_FORMAT:
                raise UsageError(f"{folder} now holds an ALS model.")
            features = Recommender(bundle).check().features
            features.specs.check_columns(schema)
            if getattr(features.objective, "names", []) != list(labels):
                raise UsageError(f"The model in {folder} now predicts something else.")
            return Predictor(columns, device, bundle, module)

        self._model = FollowedModel(folder, load, refresh, version_place)

    def __call__(self, *columns: pa.Array) -> Any:
        return self._model(*columns)


def declared_predictor(
    bundle: Bundle, inputs: pa.Schema, outputs: pa.Schema, device: torch.device
) -> Predictor:
    """For SQL and Java, which name the inputs and the outputs themselves."""
    features, side = Recommender(bundle).check().features, None
    objective, needed = features.objective, features.columns
    labels, kinds = objective.names if isinstance(objective, Targets) else ["score"], ["floats"]
    if isinstance(objective, Pairs) and is_kind(outputs.types[0], "arrays of floats"):
        side = int(objective.user[0] not in inputs.names)
        needed, kinds = list((objective.user, objective.item)[side]), ["arrays of floats"]
    if len(outputs) != len(labels) or not all(is_kind(type_, kinds[0]) for type_ in outputs.types):
        declared = ", ".join(f"score_{name} FLOAT" for name in labels) if labels[1:] else "score FLOAT"
        raise UsageError(f"The recommender gives one score for each label. Declare OUTPUT ({declared}).")
    if missing := [name for name in needed if name not in inputs.names]:
        raise UsageError(
            f"The model's inputs lack {missing[0]!r}. Declare these columns, under these names: "
            f"{', '.join(needed)}."
        )
    features.specs.check_columns(inputs, needed)
    return Predictor(inputs.names, device, bundle, side=side)


def _row_files(bundle: Bundle) -> dict[str, str]:
    """The checksums of the files of a stream's model that later versions list again."""
    files = bundle.files.items() if STREAM in bundle.description else ()
    return {
        name: hashlib.sha256(each).hexdigest()
        for name, each in files
        if name.startswith((TABLE_FILES, KEY_FILES))
    }

"""The models that this project trains, on Arrow arrays."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from flink_gpu import checks
from flink_gpu.compute import bundles
from flink_gpu.errors import StorageError, UsageError
from flink_gpu.runtime.batches import arrow_from_dense
from flink_gpu.runtime.types import Schema, arrow_schema, schema_from_json
from flink_gpu.storage.followed_models import FollowedModel, Predictor
from flink_gpu.storage.paths import AnyPath, locate
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.worker.serving import SHARED_PATH, Columns

_ANSWERS = "OUTPUT (answers ARRAY<STRING>, scores ARRAY<FLOAT>)"


def _embeddings(folder: AnyPath, inputs: Schema, outputs: Schema, device: torch.device) -> Predictor:
    from flink_gpu.compute.embeddings.serving import EntityLookup, TripleScorer

    are_names = checks.hold(inputs.values(), ["integers or strings"] * len(inputs))
    results = [type_.is_vector for type_ in outputs.values() if type_.dtype in (np.float32, np.float64)]
    if not are_names or len(inputs) > 3 or len(outputs) != 1 or results != [len(inputs) == 1]:
        raise UsageError(
            f"{folder} holds graph embeddings, which map (entity STRING) to an ARRAY<FLOAT>, or "
            "(head STRING, relation STRING, tail STRING) to a FLOAT. Declare one of the two."
        )
    model = (EntityLookup if len(inputs) == 1 else TripleScorer)(folder, device=device)

    def predict(*names: pa.Array) -> Any:
        """NULL stands for the NaN of a name that training never saw."""
        results = model(*(each.to_pylist() for each in names)).cpu().numpy()
        is_unknown = np.isnan(results if results.ndim == 1 else results[:, 0])
        found = arrow_from_dense(results)
        return found.take(pa.array(np.arange(len(found)), mask=is_unknown)) if is_unknown.any() else found

    return _skipping_nulls(predict)


def _best_answers(
    folder: AnyPath, inputs: Schema, outputs: Schema, device: torch.device, k: int, known: StoredRows | None
) -> Predictor:
    from flink_gpu.compute.embeddings import jobs, model_files, predicting, requests, serving

    model, kinds = model_files.open_model(folder), ["arrays of strings", "arrays of floats"][: len(outputs)]
    given, asked = serving.asked_of(model, inputs)
    are_names = checks.hold(inputs.values(), ["integers or strings"] * len(given))
    if not (are_names and checks.hold(outputs.values(), kinds)):
        raise UsageError(f"For its best answers, declare INPUT (head STRING, relation STRING) {_ANSWERS}.")
    if known is not None:
        requests.check_edge_columns(known.schema, "known")
    others = predicting.known_edges(model, [] if known is None else [partial(jobs.read_pieces, known)], asked)
    stage = serving.BestAnswers(model, list(inputs), others, checks.check_count(k, "k"), device)

    def predict(*names: pa.Array) -> Any:
        """A query without answers gets empty lists."""
        best = stage.answers(*names)
        offsets = pa.array(best.parents.searchsorted(np.arange(len(names[0]) + 1)), pa.int32())
        lists = tuple(
            pa.ListArray.from_arrays(offsets, each) for each in (best.names.cast(pa.string()), best.scores)
        )
        return lists if len(outputs) == 2 else lists[0]

    return predict


def _skipping_nulls(predict: Predictor) -> Predictor:
    def on_present(*columns: pa.Array) -> pa.Array:
        if not any(column.null_count for column in columns):
            return predict(*columns)
        present = reduce(pc.and_, (column.is_valid() for column in columns))
        mask = present.to_numpy(zero_copy_only=False)
        found = predict(*(column.filter(present) for column in columns))
        return found.take(pa.array(np.cumsum(mask) - 1, mask=~mask))

    return on_present


def _recommender(folder: AnyPath, inputs: Schema, outputs: Schema, device: torch.device) -> Predictor:
    from flink_gpu.compute.recommend import als_jobs, serving

    if (bundle := bundles.Bundle.read(folder)).format != bundles.ALS_FORMAT:
        return serving.declared_predictor(bundle, arrow_schema(inputs), arrow_schema(outputs), device)
    if not checks.hold(outputs.values(), ["floats"]):
        raise UsageError(
            f"{folder} holds a recommender, which gives one score. Declare OUTPUT (score FLOAT)."
        )
    return als_jobs.declared_predictor(bundle, arrow_schema(inputs), device)


def _classifier(folder: AnyPath, inputs: Schema, outputs: Schema, device: torch.device) -> Predictor:
    from flink_gpu.compute.embeddings.gnn.classifier import ClassLookup, NodeClasses

    model = NodeClasses(folder)
    label = "STRING" if pa.types.is_string(model.labels.type) else "BIGINT"
    kinds = ["strings" if label == "STRING" else "integers", "floats"][: len(outputs)]
    if not (checks.hold(inputs.values(), ["integers or strings"]) and checks.hold(outputs.values(), kinds)):
        raise UsageError(
            f"{folder} holds a node classifier. Declare INPUT (id STRING) OUTPUT (prediction {label}), or "
            "add the output (probability FLOAT)."
        )
    lookup = ClassLookup(**model.lookup_arguments())
    return lookup if len(outputs) == 2 else lambda ids: lookup(ids)[0]


def _linalg(folder: AnyPath, inputs: Schema, outputs: Schema, device: torch.device) -> Predictor:
    from flink_gpu.compute.linalg.serving import declared_predictor

    return _skipping_nulls(declared_predictor(folder, inputs, outputs, device))


TRAINED: dict[str, Callable[[AnyPath, Schema, Schema, torch.device], Predictor]] = {
    "flink-gpu-embeddings": _embeddings,
    bundles.NETWORK_FORMAT: _recommender,
    bundles.ALS_FORMAT: _recommender,
    bundles.LINALG_FORMAT: _linalg,
    "node_classification": _classifier,
}
"""Opens a model's folder, by the `task`, or else the `format`, in its model.json."""


class TrainedModel:
    """A model that this project trained. The declared columns choose what it predicts."""

    def __init__(
        self,
        path: str,
        version: str,
        inputs: Columns,
        outputs: Columns,
        device: torch.device,
        refresh: float | None = None,
        version_column: str | None = None,
        k: int | None = None,
        known: StoredRows | None = None,
    ) -> None:
        folder, given, returned = locate(path), schema_from_json(inputs), schema_from_json(outputs)
        place = list(returned).index(version_column) if version_column in returned else None
        if version_column is not None and (place is None or returned.pop(version_column).dtype != np.int64):
            raise UsageError(f"The version column {version_column!r} must be among the outputs, as a BIGINT.")

        def load() -> Predictor:
            opener = _opener_of(folder)
            if opener is _embeddings and checks.hold([*returned.values()][:1], ["arrays of strings"]):
                return _best_answers(folder, given, returned, device, 10 if k is None else k, known)
            if k is not None or known is not None:
                raise UsageError(
                    f"'k' and 'known' are for a graph's best answers. Declare {_ANSWERS}, or remove them."
                )
            return opener(folder, given, returned, device)

        self._predict = FollowedModel(folder, load, refresh, place)

    def __call__(self, *columns: Any) -> Any:
        return self._predict(*columns)


def _opener_of(folder: AnyPath) -> Callable[[AnyPath, Schema, Schema, torch.device], Predictor]:
    try:
        manifest = json.loads((folder / "model.json").read_bytes())
        return TRAINED.get(manifest.get("task")) or TRAINED[manifest["format"]]
    except OSError as failure:
        raise StorageError(f"{folder} holds no trained model ({failure.strerror}). {SHARED_PATH}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StorageError(
            f"{folder / 'model.json'} is damaged, or is no model that this version of flink-gpu trains."
        ) from None

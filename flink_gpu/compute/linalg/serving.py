"""k-means, PCA and least squares as functions of Arrow arrays, for `ML_PREDICT`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
import torch

from flink_gpu import checks
from flink_gpu.compute.linalg import batch_functions, models
from flink_gpu.compute.linalg.inputs import float_type
from flink_gpu.compute.lists import to_offsets
from flink_gpu.errors import DataError, UsageError
from flink_gpu.kernels.matmul import matmul
from flink_gpu.runtime.batches import IrregularVectorError, arrow_from_dense, dense_view
from flink_gpu.runtime.types import Schema
from flink_gpu.storage.paths import AnyPath

Predictor = Callable[..., pa.Array]


def declared_predictor(folder: AnyPath, inputs: Schema, outputs: Schema, device: torch.device) -> Predictor:
    """The inputs are a vector or, except for k-means, a sparse row's indices and entries."""
    model = models.Fitted.load(folder)
    is_vector = model.kind == models.PCA or not model.values.get("has_one_target", True)
    _check_declaration(folder, model.kind, is_vector, inputs, outputs)
    *_, (column, type_) = inputs.items()
    if model.kind == models.KMEANS:
        centers = torch.tensor(model.values["centers"], device=device)
        assign = partial(batch_functions.assign, centers=centers, column=column)
        return lambda rows: assign(_dense(rows, column, centers.shape[1], device))
    if model.kind == models.PCA:
        weights, mean = model.values["components"].T, model.values["mean"]
        is_narrow = model.values["is_float32"] and not model.values["is_delicate"]
    else:
        weights, is_narrow = model.values["coefficients"], False
        mean = np.zeros(len(weights))
    dtype = getattr(torch, float_type(type_) if is_narrow else "float64")
    weights_DK, mean_D = (torch.tensor(part, dtype=dtype, device=device) for part in (weights, mean))

    def predict(*row: pa.Array) -> pa.Array:
        if len(row) == 1:
            centered_BD = _dense(row[0], column, len(weights), device).to(dtype) - mean_D
            found = matmul(centered_BD, weights_DK).cpu().numpy()
        else:
            found = _sparse(*row, width=len(weights)) @ weights - mean @ weights
        return arrow_from_dense(found if is_vector else found[:, 0])

    return predict


def _check_declaration(folder: AnyPath, kind: str, is_vector: bool, inputs: Schema, outputs: Schema) -> None:
    forms = [["arrays of numbers"]]
    if kind != models.KMEANS:
        forms.append(["arrays of integers", "arrays of numbers"])
    takes = any(checks.hold(inputs.values(), form) for form in forms)
    gives = "integers" if kind == models.KMEANS else "arrays of floats" if is_vector else "floats"
    if not (takes and checks.hold(outputs.values(), [gives])):
        result = "cluster INT" if kind == models.KMEANS else "y ARRAY<DOUBLE>" if is_vector else "y DOUBLE"
        sparse = ", or with INPUT (indices ARRAY<INT>, entries ARRAY<DOUBLE>)" * (kind != models.KMEANS)
        raise UsageError(
            f"{folder} holds a model of {kind.replace('_', ' ')}. Declare INPUT (vector ARRAY<DOUBLE>) "
            f"OUTPUT ({result}){sparse}. FLOAT may stand for DOUBLE."
        )


def _dense(vectors: pa.Array, column: str, width: int, device: torch.device) -> torch.Tensor:
    try:
        return torch.tensor(dense_view(vectors, width), device=device)
    except IrregularVectorError as irregular:
        found = "with a NULL inside" if irregular.length is None else f"of {irregular.length} values"
        raise DataError(
            f"Column {column!r} holds a vector {found}, but the model takes {width} numbers. Filter "
            "such rows out."
        ) from None


def _sparse(indices: pa.Array, entries: pa.Array, *, width: int) -> scipy.sparse.csr_array:
    lengths = pc.list_value_length(indices)
    places, values = indices.flatten(), entries.flatten()
    if places.null_count or values.null_count or not lengths.equals(pc.list_value_length(entries)):
        raise DataError("A sparse row needs one entry for each index, and no NULL in either. Filter it out.")
    numbers = dense_view(places)
    if (outside := numbers[(numbers < 0) | (numbers >= width)]).size:
        raise DataError(f"A sparse row has the index {outside[0]:,}, but the model's are 0 to {width - 1:,}.")
    offsets = to_offsets(lengths.to_numpy())
    return scipy.sparse.csr_array(
        (dense_view(values).astype(np.float64), numbers, offsets), (len(indices), width)
    )

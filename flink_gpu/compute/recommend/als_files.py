"""How an ALS model maps onto a bundle.

The files `users` and `items` hold `id`, `vector` and `bias`, in order of id. `seen` holds the pairs that
were rated, as positions in those.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy

from flink_gpu import checks
from flink_gpu.compute.bundles import ALS_FORMAT, Bundle, pack_values, unpack_values
from flink_gpu.runtime.batches import arrow_from_dense

SIDES = ("users", "items")


@dataclass(frozen=True)
class Factors:
    tables: Mapping[str, pa.Table]
    """Both `SIDES`, and perhaps "seen", with the user and item columns."""
    mean: float
    user_column: str
    item_column: str


def matrix_of(side: pa.Table) -> np.ndarray:
    return side["vector"].combine_chunks().flatten().to_numpy().reshape(side.num_rows, -1)


def to_bundle(factors: Factors) -> Bundle:
    files, positions = {}, {}
    for name, column in zip(SIDES, (factors.user_column, factors.item_column), strict=True):
        side = factors.tables[name]
        ids = side["id"].combine_chunks()
        arrays = pack_values("id", ids) | {"vector": matrix_of(side), "bias": side["bias"].to_numpy()}
        files[name] = safetensors.numpy.save(arrays)
        if "seen" in factors.tables:
            positions[name] = pc.index_in(factors.tables["seen"][column].cast(ids.type), ids)
    if positions:
        pairs = pa.table(positions).drop_null()
        files["seen"] = safetensors.numpy.save({name: pairs[name].to_numpy() for name in SIDES})
    description = {"mean": factors.mean, "user": factors.user_column, "item": factors.item_column}
    return Bundle(ALS_FORMAT, description, files)


def from_bundle(bundle: Bundle) -> Factors:
    with bundle.interpreting():
        mean = float(bundle.description["mean"])
        columns = [bundle.description[key] for key in ("user", "item")]
        tables = {}
        for name, column in zip(SIDES, columns, strict=True):
            checks.check_text(column, "A column's name").encode()
            arrays = safetensors.numpy.load(bundle.files[name])
            vectors = arrow_from_dense(arrays["vector"])
            tables[name] = pa.table(
                {"id": unpack_values("id", arrays), "vector": vectors, "bias": arrays["bias"]}
            )
        if matrix_of(tables["users"]).shape[1] != matrix_of(tables["items"]).shape[1] or not np.isfinite(
            mean
        ):
            raise ValueError("its parts do not fit together")
        if "seen" in bundle.files:
            positions = safetensors.numpy.load(bundle.files["seen"])
            tables["seen"] = pa.table([tables[name]["id"].take(positions[name]) for name in SIDES], columns)
    return Factors(tables, mean, *columns)

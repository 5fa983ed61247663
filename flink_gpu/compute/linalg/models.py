"""The models that linear algebra fits, each as a few arrays, and their folders."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from flink_gpu.compute import bundles
from flink_gpu.storage.paths import AnyPath

KMEANS, PCA, LEAST_SQUARES = "kmeans", "pca", "least_squares"
# Rows that are this many times larger than a coordinate leave float32 five digits of it.
_FLOAT32_REACH = 100
# Each array's axes: K clusters, components or targets, and D values in a row.
_AXES = {
    KMEANS: {"centers": "KD", "sizes": "K"},
    PCA: {"components": "KD", "mean": "D"}
    | dict.fromkeys(("singular_values", "explained_variance", "explained_variance_ratio"), "K"),
    LEAST_SQUARES: {"coefficients": "DK"},
}
_FACTS: dict[str, dict[str, type]] = {
    KMEANS: {"inertia": float, "iterations": int, "vector": str},
    PCA: {"is_delicate": bool, "is_float32": bool},
    LEAST_SQUARES: {"has_one_target": bool},
}


@dataclass(frozen=True)
class Fitted:
    kind: str
    values: Mapping[str, Any]
    """The kind's `_AXES` and `_FACTS`."""

    def save(self, folder: AnyPath) -> None:
        arrays = {name: np.ascontiguousarray(self.values[name]) for name in _AXES[self.kind]}
        facts = {name: type_(self.values[name]) for name, type_ in _FACTS[self.kind].items()}
        files = {"arrays": safetensors.numpy.save(arrays)}
        bundles.Bundle(bundles.LINALG_FORMAT, {"kind": self.kind, **facts}, files).write(folder)

    @staticmethod
    def load(folder: AnyPath) -> Fitted:
        bundle = bundles.Bundle.read(folder, bundles.LINALG)
        with bundle.interpreting():
            kind, stored = bundle.description["kind"], safetensors.numpy.load(bundle.files["arrays"])
            sizes: dict[str, int] = {}
            for name, axes in _AXES[kind].items():
                for axis, size in zip(axes, stored[name].shape, strict=True):
                    if not size or sizes.setdefault(axis, size) != size:
                        raise ValueError("its parts do not fit together")
            facts = {name: type_(bundle.description[name]) for name, type_ in _FACTS[kind].items()}
        return Fitted(kind, {name: stored[name] for name in _AXES[kind]} | facts)


def principal_components(
    dtype: str, count: int, squares: float, mean: np.ndarray, s: np.ndarray, vt: np.ndarray
) -> Fitted:
    """The model of what the action `pca` returns. A delicate one must be applied in float64."""
    reach = np.sqrt(mean @ mean + squares / count)
    values = {
        "components": vt,
        "mean": mean,
        "singular_values": s,
        "explained_variance": s**2 / (count - 1),
        "explained_variance_ratio": s**2 / (squares or np.inf),
        "is_delicate": reach > _FLOAT32_REACH * s[-1] / np.sqrt(count),
        "is_float32": dtype == "float32",
    }
    return Fitted(PCA, values)

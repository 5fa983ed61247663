"""Recommenders trained from Flink tables. docs/recommend.md is the manual.

Names load on first use, so a worker that needs the embedding layer does not import PyFlink.
"""

from typing import Any

from flink_gpu.runtime.interrupts import import_whole

_NAMES_BY_MODULE = {
    "compute.recommend.config": ("TrainingConfig",),
    "compute.recommend.features": ("Features",),
    "compute.recommend.layer": ("EmbeddingLayer",),
    "compute.recommend.lookups": ("Embedded",),
    "compute.recommend.metrics": ("Metrics",),
    "compute.recommend.specs": ("Bucketed", "Categorical", "Cross", "Dense"),
    "compute.recommend.table_specs": ("EmbeddingTable",),
    "recommend.factorization": ("ALSModel", "als"),
    "recommend.loading": ("load",),
    "recommend.model": ("Model",),
    "recommend.training": ("fit_features", "train"),
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(import_whole(f"flink_gpu.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)

"""GPU linear algebra, graph embeddings and torch training on Apache Flink tables.

Public names load on first use, so importing the package starts neither a JVM nor CUDA.
"""

from typing import Any

from flink_gpu.runtime.interrupts import import_whole

__version__ = "0.1.0"

_SUBMODULES = ("datasets", "embeddings", "graph", "linalg", "recommend")
_NAMES_BY_MODULE = {
    "compute.training.checkpoints": ("load_checkpoint",),
    "compute.training.context": ("Context",),
    "compute.training.batching": ("Batch", "Ragged"),
    "errors": (
        "ConflictError",
        "DataError",
        "DeviceError",
        "FlinkGpuError",
        "FunctionError",
        "GangError",
        "JobError",
        "NumericalError",
        "OutOfMemoryError",
        "SetupError",
        "StorageError",
        "UsageError",
        "WorkerError",
    ),
    "operators.algorithms": ("call",),
    "operators.environment": ("attach", "environment"),
    "operators.explain": ("explain",),
    "operators.readers": (
        "read_csv",
        "read_edges",
        "read_files",
        "read_json",
        "read_matrix_market",
        "read_parquet",
        "read_vectors",
    ),
    "operators.parquet_output": ("write_parquet",),
    "operators.groups": ("map_groups",),
    "operators.interchange": ("from_arrow", "from_numpy", "to_arrow", "to_numpy"),
    "operators.mapping": ("flat_map_batches", "map_batches"),
    "operators.persistence": ("persist", "persisted", "unpersist"),
    "operators.progress": ("LogRecord",),
    "operators.scalar": ("udf",),
    "operators.sweeping": ("sweep",),
    "operators.training": ("train",),
    "runtime.discovery": ("devices",),
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = sorted([*_SUBMODULES, *_MODULE_OF])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_whole(f"{__name__}.{name}")
    if name in _MODULE_OF:
        return getattr(import_whole(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)

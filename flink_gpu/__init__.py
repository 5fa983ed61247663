"""GPU linear algebra, graph embeddings and torch training on Apache Flink tables.

Public names load on first use, so importing the package starts neither a JVM nor CUDA.
"""

from flink_gpu.runtime.lazy_names import lazy_names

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
    "operators.predicting": ("predict",),
    "operators.progress": ("LogRecord",),
    "operators.scalar": ("udf",),
    "operators.sweeping": ("sweep",),
    "operators.training": ("start_training", "train"),
    "operators.training_jobs": ("TrainingJob",),
    "runtime.discovery": ("devices",),
}

__all__, __getattr__, __dir__ = lazy_names(__name__, _NAMES_BY_MODULE, _SUBMODULES)

"""Recommenders trained from Flink tables. docs/recommend.md is the manual.

Names load on first use, so a worker that needs the embedding layer does not import PyFlink.
"""

from flink_gpu.runtime.lazy_names import lazy_names

_NAMES_BY_MODULE = {
    "compute.recommend.config": ("StreamConfig", "TowerConfig", "TrainingConfig"),
    "compute.recommend.features": ("Features",),
    "compute.recommend.layer": ("EmbeddingLayer",),
    "compute.recommend.lookups": ("Embedded",),
    "compute.recommend.metrics": ("Metrics", "RegressionMetrics"),
    "compute.recommend.specs": ("Bucketed", "Categorical", "Cross", "Dense", "History"),
    "compute.recommend.table_specs": ("EmbeddingTable",),
    "recommend.factorization": ("ALSModel", "als"),
    "recommend.loading": ("load",),
    "recommend.model": ("Model",),
    "recommend.retrieval": ("TwoTowerModel", "two_tower"),
    "recommend.streaming": ("train_stream",),
    "recommend.training": ("fit_features", "train"),
}

__all__, __getattr__, __dir__ = lazy_names(__name__, _NAMES_BY_MODULE)

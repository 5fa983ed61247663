"""Recommenders trained from Flink tables. docs/recommend.md is the manual."""

from flink_gpu.recommend.factorization import ALSModel, als

__all__ = ["ALSModel", "als"]

"""`load`: a stored recommender of either kind."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flink_gpu.checks import check_flag
from flink_gpu.compute import bundles
from flink_gpu.compute.recommend import als_files
from flink_gpu.compute.recommend.config import TWO_TOWER
from flink_gpu.errors import UsageError
from flink_gpu.recommend.factorization import ALSModel
from flink_gpu.storage.paths import Location, locate

if TYPE_CHECKING:
    import torch
    from pyflink.table import TableEnvironment

    from flink_gpu.recommend.model import Model
    from flink_gpu.recommend.retrieval import TwoTowerModel


def load(
    folder: Location,
    *,
    module: torch.nn.Module | None = None,
    t_env: TableEnvironment | None = None,
    in_memory: bool | None = None,
) -> Model | TwoTowerModel | ALSModel:
    """The `Model`, `TwoTowerModel` or `ALSModel` that was saved in `folder`. This starts no JVM.

    Args:
        module: For a model that was trained with a torch module of your own, an instance of that module.
        t_env: For ALS, the environment of `users`, `items` and `recommend`. Unset, that of the first table
            that the model is given, or else a new one.
        in_memory: False leaves a network's embedding tables in the folder, for the workers to read where they
            lie. Unset, large ones stay there.
    """
    bundle = bundles.Bundle.read(
        path := locate(folder, "folder"),
        in_memory=None if in_memory is None else check_flag(in_memory, "in_memory"),
    )
    if bundle.format == bundles.ALS_FORMAT:
        if module is not None:
            raise UsageError(f"{path} holds an ALS model. Leave out module=.")
        stored = als_files.from_bundle(bundle)
        return ALSModel(stored.tables, stored.mean, stored.user_column, stored.item_column, t_env)
    from flink_gpu.recommend.model import Model
    from flink_gpu.recommend.retrieval import TwoTowerModel

    with bundle.interpreting():
        kind = TwoTowerModel if bundle.description["config"]["model"] == TWO_TOWER else Model
    return kind(bundle, module, path)

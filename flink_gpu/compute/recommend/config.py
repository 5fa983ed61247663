"""Training settings. The command line's flags are derived from `TrainingConfig`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from flink_gpu import checks
from flink_gpu.compute.fitting.settings import CUSTOM_MODEL, PRECISIONS, Settings, setting
from flink_gpu.errors import UsageError
from flink_gpu.runtime.options import seconds_of

MODELS = ("wide_deep", "deepfm", "dlrm", "dcn_v2")
TWO_TOWER = "two_tower"
_SPARSE_RATES = {"adagrad": 0.05, "rowwise_adagrad": 0.05, "adam": 0.003, "sgd": 1.0}
MOST_WIDTH = 1 << 16
_MOST_LAYERS = 64


def _check_widths(value: Any, name: str) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or len(value) > _MOST_LAYERS:
        raise UsageError(f"{name} must be a short list of widths, such as [256, 128], not {value!r}.")
    return tuple(checks.check_count(width, f"A width in {name}", 1, MOST_WIDTH) for width in value)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(Settings):
    """How to train. A setting left at None is chosen by `for_rows`, from the table's size."""

    model: str = setting("wide_deep", str, "The network.", choices=MODELS)
    dim: int = setting(16, int, "Values in a feature's vector.", most=MOST_WIDTH)
    hidden: tuple[int, ...] = setting((256, 128), tuple, "Widths of the hidden layers.", _check_widths)
    bottom: tuple[int, ...] | None = setting(
        None, tuple, "dlrm: hidden widths for the dense features.", _check_widths
    )
    cross_layers: int | None = setting(None, int, "dcn_v2: the number of cross layers.", most=_MOST_LAYERS)
    cross_rank: int | None = setting(None, int, "dcn_v2: their rank, if low.", most=MOST_WIDTH)
    dropout: float = setting(0.0, float, "Share of hidden units dropped in a step.", below=1)
    l2: float = setting(0.0, float, "Penalty on the squared vectors that a row uses.")
    epochs: int | None = setting(None, int, "Passes over the table.")
    batch_size: int | None = setting(None, int, "Rows in a step, over all workers.")
    shuffle: bool = setting(True, bool, "Draw the rows in a new order in each epoch.")
    learning_rate: float = setting(0.001, float, "Adam's step size, for the dense layers.", positive=True)
    sparse_optimizer: str = setting("adagrad", str, "The tables' update rule.", choices=tuple(_SPARSE_RATES))
    sparse_learning_rate: float | None = setting(None, float, "The tables' step size.", positive=True)
    holdout: float | None = setting(
        None, float, "Share of the rows that judge each epoch, where there is no validation table.", most=0.5
    )
    patience: int | None = setting(None, int, "Stop after this many epochs without a lower validation loss.")
    checkpoint_every: int | None = setting(None, int, "Steps between checkpoints within an epoch.")
    shard_rows: int = setting(2048, int, "Tables of at least this many rows are sharded over the workers.")
    device_budget: int | None = setting(
        None, str, "Device memory for a worker's tables, such as 4gb.", checks.check_size, least=0
    )
    gpu_precision: str = setting("bf16", str, "Of the dense layers on a GPU.", choices=PRECISIONS)
    cuda_graph: bool = setting(True, bool, "Replay a built-in network's steps as a CUDA graph.")
    seed: int = setting(0, int, "Seed of the first weights and the shuffles.", least=0)

    def _conflicts(self) -> Iterator[tuple[bool, str]]:
        for name, model in (("bottom", "dlrm"), ("cross_layers", "dcn_v2"), ("cross_rank", "dcn_v2")):
            is_stray = getattr(self, name) is not None and self.model != model
            yield is_stray, f"{name} applies only to model={model!r}. Leave it out."

    @classmethod
    def create(cls, **settings: Any) -> Self:
        if settings.get("model") == CUSTOM_MODEL:
            for name in ("hidden", "dropout"):
                if settings.get(name) is not None:
                    raise UsageError(f"{name} shapes the built-in networks, not your module. Leave it out.")
            if settings.get("cuda_graph"):
                raise UsageError(
                    "A module of your own may branch on its data, which a CUDA graph would freeze. Leave out "
                    "cuda_graph."
                )
            settings["cuda_graph"] = False
        return super().create(**settings)

    def for_rows(self, rows: int, *, validated: bool) -> TrainingConfig:
        """Fill in the settings that were left open."""
        batch_size = self.batch_size or min(max(1 << round(math.log2(max(rows / 128, 1))), 32), 8192)
        steps = math.ceil(rows / batch_size)
        # Ids are soon learnt by heart, so without rows that judge the epochs it is safer to stop early.
        epochs, holdout = min(max(round(300 / steps), 1), 30), self.holdout
        if holdout is None and not validated and (self.patience or (self.epochs is None and epochs > 1)):
            holdout = _holdout_for(rows)
        validated = validated or bool(holdout)
        # An epoch of a small table is too few steps to show that nothing more will be learnt.
        patience = max(2, math.ceil(100 / steps)) if holdout else 2
        chosen = {
            "holdout": holdout or 0.0,
            "batch_size": batch_size,
            "epochs": 30 if validated else epochs,
            "patience": patience if validated and self.epochs is None else None,
            "sparse_learning_rate": _SPARSE_RATES[self.sparse_optimizer],
        }
        return self.filled(chosen)


@dataclass(frozen=True, kw_only=True)
class TowerConfig(TrainingConfig):
    """How to train two towers."""

    model: str = setting(TWO_TOWER, str, "The network.", choices=(TWO_TOWER,))
    dim: int = setting(
        128, int, "Values in a feature's vector, and in a user's or an item's.", most=MOST_WIDTH
    )
    hidden: tuple[int, ...] = setting((), tuple, "Widths of each tower's hidden layers.", _check_widths)
    temperature: float = setting(
        0.14, float, "What the cosines are divided by before the softmax.", positive=True
    )

    def for_rows(self, rows: int, *, validated: bool) -> TrainingConfig:
        batch_size = self.batch_size or min(max(1 << round(math.log2(max(rows / 32, 1))), 32), 512)
        epochs = min(max(round(2500 * batch_size / rows), 2), 20)
        rate = round(0.4 * _SPARSE_RATES[self.sparse_optimizer], 4)
        is_judged = validated or self.holdout or self.patience
        filled = self.filled(
            {"batch_size": batch_size, "sparse_learning_rate": rate}
            | ({} if is_judged else {"epochs": epochs})
        )
        return TrainingConfig.for_rows(filled, rows, validated=validated)


def _check_duration(value: Any, name: str) -> str:
    seconds = checks.check_number(seconds_of(value, name), name, positive=True)
    return value if isinstance(value, str) else f"{round(1e3 * seconds)} ms"


@dataclass(frozen=True, kw_only=True)
class StreamConfig(TrainingConfig):
    """How to train on a stream."""

    memory_budget: int = setting(
        256 << 20, str, "Memory for the ids and their rows, over all workers.", checks.check_size
    )
    expire_after: str = setting(
        "30 d", str, "An id that is idle for this long loses its row.", _check_duration
    )

    @property
    def lifetime(self) -> float:
        return seconds_of(self.expire_after, "expire_after")

    @classmethod
    def create(cls, **settings: Any) -> Self:
        for name in ("epochs", "patience", "holdout", "shuffle", "checkpoint_every"):
            if settings.get(name) is not None:
                raise UsageError(
                    f"{name} does not apply to a stream, whose rows are learned once and in order."
                )
        return super().create(**settings)

    def for_rows(self, rows: int, *, validated: bool) -> TrainingConfig:
        return self.filled({"batch_size": 512, "sparse_learning_rate": _SPARSE_RATES[self.sparse_optimizer]})


def config_from(saved: Mapping[str, Any]) -> TrainingConfig:
    kind = (
        TowerConfig
        if saved["model"] == TWO_TOWER
        else StreamConfig
        if "expire_after" in saved
        else TrainingConfig
    )
    return kind(**saved)


def _holdout_for(rows: int) -> float:
    """A tenth of the rows, but more of a small table, and no more of a large one than it takes to judge."""
    held = min(max(rows / 10, min(rows / 5, 500)), 50_000)
    return round(held / rows, 4) if held >= 2 else 0.0

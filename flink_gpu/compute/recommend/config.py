"""Training settings. The command line's flags are derived from `TrainingConfig`."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from flink_gpu.compute.fitting.settings import refuse_unknown
from flink_gpu.compute.recommend import checks
from flink_gpu.errors import UsageError

MODELS = ("wide_deep", "deepfm", "dlrm", "dcn_v2")
CUSTOM_MODEL = "custom"
_SPARSE_RATES = {"adagrad": 0.05, "rowwise_adagrad": 0.05, "adam": 0.003, "sgd": 1.0}
_MOST_LAYERS = 64


def _setting(default: Any, kind: type, text: str, **rules: Any) -> Any:
    return field(default=default, metadata={"kind": kind, "help": text, "rules": rules})


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """How to train. A setting left at None is chosen by `for_rows`, from the table's size."""

    model: str = _setting("wide_deep", str, "The network.", choices=MODELS)
    dim: int = _setting(16, int, "Values in a feature's vector.", most=checks.MOST_WIDTH)
    hidden: tuple[int, ...] = _setting((256, 128), tuple, "Widths of the hidden layers.")
    bottom: tuple[int, ...] | None = _setting(None, tuple, "dlrm: hidden widths for the dense features.")
    cross_layers: int | None = _setting(None, int, "dcn_v2: the number of cross layers.", most=_MOST_LAYERS)
    cross_rank: int | None = _setting(None, int, "dcn_v2: their rank, if low.", most=checks.MOST_WIDTH)
    dropout: float = _setting(0.0, float, "Share of hidden units dropped in a step.", below=1)
    l2: float = _setting(0.0, float, "Penalty on the squared vectors that a row uses.")
    epochs: int | None = _setting(None, int, "Passes over the table.")
    batch_size: int | None = _setting(None, int, "Rows in a step, over all workers.")
    shuffle: bool = _setting(True, bool, "Draw the rows in a new order in each epoch.")
    learning_rate: float = _setting(0.001, float, "Adam's step size, for the dense layers.", positive=True)
    sparse_optimizer: str = _setting("adagrad", str, "The tables' update rule.", choices=tuple(_SPARSE_RATES))
    sparse_learning_rate: float | None = _setting(None, float, "The tables' step size.", positive=True)
    patience: int | None = _setting(None, int, "Stop after this many epochs without a lower validation loss.")
    checkpoint_every: int | None = _setting(None, int, "Steps between checkpoints within an epoch.")
    shard_rows: int = _setting(2048, int, "Tables of at least this many rows are sharded over the workers.")
    device_budget: int | str | None = _setting(None, str, "Device memory for a worker's tables, such as 4gb.")
    gpu_precision: str = _setting(
        "bf16", str, "Of the dense layers on a GPU.", choices=("bf16", "tf32", "fp32")
    )
    cuda_graph: bool = _setting(True, bool, "Replay a built-in network's steps as a CUDA graph.")
    seed: int = _setting(0, int, "Seed of the first weights and the shuffles.", least=0, most=2**63 - 1)

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            value = getattr(self, setting.name)
            is_unset = value is None and setting.default is None
            if not is_unset and not (setting.name == "model" and value == CUSTOM_MODEL):
                object.__setattr__(self, setting.name, _checked(setting, value))
        for name, model in (("bottom", "dlrm"), ("cross_layers", "dcn_v2"), ("cross_rank", "dcn_v2")):
            if getattr(self, name) is not None and self.model != model:
                raise UsageError(f"{name} applies only to model={model!r}. Leave it out.")

    @classmethod
    def create(cls, **settings: Any) -> TrainingConfig:
        """A configuration from keywords. None means the default."""
        refuse_unknown(settings, cls)
        given = {name: value for name, value in settings.items() if value is not None}
        if given.get("model") == CUSTOM_MODEL and (unused := given.keys() & {"hidden", "dropout"}):
            raise UsageError(f"{min(unused)} shapes the built-in networks, not your module. Leave it out.")
        return cls(**given)

    def for_rows(self, rows: int, *, validated: bool) -> TrainingConfig:
        """Fill in the settings that were left open."""
        batch_size = self.batch_size or min(max(1 << round(math.log2(max(rows / 128, 1))), 32), 8192)
        steps = math.ceil(rows / batch_size)
        # Ids are soon learnt by heart, so without validation it is safer to stop early.
        epochs = 30 if validated else min(max(round(300 / steps), 1), 30)
        chosen = {
            "batch_size": batch_size,
            "epochs": epochs,
            "patience": 2 if validated and self.epochs is None else None,
            "sparse_learning_rate": _SPARSE_RATES[self.sparse_optimizer],
        }
        open_ones: dict[str, Any] = {
            name: each for name, each in chosen.items() if getattr(self, name) is None
        }
        return dataclasses.replace(self, **open_ones)


def _checked(setting: dataclasses.Field[Any], value: Any) -> Any:
    name, kind, rules = setting.name, setting.metadata["kind"], setting.metadata["rules"]
    if name == "device_budget":
        return value if isinstance(value, str) else checks.whole(value, name, 1, 2**63 - 1)
    if kind is bool:
        if not isinstance(value, bool):
            raise UsageError(f"{name} must be True or False, not {value!r}.")
        return value
    if kind is tuple:
        if not isinstance(value, list | tuple) or len(value) > _MOST_LAYERS:
            raise UsageError(f"{name} must be a short list of widths, such as [256, 128], not {value!r}.")
        return tuple(checks.whole(width, f"A width in {name}", 1, checks.MOST_WIDTH) for width in value)
    check: Any = {int: checks.whole, float: checks.real, str: checks.choice}[kind]
    return check(value, name, **rules)

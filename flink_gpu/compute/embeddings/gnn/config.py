"""Settings of encoders and of node classifiers. The command line's flags are derived from them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from flink_gpu.checks import check_count
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.fitting.settings import Settings, setting
from flink_gpu.errors import UsageError

ENCODERS = ("graphsage", "gcn", "gat")
ALL_NEIGHBORS = -1
_CLASSIFIER_STEPS = 60
_MOST_LAYERS = 16
_MOST_COLUMNS = 1 << 20


def _check_fanouts(value: Any, name: str) -> tuple[int, ...]:
    with suppress(ValueError):
        parts = [int(part) for part in value.split(",")] if isinstance(value, str) else value
        parts = parts if isinstance(parts, list | tuple) else [parts]
        counts = tuple(check_count(part, name, ALL_NEIGHBORS, 2**31 - 1) for part in parts)
        if 0 < len(counts) <= _MOST_LAYERS and all(counts):
            return counts
    raise UsageError(
        f"{name} must be a count or a list of at most {_MOST_LAYERS}, each positive or "
        f"{ALL_NEIGHBORS} for all, not {value!r}."
    )


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(Settings):
    """A graph neural network. A setting left at None is chosen for the task."""

    encoder: str | None = setting(None, str, "A graph neural network.", choices=ENCODERS)
    layers: int | None = setting(None, int, "Hops that the encoder looks at.", most=_MOST_LAYERS)
    neighbors: tuple[int, ...] | None = setting(
        None,
        str,
        "Neighbours sampled at each hop, nearest first, such as 20,10; -1 takes all.",
        _check_fanouts,
    )
    hidden_dim: int | None = setting(None, int, "Floats between layers.", most=_MOST_COLUMNS)
    embedding_dim: int | None = setting(
        None, int, "Learned floats that join each node's features.", least=0, most=_MOST_COLUMNS
    )
    heads: int | None = setting(None, int, "Attention heads of a gat layer.")
    residual: bool | None = setting(None, bool, "Give gcn and gat layers a matrix for the node itself.")
    dropout: float | None = setting(None, float, "Share of each layer's input dropped.", most=0.99)
    encoder_learning_rate: float | None = setting(
        None, float, "Adam's step size for the layers.", positive=True
    )
    weight_decay: float | None = setting(None, float, "Weight of the layers' L2 penalty.")

    def _conflicts(self) -> list[tuple[bool, str]]:
        hops = len(self.neighbors or ())
        return [
            (
                hops > 1 and self.layers not in (None, hops),
                f"neighbors has {hops} counts for layers={self.layers}. Give one, or one for each layer.",
            ),
            (self.heads is not None and self.encoder != "gat", "heads applies only to encoder='gat'."),
            (
                self.residual is False and self.encoder == "graphsage",
                "A graphsage layer always has a matrix for the node itself. Leave out residual.",
            ),
        ]

    def widths(self, features: int, outputs: int) -> list[int]:
        """The floats that go into each layer, and out of the last."""
        hidden = [self.hidden_dim or 0] * ((self.layers or 1) - 1)
        return [features + (self.embedding_dim or 0), *hidden, outputs]

    def for_links(self, dim: int, *, has_features: bool) -> Self:
        """Fill in the open settings, for vectors of `dim` floats."""
        defaults = {"encoder": "graphsage", "layers": 1, "hidden_dim": dim, "residual": True, "dropout": 0.0}
        defaults |= {"embedding_dim": 0 if has_features else dim, "weight_decay": 0.0}
        # A lone layer over learned vectors starts as the identity, and has little to learn.
        is_lone = max(self.layers or 1, len(self.neighbors or ())) == 1
        starts_well = is_lone and not has_features and self.embedding_dim in (None, dim)
        defaults["encoder_learning_rate"] = 0.0003 if starts_well else 0.003
        return self._filled(defaults, 10, has_features=has_features, attended=dim)

    def _filled(self, defaults: Mapping[str, Any], fanout: int, *, has_features: bool, attended: int) -> Self:
        """`attended` is a width besides `hidden_dim` that the heads must divide, or 0."""
        values: dict[str, Any] = {
            name: defaults.get(name) if own is None else own for name, own in vars(self).items()
        }
        fanouts = self.neighbors or (fanout,)
        if len(fanouts) > 1:
            values["layers"] = len(fanouts)
        values["neighbors"] = fanouts * (values["layers"] // len(fanouts))
        if values["layers"] == 1:
            if self.hidden_dim is not None:
                raise UsageError("hidden_dim has no effect on one layer. Raise layers, or leave it out.")
            values["hidden_dim"] = None
        if not has_features and not values["embedding_dim"]:
            raise UsageError("With embedding_dim=0 and no features, nodes have no input. Pass features.")
        if values["encoder"] == "graphsage":
            values["residual"] = self.residual is not False
        if values["encoder"] == "gat":
            widths = [width for width in (values["hidden_dim"], attended) if width]
            if not widths and (self.heads or 1) > 1:
                raise UsageError("A classifier's last layer has one head. Raise layers, or leave out heads.")
            fitting = [heads for heads in (4, 2) if widths and not any(width % heads for width in widths)]
            values["heads"] = self.heads or max(fitting, default=1)
            for width in widths:
                if width % values["heads"]:
                    raise UsageError(
                        f"heads={self.heads} does not divide a layer's {width} outputs. "
                        "Change heads, dim or hidden_dim."
                    )
        return type(self)(**values)


def _as_for_links(name: str) -> Any:
    field = TrainingConfig.__dataclass_fields__[name]
    return dataclasses.field(default=field.default, metadata=field.metadata)


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig(EncoderConfig):
    """How to train a node classifier."""

    epochs: int | None = _as_for_links("epochs")
    batch_size: int | None = _as_for_links("batch_size")
    learning_rate: float | None = _as_for_links("learning_rate")
    patience: int | None = _as_for_links("patience")
    checkpoint_every: int | None = _as_for_links("checkpoint_every")
    gpu_precision: str | None = _as_for_links("gpu_precision")
    memory_budget: int | None = _as_for_links("memory_budget")
    device_budget: int | None = _as_for_links("device_budget")
    placement: str | None = _as_for_links("placement")
    partitions: int | None = _as_for_links("partitions")
    buffer_partitions: int | None = _as_for_links("buffer_partitions")
    swap_dir: str | None = _as_for_links("swap_dir")
    seed: int = _as_for_links("seed")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpu_precision == "bf16":
            raise UsageError("A classifier's gpu_precision is 'tf32' or 'fp32'.")
        self.training()

    @classmethod
    def create(cls, **settings: Any) -> Self:
        for name in settings.keys() & set(TrainingConfig.names()) - set(cls.names()):
            raise UsageError(f"{name} is a setting of link prediction, not of a classifier. Leave it out.")
        return super().create(**settings)

    def training(self) -> TrainingConfig:
        """The settings that are not the encoder's, for the code that both tasks share."""
        shared = {name: getattr(self, name) for name in self.names() if name not in EncoderConfig.names()}
        return TrainingConfig(model="dot", init_scale=0.01, **shared)

    def for_nodes(self, labelled: int, *, has_features: bool) -> Self:
        """Fill in the open settings, for that many training nodes."""
        batch_size = self.batch_size or 512
        defaults: dict[str, Any] = {
            "encoder": "gcn",
            "layers": 2,
            "hidden_dim": 64,
            "embedding_dim": 0 if has_features else 64,
            "residual": False,
            "dropout": 0.5,
            "encoder_learning_rate": 0.01,
            # A prior of fixed strength weighs less as labels are added.
            "weight_decay": float(f"{min(2 / labelled, 0.02):.2g}"),
            "epochs": max(math.ceil(_CLASSIFIER_STEPS / math.ceil(labelled / batch_size)), 10),
            "batch_size": batch_size,
            "gpu_precision": "tf32",
        }
        if self.embedding_dim or not has_features:
            defaults["learning_rate"] = 0.1
        elif self.learning_rate is not None:
            raise UsageError(
                "learning_rate moves learned inputs, and these nodes have only features. "
                "For the layers, set encoder_learning_rate."
            )
        return self._filled(defaults, 10, has_features=has_features, attended=0)

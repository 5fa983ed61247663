"""Training settings. The command line's flags and TOML keys are derived from `TrainingConfig`."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from dataclasses import dataclass, field
from typing import Any

from flink_gpu.compute.embeddings.sizes import parse_size
from flink_gpu.compute.fitting.settings import refuse_unknown
from flink_gpu.errors import UsageError

MODELS = ("complex", "distmult", "dot", "transe", "rotate")
CUSTOM_MODEL = "custom"
DISTANCE_MODELS = ("transe", "rotate")

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {"dim": 100, "negatives": 200},
    "best": {"dim": 2000, "negatives": 20_000, "relation_loss": 1.0, "epochs": 100},
}

# A learning rate and a first scale. Only Adagrad's first step is large enough to leave a tiny start.
_OPTIMIZERS = {"adagrad": (0.1, 1e-3), "rowwise_adagrad": (0.3, 0.3), "adam": (0.02, 0.1), "sgd": (0.03, 0.3)}


def _setting(default: Any, kind: type, text: str, **rules: Any) -> Any:
    return field(default=default, metadata={"kind": kind, "help": text, **rules})


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """How to train. A setting left at None is chosen by `for_graph`, from the graph's size."""

    model: str = _setting("complex", str, "The decoder.", choices=MODELS)
    dim: int = _setting(200, int, "Floats in an entity's vector.", least=1)
    epochs: int | None = _setting(None, int, "Passes over the edges.", least=1)
    batch_size: int | None = _setting(None, int, "Edges in a step.", least=1)
    chunks: int | None = _setting(None, int, "Parts of a batch, each with its own negatives.", least=1)
    negatives: int | None = _setting(None, int, "Negatives that a chunk's edges share.", least=1)
    sampler: str | None = _setting(
        None, str, "Where negatives come from.", choices=("uniform", "degree", "batch", "all")
    )
    uniform_fraction: float | None = _setting(
        None, float, "Share of negatives drawn uniformly by the degree and batch samplers.", least=0, most=1
    )
    loss: str = _setting(
        "softmax", str, "The loss.", choices=("softmax", "margin", "logistic", "self_adversarial")
    )
    margin: float | None = _setting(
        None, float, "The margin loss's gap; the logistic losses add it to every score.", least=0
    )
    temperature: float | None = _setting(
        None, float, "How sharply the self_adversarial loss favours hard negatives.", least=0
    )
    relation_loss: float | None = _setting(None, float, "Weight of the relation-prediction term.", least=0)
    n3: float | None = _setting(None, float, "Weight of the N3 regulariser.", least=0)
    optimizer: str = _setting("adagrad", str, "The update rule.", choices=tuple(_OPTIMIZERS))
    learning_rate: float | None = _setting(None, float, "The step size.", above=0)
    init_scale: float | None = _setting(None, float, "Standard deviation of the first vectors.", above=0)
    patience: int | None = _setting(
        None, int, "Stop after this many epochs without a better validation MRR.", least=1
    )
    validation_edges: int = _setting(5000, int, "Most validation edges ranked after each epoch.", least=1)
    checkpoint_every: int | None = _setting(
        None, int, "Epochs between checkpoints; by default at most one a minute.", least=1
    )
    gpu_precision: str | None = _setting(
        None, str, "Precision of a step's matrix products on a GPU.", choices=("bf16", "tf32", "fp32")
    )
    fused: bool = _setting(True, bool, "Use fused kernels, and on a GPU a CUDA graph.")
    memory_budget: int | None = _setting(
        None, str, "Host memory that each worker's training may take, such as 4gb.", is_size=True
    )
    device_budget: int | None = _setting(
        None, str, "GPU memory that each worker's training may take, such as 4gb.", is_size=True
    )
    placement: str | None = _setting(
        None, str, "Where the entities' vectors live.", choices=("device", "host", "disk")
    )
    partitions: int | None = _setting(None, int, "Parts that the entities are cut into.", least=1, most=1024)
    buffer_partitions: int | None = _setting(
        None, int, "Partitions that a worker trains on at a time.", least=2
    )
    swap_dir: str | None = _setting(None, str, "Folder for the disk placement's partitions; else the output.")
    seed: int = _setting(0, int, "Seed of the first vectors, the shuffles and the negatives.", least=0)

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            value = getattr(self, setting.name)
            is_unset = value is None and setting.default is None
            if not is_unset and not (setting.name == "model" and value == CUSTOM_MODEL):
                object.__setattr__(self, setting.name, _checked(setting, value))
        for is_wrong, message in self._conflicts():
            if is_wrong:
                raise UsageError(message)

    @classmethod
    def create(cls, preset: str | None = None, **settings: Any) -> TrainingConfig:
        """Build a configuration from a preset and settings that override it. None means the default."""
        refuse_unknown(settings, cls)
        if preset is not None and preset not in PRESETS:
            raise UsageError(f"Unknown preset {preset!r}. Choose one of: {', '.join(PRESETS)}.")
        given = {name: value for name, value in settings.items() if value is not None}
        inherited = dict(PRESETS.get(preset or "", {}))
        if str(given.get("sampler")).lower() == "all":
            inherited.pop("negatives", None)
        if str(given.get("model")).lower() == "dot":
            inherited.pop("relation_loss", None)
        return cls(**inherited | given)

    def for_graph(self, entities: int, edges: int) -> TrainingConfig:
        """Fill in every setting that was left open and applies."""
        is_distance = self.model in DISTANCE_MODELS
        negatives = self.negatives or (400 if entities <= 100_000 else 1000)
        wants_sample = self.uniform_fraction is not None or (self.chunks or 1) > 1
        sampler = self.sampler or ("all" if negatives >= entities and not wants_sample else "degree")
        # Small graphs need small batches to get enough steps; only huge ones can afford large batches.
        batch_size = self.batch_size or max(
            min(max(edges // 40, 32), 1000), min(edges // 500_000, 10) * 1000, self.chunks or 1
        )
        steps = math.ceil(edges / batch_size)
        # A negative shared by fewer edges learns faster, and costs more rows to update.
        # A power of two of chunks divides evenly among threads.
        chunks = 1 << int(math.log2(math.ceil(batch_size / max(125, negatives / 3))))
        learning_rate, init_scale = _OPTIMIZERS[self.optimizer]
        chosen: dict[str, Any] = {
            "epochs": min(max(math.ceil(1000 / steps), 5), 100),
            "batch_size": batch_size,
            "chunks": 1 if sampler == "all" else chunks,
            "negatives": negatives,
            "sampler": sampler,
            "uniform_fraction": 0.5 if sampler in ("degree", "batch") else None,
            "margin": {"softmax": None, "margin": 1.0}.get(self.loss, 6.0 if is_distance else 0.0),
            "temperature": 1.0 if self.loss == "self_adversarial" else None,
            "relation_loss": 0.0,
            "n3": 0.0 if is_distance else _n3_weight(entities, edges, self.dim, self.loss),
            "learning_rate": round(3 * learning_rate, 2) if self.model == "rotate" else learning_rate,
            "init_scale": max(init_scale, 0.1) if self.model == CUSTOM_MODEL else init_scale,
            # A distance comes from a difference of large products, which bf16 would lose.
            "gpu_precision": "tf32" if is_distance else "bf16",
        }
        settings = {name: value for name, value in chosen.items() if getattr(self, name) is None}
        if sampler == "all":
            settings["negatives"] = None
        return dataclasses.replace(self, **settings)

    def _conflicts(self) -> list[tuple[bool, str]]:
        return [
            (
                self.model in ("complex", "rotate") and self.dim % 2 == 1,
                f"dim={self.dim} is odd, but {self.model} holds complex numbers. Use an even dim.",
            ),
            (
                self.model == "dot" and bool(self.relation_loss),
                "The dot model ignores relations, so relation_loss cannot apply. Use distmult or complex.",
            ),
            (
                self.sampler == "all" and (self.negatives is not None or (self.chunks or 1) > 1),
                "sampler='all' scores every entity. Leave out negatives and chunks.",
            ),
            (
                self.sampler in ("uniform", "all") and self.uniform_fraction is not None,
                f"uniform_fraction has no effect on sampler={self.sampler!r}. Use 'degree' or 'batch'.",
            ),
            (
                self.loss == "softmax" and self.margin is not None,
                "The softmax loss has no margin. Choose another loss, or leave out margin.",
            ),
            (
                self.loss != "self_adversarial" and self.temperature is not None,
                "temperature applies only to loss='self_adversarial'.",
            ),
            (
                (self.chunks or 1) > (self.batch_size or math.inf),
                f"chunks={self.chunks} exceeds batch_size={self.batch_size}. Use fewer chunks.",
            ),
            (
                (self.buffer_partitions or 1) > (self.partitions or math.inf),
                f"buffer_partitions={self.buffer_partitions} exceeds partitions={self.partitions}. Lower it.",
            ),
            (
                self.swap_dir is not None and self.placement in ("device", "host"),
                f"swap_dir has no effect on placement={self.placement!r}. Leave one of them out.",
            ),
        ]


def _n3_weight(entities: int, edges: int, dim: int, loss: str) -> float:
    """Regularise less where many edges pin each vector, or the model is too small to memorise the graph."""
    sparseness = min(1.0, 20 * entities / edges) ** 3
    smallness = min(1.0, 300_000 / edges) ** 1.5 * min(1.0, dim / 200)
    weight = max(0.05 * sparseness * smallness, 0.001)
    # The other losses are several times smaller than a softmax over all entities.
    return float(f"{weight if loss == 'softmax' else weight / 5:.2g}")


def _checked(setting: dataclasses.Field[Any], value: Any) -> Any:
    name, rules = setting.name, setting.metadata
    kind = rules["kind"]
    if rules.get("is_size"):
        return parse_size(value, name)
    if kind is str and "choices" not in rules:
        from flink_gpu.storage.paths import is_uri  # The command's start would wait for PyArrow.

        if is_uri(value) or not isinstance(value, str | os.PathLike) or not os.fspath(value):
            given = "a URI" if is_uri(value) else repr(value)
            raise UsageError(f"{name} must be a local or mounted path, not {given}.")
        return os.path.abspath(os.path.expanduser(value))
    accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        wanted = {int: "an integer", float: "a number", str: "a string", bool: "true or false"}[kind]
        raise UsageError(f"{name} must be {wanted}, not {value!r}.")
    value = kind(value)
    if kind is str:
        value = value.lower().replace("-", "_")
        if value not in rules["choices"]:
            raise UsageError(f"Unknown {name} {value!r}. Choose one of: {', '.join(rules['choices'])}.")
    elif not math.isfinite(value):
        raise UsageError(f"{name} must be finite, not {value}.")
    elif value < rules.get("least", value):
        raise UsageError(f"{name} must be at least {rules['least']}, not {value}.")
    elif value > rules.get("most", value):
        raise UsageError(f"{name} must be at most {rules['most']}, not {value}.")
    elif "above" in rules and value <= rules["above"]:
        raise UsageError(f"{name} must be above {rules['above']}, not {value}.")
    return value

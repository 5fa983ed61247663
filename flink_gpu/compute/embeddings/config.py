"""Training settings. The command line's flags and TOML keys are derived from `TrainingConfig`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from flink_gpu.checks import check_choice, check_local_path, check_size
from flink_gpu.compute.embeddings.decoders import BUILT_IN, Decoder
from flink_gpu.compute.fitting.settings import CUSTOM_MODEL, PRECISIONS, Settings, setting

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {"dim": 100, "negatives": 200},
    "best": {"dim": 2000, "negatives": 20_000, "relation_loss": 1.0, "epochs": 100},
}

# A learning rate and a first scale. Only Adagrad's first step is large enough to leave a tiny start.
_OPTIMIZERS = {"adagrad": (0.1, 1e-3), "rowwise_adagrad": (0.3, 0.3), "adam": (0.02, 0.1), "sgd": (0.03, 0.3)}
_TABLE_COPIES = {"adagrad": 2, "rowwise_adagrad": 1, "adam": 3, "sgd": 1}


OPEN_MODEL = "auto"
"""The setting `model` of an undirected graph, until its relations have been counted."""


def _check_model(value: Any, name: str, choices: Collection[str]) -> str:
    return OPEN_MODEL if value == OPEN_MODEL else check_choice(value, name, choices)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(Settings):
    """How to train. A setting left at None is chosen by `for_graph`, from the graph's size."""

    model: str = setting(OPEN_MODEL, str, "The decoder.", _check_model, choices=BUILT_IN)
    directed: bool = setting(True, bool, "Whether an edge differs from its reverse.")
    dim: int = setting(200, int, "Floats in an entity's vector.")
    epochs: int | None = setting(None, int, "Passes over the edges.")
    batch_size: int | None = setting(None, int, "Edges in a step.")
    chunks: int | None = setting(None, int, "Parts of a batch, each with its own negatives.")
    negatives: int | None = setting(None, int, "Negatives that a chunk's edges share.")
    sampler: str | None = setting(
        None, str, "Where negatives come from.", choices=("uniform", "degree", "batch", "all")
    )
    uniform_fraction: float | None = setting(
        None, float, "Share of negatives drawn uniformly by the degree and batch samplers.", most=1
    )
    loss: str = setting(
        "softmax", str, "The loss.", choices=("softmax", "margin", "logistic", "self_adversarial")
    )
    margin: float | None = setting(
        None, float, "The margin loss's gap; the logistic losses add it to every score."
    )
    temperature: float | None = setting(
        None, float, "How sharply the self_adversarial loss favours hard negatives."
    )
    relation_loss: float | None = setting(None, float, "Weight of the relation-prediction term.")
    n3: float | None = setting(None, float, "Weight of the N3 regulariser. Unset, short trials choose it.")
    smoothing: float | None = setting(
        None, float, "Weight of the neighbours in a node's vector, for dot on an undirected graph."
    )
    optimizer: str = setting("adagrad", str, "The update rule.", choices=tuple(_OPTIMIZERS))
    learning_rate: float | None = setting(None, float, "The step size.", positive=True)
    init_scale: float | None = setting(None, float, "Standard deviation of the first vectors.", positive=True)
    patience: int | None = setting(None, int, "Stop after this many epochs without a better validation MRR.")
    validation_edges: int = setting(5000, int, "Most validation edges ranked after each epoch.")
    checkpoint_every: int | None = setting(
        None, int, "Epochs between checkpoints; by default at most one a minute."
    )
    gpu_precision: str | None = setting(
        None, str, "Precision of a step's matrix products on a GPU.", choices=PRECISIONS
    )
    fused: bool = setting(True, bool, "Use fused kernels, and on a GPU a CUDA graph.")
    memory_budget: int | None = setting(
        None, str, "Host memory that each worker's training may take, such as 4gb.", check_size
    )
    device_budget: int | None = setting(
        None, str, "GPU memory that each worker's training may take, such as 4gb.", check_size
    )
    placement: str | None = setting(
        None, str, "Where the entities' vectors live.", choices=("device", "host", "disk")
    )
    partitions: int | None = setting(None, int, "Parts that the entities are cut into.", most=1024)
    buffer_partitions: int | None = setting(
        None, int, "Partitions that a worker trains on at a time.", least=2
    )
    swap_dir: str | None = setting(
        None, str, "Folder for the disk placement's partitions; else the output.", check_local_path
    )
    seed: int = setting(0, int, "Seed of the first vectors, the shuffles and the negatives.", least=0)

    def __post_init__(self) -> None:
        if self.model == OPEN_MODEL and self.directed is True:
            object.__setattr__(self, "model", "complex")
        super().__post_init__()

    @classmethod
    def create(cls, preset: str | None = None, **settings: Any) -> TrainingConfig:
        """Build a configuration from a preset and settings that override it. None means the default."""
        given = {name: value for name, value in settings.items() if value is not None}
        inherited = {} if preset is None else dict(PRESETS[check_choice(preset, "preset", PRESETS)])
        if str(given.get("sampler")).lower() == "all":
            inherited.pop("negatives", None)
        model = given.get("model", "dot" if given.get("directed") is False else None)
        if not BUILT_IN.get(str(model).lower(), Decoder).has_relations:
            inherited.pop("relation_loss", None)
        return super().create(**settings | inherited | given)

    @property
    def traits(self) -> Decoder:
        """What the decoder supports. A module of the user's has the base's traits."""
        return BUILT_IN.get(self.model) or Decoder()

    @property
    def row_bytes(self) -> int:
        """An entity's vector and its optimizer state."""
        return 4 * (self.dim * _TABLE_COPIES[self.optimizer] + (self.optimizer == "rowwise_adagrad"))

    @property
    def can_smooth(self) -> bool:
        return not self.directed and self.model in ("dot", OPEN_MODEL)

    def inverse_offset(self, relations: int) -> int:
        """How many rows after a relation's lies the one that predicts heads. Undirected, it is its own."""
        return relations if self.directed else 0

    def relation_rows(self, relations: int) -> int:
        return relations + self.inverse_offset(relations)

    def for_graph(self, entities: int, edges: int, relations: int = 1) -> TrainingConfig:
        """Fill in every setting that was left open and applies. For `n3` that is a first guess."""
        if self.model == OPEN_MODEL:
            is_plain = self.smoothing or (relations == 1 and not self.relation_loss)
            return dataclasses.replace(self, model="dot" if is_plain else "distmult").for_graph(
                entities, edges
            )
        is_distance = self.traits.is_distance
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
            "sampler": sampler,
            "uniform_fraction": 0.5 if sampler in ("degree", "batch") else None,
            "margin": {"softmax": None, "margin": 1.0}.get(self.loss, 6.0 if is_distance else 0.0),
            "temperature": 1.0 if self.loss == "self_adversarial" else None,
            "relation_loss": 0.0,
            "smoothing": 1.0 if self.can_smooth else None,
            "n3": 0.0 if is_distance else _n3_weight(entities, edges, self.dim, self.loss),
            "learning_rate": round(self.traits.learning_rate_factor * learning_rate, 4),
            "init_scale": max(init_scale, 0.1) if self.model == CUSTOM_MODEL else init_scale,
            # A distance comes from a difference of large products, which bf16 would lose.
            "gpu_precision": "tf32" if is_distance else "bf16",
        }
        return self.filled(chosen, negatives=None if sampler == "all" else negatives)

    def for_steps(self, edges: int) -> TrainingConfig:
        """With the batch size that the steps really have on so few edges."""
        return dataclasses.replace(self, batch_size=max(min(self.batch_size or 1, edges), self.chunks or 1))

    def _conflicts(self) -> list[tuple[bool, str]]:
        return [
            (
                bool(self.smoothing) and not self.can_smooth,
                "smoothing applies only to model='dot' with directed=False. Pass those, or leave it out.",
            ),
            (
                self.traits.is_complex and self.dim % 2 == 1,
                f"dim={self.dim} is odd, but {self.model} holds complex numbers. Use an even dim.",
            ),
            (
                not self.traits.has_relations and bool(self.relation_loss),
                f"The {self.model} model ignores relations, so relation_loss cannot apply. Use complex.",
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
        ]


def _n3_weight(entities: int, edges: int, dim: int, loss: str) -> float:
    """Regularise less where many edges pin each vector, or the model is too small to memorise the graph."""
    sparseness = min(1.0, 20 * entities / edges) ** 3
    smallness = min(1.0, 300_000 / edges) ** 1.5 * min(1.0, dim / 200)
    weight = max(0.05 * sparseness * smallness, 0.001)
    # The other losses are several times smaller than a softmax over all entities.
    return float(f"{weight if loss == 'softmax' else weight / 5:.2g}")

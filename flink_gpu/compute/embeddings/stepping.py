"""A training step, and the choice of the fastest way to run it that gives the right answer."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import BUILT_IN, Decoder
from flink_gpu.compute.embeddings.gradients import Gradients, TorchGradients, relation_prediction
from flink_gpu.compute.embeddings.sampling import EdgeBatch, Sampler
from flink_gpu.kernels import embedding_step_host, host, replay
from flink_gpu.kernels.precision import float32_products, has_bf16
from flink_gpu.kernels.sparse_update import SparseOptimizer
from flink_gpu.runtime import memory

_TRIAL_STEPS = replay.EAGER_STEPS + 2
_TRIAL_ENTITIES = 20_000
# bf16 products are good to about 1%; a wrong kernel is off by its whole size.
_TRIAL_TOLERANCE = 0.05

GradientsOf = Callable[[Tensor, Tensor, EdgeBatch], Gradients]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepPath:
    """How steps run. `fallback` says why a faster way was passed over."""

    fused: bool = False
    graphed: bool = False
    fallback: str | None = None

    def __str__(self) -> str:
        way = ("fused kernels" if self.fused else "torch") + (" in a CUDA graph" if self.graphed else "")
        return f"{way} ({self.fallback})" if self.fallback else way


class Stepper:
    """Trains two tables in place, and a decoder module's parameters. A step never waits for the GPU."""

    def __init__(
        self,
        config: TrainingConfig,
        decoder: Decoder,
        entities_ED: Tensor,
        relations_RD: Tensor,
        path: StepPath,
    ) -> None:
        assert config.learning_rate is not None
        self._config, self._decoder = config, decoder
        self._entities_ED, self._relations_RD = entities_ED, relations_RD
        self._gradients: GradientsOf = TorchGradients(config, decoder)
        if path.fused:
            self._gradients = _host_gradients(config) if entities_ED.is_cpu else _triton_gradients(config)
        parameters = decoder.module.named_parameters() if decoder.module is not None else ()
        self._parameters = {f"decoder.{name}": value for name, value in parameters if value.requires_grad}
        tables = {"entities": entities_ED, "relations": relations_RD} | {
            name: _as_rows(value.data) for name, value in self._parameters.items()
        }
        self.optimizers = {
            name: SparseOptimizer(table, config.optimizer, config.learning_rate, native=config.fused)
            for name, table in tables.items()
        }
        self.path = dataclasses.replace(path, fallback=path.fallback or self.optimizers["entities"].fallback)
        self.loss = entities_ED.new_zeros((), dtype=torch.float64)
        """The sum of the steps' losses. The caller reads it and sets it back to zero."""
        self._replay = replay.Replay[None](entities_ED.device) if path.graphed else None

    def __call__(self, batch: EdgeBatch) -> None:
        if self._replay is None:
            self._step(batch)
        else:
            self._replay(lambda *parts: self._step(EdgeBatch(*parts)), batch)

    def state(self) -> dict[str, Tensor]:
        """The optimizers' own tensors, not copies."""
        return {
            f"{table}.{name}": value
            for table, optimizer in self.optimizers.items()
            for name, value in optimizer.state.items()
        }

    @torch.no_grad()
    def _step(self, batch: EdgeBatch) -> None:
        entities_ED, relations_RD = self._entities_ED, self._relations_RD
        loss, d_entities, d_relations = self._gradients(entities_ED, relations_RD, batch)
        relation_ids = batch.relation_ids_CQ.flatten()
        self.loss += loss
        if self._config.relation_loss:
            term = relation_prediction(
                self._decoder, entities_ED, relations_RD, batch, self._config.relation_loss
            )
            self.loss += term.loss
            d_entities[: len(relation_ids)] += term.entities
            d_relations = term.relations.index_add_(0, relation_ids, d_relations)
            relation_ids = _every_row(relations_RD)
        self.optimizers["entities"].step(batch.entity_ids, d_entities)
        self.optimizers["relations"].step(relation_ids, d_relations)
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                gradient = _as_rows(parameter.grad.contiguous())
                self.optimizers[name].step(_every_row(gradient), gradient)
                parameter.grad = None


def choose_path(config: TrainingConfig, entities: int, relations: int, device: torch.device) -> StepPath:
    """The fastest way to step that works here."""
    if not config.fused:
        return StepPath()
    if device.type == "cpu":
        if "cpu" not in config.traits.fused_on or config.loss != "softmax":
            return StepPath()
        kernels, fallback = host.load(embedding_step_host.SOURCE)
        return StepPath(fused=kernels is not None, fallback=fallback)
    if config.model not in BUILT_IN:
        return StepPath(fallback="a decoder module cannot be fused")
    return fastest_correct_path(config, entities, relations, device, replay.refusal())


@functools.lru_cache(maxsize=32)
def fastest_correct_path(
    config: TrainingConfig,
    entities: int,
    relations: int,
    device: torch.device,
    graph_refusal: str | None = None,
) -> StepPath:
    """Train a few steps on a random graph in each way, fastest first, until one agrees with plain torch."""
    if config.sampler != "all":
        entities = min(entities, _TRIAL_ENTITIES)
    plain = dataclasses.replace(config, fused=False, gpu_precision="fp32")
    expected = _trial(plain, entities, relations, device, StepPath())
    first_failure = graph_refusal
    for path in (StepPath(fused=True, graphed=True), StepPath(fused=True), StepPath(graphed=True)):
        if (path.graphed and graph_refusal) or (path.fused and "cuda" not in config.traits.fused_on):
            continue
        try:
            found = _trial(config, entities, relations, device, path)
        except Exception as error:  # Triton and its C compiler each fail in their own way.
            if isinstance(error, replay.CaptureError) or memory.is_out_of_memory(error):
                raise
            failure = f"cannot run {path}: {type(error).__name__}: {str(error).strip()[:200]}"
        else:
            pairs = zip(found, expected, strict=True)
            if all((ours - theirs).norm() <= _TRIAL_TOLERANCE * theirs.norm() for ours, theirs in pairs):
                return dataclasses.replace(path, fallback=first_failure)
            failure = f"a trial of {path} disagreed with plain torch"
        _log.warning("Embedding training falls back: %s", failure)
        first_failure = first_failure or failure
    return StepPath(fallback=first_failure)


def _trial(
    config: TrainingConfig, entities: int, relations: int, device: torch.device, path: StepPath
) -> list[Tensor]:
    """The loss of a few seeded steps, and how far they moved each table."""
    assert config.batch_size
    decoder = BUILT_IN[config.model]
    generator = torch.Generator(device).manual_seed(0)
    sizes = torch.tensor([entities, relations, entities], device=device)
    triples_T3 = torch.randint(1 << 40, (config.batch_size, 3), generator=generator, device=device) % sizes
    weights_T = 2 * torch.rand(config.batch_size, generator=generator, device=device)
    # This scale gives scores of about 1 at any width.
    starts = [
        torch.randn(shape, generator=generator, device=device) * config.dim ** (-1 / 6)
        for shape in (
            (entities, config.dim),
            (config.relation_rows(relations), decoder.relation_dim(config.dim)),
        )
    ]
    entities_ED, relations_RD = (start.clone() for start in starts)
    # Small steps from a warm accumulator are linear in the gradient, so rounding is not magnified.
    stepper = Stepper(
        dataclasses.replace(config, learning_rate=0.01), decoder, entities_ED, relations_RD, path
    )
    for name, value in stepper.state().items():
        if name.endswith("squares"):
            value.fill_(1.0)
    sampler = Sampler(config, triples_T3, weights_T, entities, relations)
    with float32_products(device, config.gpu_precision):
        for _ in range(_TRIAL_STEPS):
            for batch in sampler.epoch(generator):
                stepper(batch)
    return [stepper.loss.cpu(), (entities_ED - starts[0]).cpu(), (relations_RD - starts[1]).cpu()]


def _triton_gradients(config: TrainingConfig) -> GradientsOf:
    from flink_gpu.kernels.embedding_step import FusedStep

    step = FusedStep(
        model=config.model,
        loss=config.loss,
        margin=config.margin or 0.0,
        temperature=config.temperature or 0.0,
        n3=config.n3 or 0.0,
        product_dtype=torch.bfloat16 if has_bf16(config.gpu_precision) else torch.float32,
    )
    return lambda entities_ED, relations_RD, batch: Gradients(*step(entities_ED, relations_RD, *batch))


def _host_gradients(config: TrainingConfig) -> GradientsOf:
    kernels, _ = host.load(embedding_step_host.SOURCE)
    assert kernels is not None
    step = embedding_step_host.HostStep(kernels, config.model, config.n3 or 0.0)
    return lambda entities_ED, relations_RD, batch: Gradients(*step(entities_ED, relations_RD, *batch))


def _as_rows(parameter: Tensor) -> Tensor:
    return parameter.view(len(parameter) if parameter.dim() else 1, -1)


def _every_row(table: Tensor) -> Tensor:
    return torch.arange(len(table), device=table.device)

"""What the trainers of graphs add to the epoch loop: seeds, timed and checked steps, and their reports."""

from __future__ import annotations

import copy
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.history import Epoch, GraphEpoch
from flink_gpu.compute.fitting.loop import EpochLoop, checked_loss
from flink_gpu.compute.fitting.reports import Progress, Reporter
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import OutOfMemoryError
from flink_gpu.kernels.precision import float32_products
from flink_gpu.runtime import memory

_REPORT_SECONDS = 0.5
_SHORTFALLS = {
    "unseen_validation_edges": "validation edges are left out: training lacks one of their names",
    "nodes_without_features": "nodes have no features, or only zeros",
    "unseen_labels": "labels are left out: their nodes have neither an edge nor features",
}


E = TypeVar("E", bound=GraphEpoch)


class GraphTrainer(ABC, Generic[E]):
    """A trainer of `examples` edges or labelled nodes in each epoch."""

    loop: EpochLoop[E]
    facts: dict[str, Any]
    """What the model records of its run."""

    def __init__(
        self,
        config: TrainingConfig,
        device: torch.device,
        request: TrainingRequest,
        group: Group,
        examples: int,
    ) -> None:
        self._config, self._device, self._request, self._group = config, device, request, group
        self._examples, self._progress = examples, Progress(request.attempt, str(device))
        self._advice = f"Lower learning_rate from {config.learning_rate or 0:g}"
        self._advice += ", or use optimizer='adagrad'." if config.optimizer == "sgd" else "."

    @contextmanager
    def looping(self, history: tuple[E, ...], *, plan: str, work: str) -> Iterator[EpochLoop[E]]:
        """The loop that goes on from `history`. It has told the user of the `plan` and the `work`."""
        config, request = self._config, self._request
        with closing(Reporter(self._group.rank, request.emit, lambda: self._progress)) as reporter:
            reporter.note(f"Placement: {plan}")
            reporter.note(f"Device: {self._device}, because {request.device_reason}")
            reporter.note(f"Training with {work}")
            for name in filter(self.facts.get, _SHORTFALLS):
                reporter.note(f"{self.facts[name]:,} {_SHORTFALLS[name]}")
            self.loop = EpochLoop(
                epochs=config.epochs or 0,
                patience=config.patience,
                keeps_checkpoints=request.keeps_checkpoints,
                checkpoint_every=config.checkpoint_every,
                reporter=reporter,
                group=self._group,
                history=list(history),
            )
            yield self.loop

    @abstractmethod
    def train_epoch(self, number: int) -> E: ...

    @abstractmethod
    def store(self, *, is_best: bool, is_checkpoint: bool) -> None: ...

    def figures(self, epoch: E) -> tuple[Mapping[str, float], str]:
        figures, text = epoch.validation_figures() if epoch.merit else ({}, "")
        if isinstance(epoch, Epoch):
            text += f"  {self._examples / epoch.seconds:,.0f} edges/s"
        if epoch.swaps:
            text += f"  {epoch.swaps:,} swaps, waiting {(epoch.waited_seconds or 0) / epoch.seconds:.0%}"
        return figures, text

    def _take_steps(
        self, number: int, steps: Generator[float, None, None], loss: Tensor, terms: int = 2
    ) -> dict[str, Any]:
        """Run an epoch's `steps`, which yield their examples and add `terms` for each to `loss`."""
        started = reported = time.perf_counter()
        done, own, rows = 0.0, self._examples / self._group.size, self._progress.rows
        # Counted from the examples, so that a resumed run's steps go on where the last run's ended.
        steps_in_epoch = math.ceil(self._examples / (self._config.batch_size or 1))

        def advance(fraction: float) -> None:
            step = round((number - 1 + fraction) * steps_in_epoch)
            self._progress = Progress(*self._progress[:2], step, rows + round(done), number, fraction)

        advance(0)
        loss.zero_()
        with float32_products(self._device, self._config.gpu_precision), closing(steps):
            for examples in steps:
                done += examples
                if time.perf_counter() - reported >= _REPORT_SECONDS:
                    advance(min(done / own, 1))
                    self.loop.reporter.log({"loss": self._checked(loss.item(), number) / (terms * done)})
                    reported = time.perf_counter()
        total = self._group.all_reduce(loss.cpu()).item()
        advance(1)
        mean = self._checked(total, number) / (terms * self._examples)
        return {"epoch": number, "loss": mean, "seconds": time.perf_counter() - started}

    def _checked(self, total: float, number: int) -> float:
        return checked_loss(total, number, self._advice)

    def _check_weights(self, number: int, *tables: Tensor) -> None:
        """The last update is in no loss yet. Zero times a sum is NaN if any weight is not finite."""
        self._checked(0 * sum(table.sum().item() for table in tables), number)


def describe_edges(step_path: str, edges: int, entities: int, relations: int) -> str:
    return f"{step_path} on {edges:,} edges, {entities:,} entities and {relations:,} relations"


def within_budget(device: torch.device) -> AbstractContextManager[None]:
    too_full = (
        f"{device} ran out of memory within a budget that seemed to fit. Lower device_budget or batch_size."
    )
    return memory.on_device(device, lambda: OutOfMemoryError(too_full))


def epoch_seed(config: TrainingConfig, epoch: int, *more: int) -> int:
    """Each epoch has its own seed, so a checkpoint needs no generator's state. Epoch 0 draws the vectors."""
    return int(np.random.SeedSequence([config.seed, epoch, *more]).generate_state(1)[0])


def trainable_copy(module: torch.nn.Module | None, device: torch.device) -> torch.nn.Module | None:
    if module is not None:
        module = copy.deepcopy(module).to(device, torch.float32).eval()
        for parameter in module.parameters():
            parameter.data = parameter.data.contiguous()
    return module


@contextmanager
def in_training(module: torch.nn.Module | None, device: torch.device, seed: int) -> Iterator[None]:
    """Switch a module's dropout on, with a seed that leaves the process's generators as they were."""
    if module is None:
        yield
        return
    gpus = [torch.cuda.current_device()] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        module.train()
        yield
        module.eval()

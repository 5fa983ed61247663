"""How well a stream's rows were scored, each before it was learned."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flink_gpu.compute.recommend.labels import Label
from flink_gpu.compute.recommend.targets import Targets
from flink_gpu.distributed.collectives import Group

# Logits are counted in steps of 1/256, which is all that an AUC's fourth digit needs.
_BINS, _BINS_A_UNIT = 8192, 256
_RECENT_EVENTS = 100_000
"""An event counts half as much in the recent figures after this many more."""


class RunningScores:
    """For each label, the weights of negative and of positive rows by their logit. A number has two sums."""

    def __init__(self, targets: Targets, device: torch.device) -> None:
        self._targets = targets
        self._new = torch.zeros(targets.width, 2, _BINS, dtype=torch.float64, device=device)
        self._all, self._recent = (
            torch.zeros_like(self._new, device="cpu"),
            torch.zeros_like(self._new, device="cpu"),
        )
        self.events = 0

    def observe(self, outputs_BL: Tensor, labels: Tensor, weights: Tensor | None) -> None:
        """This never waits for the device."""
        for at, label in enumerate(self._targets.labels):
            outputs, truth = outputs_BL[:, at], labels if labels.dim() == 1 else labels[:, at]
            counts = (~truth.isnan()).double() if weights is None else (~truth.isnan()) * weights.double()
            if isinstance(label, Label):
                bins = (outputs.nan_to_num() * _BINS_A_UNIT + _BINS / 2).clamp_(0, _BINS - 1).long()
                self._new[at].view(-1).index_add_(0, bins.add_(truth > 0, alpha=_BINS), counts)
            else:
                self._new[at, :, 0] += torch.stack(
                    [counts.sum(), counts @ (outputs - truth.nan_to_num()).double().square()]
                )

    def gather(self, events: int, group: Group, targets: Targets) -> dict[str, float]:
        """Take in what all ranks have observed, up to `events` rows. `targets` has the present scales."""
        new = group.all_reduce(self._new.to("cpu", copy=True))
        self._new.zero_()
        for at, label in enumerate(targets.labels):
            new[at, 1] *= getattr(label, "deviation", 1) ** 2
        self._all += new
        self._recent.mul_(0.5 ** ((events - self.events) / _RECENT_EVENTS)).add_(new)
        self.events, figures = events, {"events": float(events)}
        for span, tallies in (("running", self._all), ("recent", self._recent)):
            for label, tally in zip(targets.labels, tallies, strict=True):
                own = (
                    _of_two_values(*tally)
                    if isinstance(label, Label)
                    else {"rmse": (tally[1, 0] / tally[0, 0]).sqrt()}
                )
                ending = f"_{label.column}" * (targets.width > 1)
                figures |= {f"{span}_{name}{ending}": float(value) for name, value in own.items()}
        return {name: value for name, value in figures.items() if math.isfinite(value)}

    def state_dict(self) -> dict[str, Any]:
        return {"all": self._all, "recent": self._recent, "events": self.events}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._all, self._recent, self.events = state["all"].clone(), state["recent"].clone(), state["events"]


def _of_two_values(negatives: Tensor, positives: Tensor) -> dict[str, Tensor]:
    logits = (torch.arange(_BINS, dtype=torch.float64) + 0.5 - _BINS / 2) / _BINS_A_UNIT
    losses = negatives @ torch.nn.functional.softplus(logits) + positives @ torch.nn.functional.softplus(
        -logits
    )
    ordered = positives @ (negatives.cumsum(0) - negatives / 2)
    return {
        "auc": ordered / (positives.sum() * negatives.sum()),
        "log_loss": losses / (positives + negatives).sum(),
    }

"""What a graph's trainer records of each epoch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GraphEpoch:
    """`seconds` leaves out validation and checkpoints."""

    epoch: int
    loss: float
    seconds: float
    swaps: int | None = None
    """How many partitions were loaded after the buffer's first filling, on all workers together."""
    waited_seconds: float | None = None
    """The part of `seconds` in which training waited for partitions or edges; the mean of the workers."""

    @property
    def merit(self) -> tuple[float, ...] | None:
        raise NotImplementedError

    def validation_figures(self) -> tuple[dict[str, float], str]:
        """By name, and as words for the epoch's line. Only for an epoch that has a `merit`."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Epoch(GraphEpoch):
    """One epoch of link prediction, with the ranks of the validation edges."""

    mrr: float | None = None
    hits_at_10: float | None = None

    @property
    def merit(self) -> tuple[float, ...] | None:
        return None if self.mrr is None else (self.mrr,)

    def validation_figures(self) -> tuple[dict[str, float], str]:
        figures = {"validation_mrr": self.mrr or 0, "validation_hits_at_10": self.hits_at_10 or 0}
        return figures, f"  validation MRR {self.mrr:.3f}"


@dataclass(frozen=True, kw_only=True)
class ClassifierEpoch(GraphEpoch):
    """One epoch of a classifier. `accuracy` is the validation's."""

    accuracy: float | None = None
    validation_loss: float | None = None

    @property
    def merit(self) -> tuple[float, ...] | None:
        """Few validation nodes give many ties, which their loss breaks."""
        return None if self.accuracy is None else (self.accuracy, -(self.validation_loss or 0))

    def validation_figures(self) -> tuple[dict[str, float], str]:
        figures = {"validation_accuracy": self.accuracy or 0, "validation_loss": self.validation_loss or 0}
        return figures, f"  validation accuracy {self.accuracy:.3f}"

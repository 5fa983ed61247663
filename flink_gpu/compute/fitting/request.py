"""What every trainer is asked for, beside its data and its settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from flink_gpu.checks import check_count
from flink_gpu.errors import UsageError
from flink_gpu.storage.paths import AnyPath, Location, locate

if TYPE_CHECKING:
    from flink_gpu.distributed.gang import Event, Gang


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    output: AnyPath | None = None
    resume: bool = False
    warm_start: AnyPath | None = None
    restarts: int | None = None
    """None follows Flink's restart strategy."""
    scratch: AnyPath | None = None
    """Stands in for a missing `output`. This and the rest come from the gang."""
    run_id: str = ""
    attempt: int = 0
    device_reason: str = "it was asked for"
    emit: Callable[[Event], None] | None = None

    @staticmethod
    def checked(
        output: Location | None, resume: bool, restarts: int | None, warm_start: Location | None = None
    ) -> TrainingRequest:
        return TrainingRequest(
            output=None if output is None else locate(output, "output"),
            resume=bool(resume),
            warm_start=None if warm_start is None else locate(warm_start, "warm_start"),
            restarts=None if restarts is None else check_count(restarts, "restarts", 0, 2**31 - 1),
        )

    def on(self, gang: Gang) -> TrainingRequest:
        """The request as one attempt of one rank sees it."""
        here = replace(self, run_id=gang.run_id, attempt=gang.attempt, device_reason=gang.device_reason)
        return replace(here, scratch=self.scratch or gang.folder, emit=gang.emit)

    @property
    def folder(self) -> AnyPath:
        folder = self.output or self.scratch
        assert folder is not None
        return folder

    @property
    def keeps_checkpoints(self) -> bool:
        return self.output is not None or bool(self.restarts)

    def resumes(self, run_id: object) -> bool:
        """Whether to go on from a checkpoint of that run. A restart takes up only its own."""
        return self.resume or (self.attempt > 0 and run_id == self.run_id)

    def check_settings(self, patience: int | None, checkpoint_every: int | None, *, validates: bool) -> None:
        if patience and not validates:
            raise UsageError("patience needs validation data to judge epochs by. Pass validation too.")
        if (self.resume and self.output is None) or (checkpoint_every and not self.keeps_checkpoints):
            name = "resume" if self.resume else "checkpoint_every"
            raise UsageError(f"{name} needs a folder for the checkpoints. Pass output too.")

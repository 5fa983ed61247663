"""What keeps a loop's objects in Flink's checkpoints, where it trains on a stream."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flink_gpu.compute.training import checkpoints, stream_state
from flink_gpu.distributed.collectives import Group
from flink_gpu.distributed.gang import Recovery
from flink_gpu.errors import UsageError

_ADVICE = "Pass them to ctx.resume before ctx.batches, as in ctx.resume(model=model, optimizer=optimizer)."


class Recovering:
    """Every rank must make one at the same time."""

    def __init__(self, recovery: Recovery, group: Group, position: Callable[[], Any]) -> None:
        self._recovery, self._group, self._position = recovery, group, position
        self._folder = tempfile.TemporaryDirectory(dir=recovery.state.parent)
        self.restored = stream_state.restore(recovery.state, group, Path(self._folder.name))
        self._tracked: list[Mapping[str, Any]] = []
        self.listeners: list[Callable[[], object]] = []

    def track(self, *values: Mapping[str, Any]) -> None:
        """Each checkpoint saves what these hold at that time."""
        if self._has_begun:
            raise UsageError("On a stream, ctx.resume must come before the first batch. Move it there.")
        self._tracked += values

    def begin(self, warn: Callable[[str], None]) -> None:
        """Rows are about to be learned."""
        if not self._tracked and self.restored is not None:
            raise UsageError(
                f"The job resumes after rows that its model and optimizer have not kept. {_ADVICE}"
            )
        if not self._tracked:
            warn(
                f"The model and the optimizer are in no checkpoint, so a failure would end the job. {_ADVICE}"
            )
        self.close()

    def save(self) -> None:
        for listener in self.listeners:
            listener()
        values = {name: value for each in self._tracked for name, value in each.items()}
        stream_state.save(
            self._recovery.state, self._group, values | {checkpoints.POSITION: self._position()}
        )

    def close(self) -> None:
        self._folder.cleanup()

    @property
    def _has_begun(self) -> bool:
        return not Path(self._folder.name).exists()

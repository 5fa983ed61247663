"""What every trainer does when its GPU is too small, although the gang has cleared it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from flink_gpu.distributed.gang import Gang, TooLargeForGpuError
from flink_gpu.errors import OutOfMemoryError
from flink_gpu.runtime.memory import is_out_of_memory


@contextmanager
def falling_back(gang: Gang, what: str, *, is_pinned: bool = False) -> Iterator[None]:
    """Under `auto`, have the gang start again on the CPU. `is_pinned` where the user set a GPU budget."""
    try:
        yield
    except Exception as failure:
        is_full = isinstance(failure, OutOfMemoryError) or is_out_of_memory(failure)
        if is_full and gang.placement.is_accelerator and gang.may_fall_back and not is_pinned:
            raise TooLargeForGpuError(f"{what} did not fit on {gang.placement}") from failure
        raise

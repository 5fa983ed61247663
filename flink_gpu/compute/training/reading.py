"""Reading rows of a persisted table for training: from the device, where the table's level puts them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute.linalg.threads import results_in_order
from flink_gpu.compute.lists import to_offsets
from flink_gpu.compute.training.batching import Converter, RowRun
from flink_gpu.compute.training.prefetch import RUN_BYTES
from flink_gpu.compute.training.steps import BatchOptions
from flink_gpu.runtime import memory, streams
from flink_gpu.runtime.types import arrow_schema
from flink_gpu.storage.runs import Run
from flink_gpu.storage.table_rows import StoredRows

Span = tuple[int, int]

_GATHER_BYTES = 2 << 20
_MOST_TRANSFORM_THREADS = 8


class Reader:
    """Turns spans of the table into `RowRun`, a block at a time.

    A transform whose `is_repeatable` is true gives the same for the same rows, on any thread. For a GPU it
    runs on several threads, and its results stay on the device in the table's place.
    """

    def __init__(self, share: Any, options: BatchOptions, device: torch.device) -> None:
        self._share, self._transform, self._device = share, options.transform, device
        self._convert = Converter(options.columns, options.ragged, options.transform, "the table")
        self._may_stay = isinstance(share, StoredRows) and share.may_stay_on_device
        self._is_repeatable = device.type == "cuda" and getattr(options.transform, "is_repeatable", False)

    def read(self, *spans: Span) -> Iterator[RowRun]:
        jobs = (job for span in spans for job in self._jobs(*span))
        return self._on_threads(jobs) if self._is_repeatable else (job() for job in jobs)

    def _jobs(self, start: int, stop: int) -> Iterator[Callable[[], RowRun]]:
        rows = self._share.slice(start, stop)
        if self._may_stay and self._transform is None:
            dense = self._convert.dense_columns(arrow_schema(rows.schema))
            for run in rows.batches(None, lambda: dense):
                yield from (partial(self._convert.from_run, block) for block in run.by_block())
        elif self._may_stay and self._is_repeatable:
            yield from (partial(self._transformed_once, block) for block in rows.batches())
        else:
            for batch in rows.arrow(None):
                yield partial(self._convert, batch, start)
                start += batch.num_rows

    def _transformed_once(self, part: Run) -> RowRun:
        """The whole block is transformed, since the next pass may deal it out differently."""
        [opened] = part.blocks
        [block] = self._share.slice(opened.first_row, opened.stop_row).batches()

        def transform() -> RowRun:
            arrays = {name: column.arrow() for name, column in block.columns.items()}
            return self._convert(pa.record_batch(arrays), block.first_row).to_device(self._device)

        first = part.first_row - block.first_row
        return block.kept(self._transform, transform, attrgetter("nbytes")).slice(first, first + part.rows)

    def _on_threads(self, jobs: Iterable[Callable[[], RowRun]]) -> Iterator[RowRun]:
        threads = min(len(os.sched_getaffinity(0)), _MOST_TRANSFORM_THREADS)
        with helpers(threads, self._device) as pool:
            futures = (pool.submit(copy_context().run, job) for job in jobs)
            yield from results_in_order(futures, ahead=threads - 1)


def helpers(threads: int, device: torch.device) -> ThreadPoolExecutor:
    """Threads that work on the same stream as a `Feed`."""
    return ThreadPoolExecutor(threads, "table-reader", streams.copy_for, (device, "up"))


def gather(parts: list[RowRun], positions: np.ndarray) -> Iterator[RowRun]:
    """The rows at `positions` of the parts laid end to end, in runs that fit the CPU's cache."""
    size = sum(part.nbytes for part in parts)
    device = next((part.device for part in parts if part.device is not None), None)
    # One more copy on the device spares the host from sorting every position by its part.
    if device is not None and len(parts) > 1 and size <= memory.allowed_bytes(device) // 16:
        parts = [RowRun.join([part.to_device(device) for part in parts])]
    starts = to_offsets([part.count for part in parts])
    length = max(1, (_GATHER_BYTES if device is None else RUN_BYTES) * int(starts[-1]) // max(1, size))
    for first in range(0, len(positions), length):
        wanted = positions[first : first + length]
        if len(parts) == 1:
            yield parts[0].take(wanted)
            continue
        order = np.argsort(wanted)
        by_part = np.split(wanted[order], np.searchsorted(wanted[order], starts[1:-1]))
        pieces = [part.take(own - start) for part, own, start in zip(parts, by_part, starts, strict=False)]
        if device is not None:
            pieces = [piece.to_device(device) for piece in pieces]
        yield RowRun.join(pieces).take(np.argsort(order))

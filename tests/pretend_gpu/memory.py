"""The pretend GPUs' memory: its bytes are counted, and its uses must be in order.

A card has PRETEND_GPU_BYTES. Processes that name one file in PRETEND_GPU_LEDGER share their cards.
"""

import fcntl
import os

import numpy as np
import psutil
import torch

from tests.pretend_gpu.streams import DEVICES, counts, ordering

TOTAL = int(os.environ.get("PRETEND_GPU_BYTES", 8 << 30))
_LEDGER_SHAPE = (256, 1 + DEVICES)
allocated = [0] * DEVICES
fractions = [1.0] * DEVICES
_freed_too_soon = []


class StreamRaceError(BaseException):
    """Not an `Exception`, so that no fallback hides it."""


def _open_ledger():
    """A row for each process, with its id and the bytes that it holds of each card; and this one's row."""
    if "PRETEND_GPU_LEDGER" not in os.environ:
        ledger = np.zeros((1, 1 + DEVICES), np.int64)
        ledger[0, 0] = os.getpid()
        return ledger, ledger[0, 1:]
    with open(os.environ["PRETEND_GPU_LEDGER"], "a+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        file.truncate(8 * np.prod(_LEDGER_SHAPE))
        ledger = np.memmap(file, np.int64, "r+", shape=_LEDGER_SHAPE)
        row = ledger[np.argmin(ledger[:, 0])]
        row[0] = os.getpid()
        fcntl.lockf(file, fcntl.LOCK_UN)
    return ledger, row[1:]


_ledger, reserved = _open_ledger()


def free_bytes(index):
    holders = _ledger[_ledger[:, 1 + index] > 0].tolist()
    return TOTAL - sum(row[1 + index] for row in holders if psutil.pid_exists(row[0]))


def empty_cache():
    """Until this is called, torch's pool keeps what tensors have left."""
    with ordering:
        reserved[:] = allocated


class Allocation:
    def __init__(self, size, stream):
        self.size, self.index, self.stream = 0, stream.index, stream
        self.written, self.read, self.recorded = {}, {}, set()
        self.is_divided = False
        """Streams work on different rows of it, which only their data tells apart."""
        with ordering:
            needed, held = allocated[self.index] + size, int(reserved[self.index])
            if needed > held:
                if needed > min(TOTAL * fractions[self.index], held + free_bytes(self.index)):
                    empty_cache()
                    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
                reserved[self.index] = needed
            self.size = size
            allocated[self.index] += size

    def __del__(self):
        if allocated is None:  # The interpreter is exiting.
            return
        with ordering:
            allocated[self.index] -= self.size
            # The pool hands the memory to its own stream's next tensor at once.
            for key, tick in (self.written | self.read).items():
                if key != self.stream.key and key not in self.recorded:
                    self.stream.caught_up()
                    if not self.stream.follows(key, tick):
                        _freed_too_soon.append(key)


def use(stream, what, reads=(), writes=()):
    """Queue one operation on `stream`."""
    with ordering:
        counts["operations"] += 1
        if _freed_too_soon:
            key = _freed_too_soon.pop()
            raise StreamRaceError(f"Before {what}, memory was freed that stream {key} may still be using.")
        clock, own = stream.caught_up(), stream.key
        tick = clock[own] = clock[own] + 1
        reads, writes = ([each for each in group if not each.is_divided] for group in (reads, writes))
        earlier = [each.written for each in (*reads, *writes)] + [each.read for each in writes]
        for key, then in (entry for uses in earlier for entry in uses.items()):
            if key != own and not stream.follows(key, then):
                raise StreamRaceError(f"{what} on stream {own} races with earlier work on stream {key}.")
        for each in reads:
            each.read[own] = tick
        for each in writes:
            each.written, each.read = {own: tick}, {}

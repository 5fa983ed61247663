"""Each fault is a context, around one run, that gives the function which strikes at the busy workers."""

import os
import shutil
import threading
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def killed_worker(arena, random):
    yield lambda workers: random.choice(workers).kill()


@contextmanager
def stopped_worker(arena, random):
    yield lambda workers: random.choice(workers).suspend()


@contextmanager
def killed_task_manager(arena, random):
    def strike(workers):
        ancestors = random.choice(workers).parents()
        next(each for each in ancestors if each.pid in arena.cluster.task_manager_pids).kill()

    yield strike


@contextmanager
def killed_client(arena, random):
    yield lambda workers: arena.client.process.kill()


@contextmanager
def full_disk(arena, random):
    """For long enough to fail one attempt, or all of them."""
    filler = arena.disk / "filler"
    freeing = threading.Timer(random.choice([1, 600, 600]), filler.unlink)

    def strike(workers):
        _fill(filler)
        freeing.start()

    try:
        yield strike
    finally:
        freeing.cancel()
        filler.unlink(missing_ok=True)


@contextmanager
def full_shared_memory(arena, random):
    """Nearly full from the start, so that rings shrink or move, and then quite full."""
    filler = arena.shared_memory / "filler"
    _fill(filler, leaving=random.choice([0, 1 << 20, 16 << 20]))
    try:
        yield lambda workers: _fill(filler)
    finally:
        filler.unlink()


def _fill(file: Path, leaving=0):
    with file.open("ab") as filler:
        while (room := shutil.disk_usage(file.parent).free - leaving) > 0:
            with suppress(OSError):  # Someone else may have taken part of the room.
                os.posix_fallocate(filler.fileno(), file.stat().st_size, room)


LOST_PROCESSES = [killed_worker, stopped_worker, killed_task_manager]
FILLING = [full_disk, full_shared_memory]
FAULTS = {fault.__name__: fault for fault in [*LOST_PROCESSES, killed_client, *FILLING]}

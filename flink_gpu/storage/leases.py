"""Leases keep a generation from being deleted while someone may read or write it.

A lease is a file. One from this machine lives exactly as long as its process. One from elsewhere
lives while its holder keeps rewriting it. A reservation has no process: it lasts for a set time, or,
where a savepoint needs the generation, until it is ended.
"""

from __future__ import annotations

import json
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from flink_gpu.errors import StorageError
from flink_gpu.runtime import processes
from flink_gpu.storage.blocks import GENERATION
from flink_gpu.storage.folders import Folder, MissingFileError

RENEW_SECONDS = 60
EXPIRY_SECONDS = 15 * 60

_LEASE = re.compile(GENERATION.pattern + r"\.([0-9a-f]{32}|reserved|kept-[0-9a-z-]+)")
# Always there, so that a listing without it is known to have failed.
_WITNESS = "listed"
_held: set[Lease] = set()
_renewing = threading.Lock()


@cache
def _machine() -> str:
    """Equal for processes that can see one another's ids."""
    return f"{processes.boot_id()} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"


class Lease:
    """With `grace`, the lease outlives a holder that dies or fails by so many seconds."""

    def __init__(self, folder: Folder, generation: str, grace: float = 0) -> None:
        self.generation = generation
        self.file = f"{generation}.{uuid.uuid4().hex}"
        self._folder, self._grace = folder, grace
        folder.create()
        self._write()
        _start_renewing()
        _held.add(self)

    @property
    def is_held(self) -> bool:
        return self in _held

    def release(self) -> None:
        with _renewing:
            _held.discard(self)
        # A file that stays behind expires.
        with suppress(StorageError):
            self._folder.delete_file(self.file)

    @contextmanager
    def released_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.release()
            raise

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is not None and self._grace:
            with suppress(StorageError):
                reserve(self._folder, self.generation, self._grace)
        self.release()

    def _write(self) -> None:
        holder = {"machine": _machine(), "pid": os.getpid(), "start": processes.start_time(os.getpid())}
        self._folder.write(self.file, json.dumps(holder | {"grace": self._grace}).encode())


def reserve(folder: Folder, generation: str, seconds: float) -> None:
    """Keep a generation for a job that may have no running task for a while."""
    folder.create()
    folder.write(f"{generation}.reserved", json.dumps({"until": time.time() + seconds}).encode())


def end_reservation(folder: Folder, generation: str) -> None:
    folder.delete_file(f"{generation}.reserved")


def keep(folder: Folder, generation: str, holder: str, job: str) -> None:
    """Keep a generation that a savepoint or checkpoint of `job` needs, until `let_go`."""
    folder.create()
    folder.write(f"{generation}.kept-{holder}", json.dumps({"job": job}).encode(), durable=True)


def let_go(folder: Folder, generation: str, holder: str) -> None:
    folder.delete_file(f"{generation}.kept-{holder}")


def kept(folder: Folder) -> list[tuple[str, str]]:
    """The generation and holder of each `keep` that stands."""
    parts = [name.partition(".kept-") for name in folder.names() if _LEASE.fullmatch(name)]
    return [(generation, holder) for generation, found, holder in parts if found]


def job_of(folder: Folder, generation: str, holder: str) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(folder.read(f"{generation}.kept-{holder}").to_pybytes())["job"])
    return "unknown"


def leased_generations(folder: Folder) -> set[str]:
    """The generations with a live lease. Dead leases are removed."""
    if _WITNESS not in (names := folder.names()):
        folder.create()
        folder.touch(_WITNESS)
        if _WITNESS not in (names := folder.names()):
            raise StorageError(f"{folder.path} cannot be listed.")
    return {name.partition(".")[0] for name in names if _LEASE.fullmatch(name) and is_live(folder, name)}


def is_live(folder: Folder, name: str) -> bool:
    """Whether a listed lease holds. A dead one is removed."""
    try:
        if ".kept-" in name or _holds(folder, name):
            return True
    except MissingFileError:
        return True  # It held when it was listed, and HDFS reports any error so.
    folder.delete_file(name)
    return False


def _holds(folder: Folder, name: str) -> bool:
    contents, seconds = folder.read(name).to_pybytes(), float(EXPIRY_SECONDS)
    with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError, AttributeError):
        holder: Any = json.loads(contents)
        if "until" in holder:
            return time.time() < holder["until"]
        grace = float(holder.get("grace", 0))
        if holder["machine"] != _machine():
            seconds += grace
        elif processes.start_time(int(holder["pid"])) == holder["start"]:
            return True
        elif not grace:
            return False
        else:
            seconds = grace
    return time.time() - folder.modified(name) < seconds


@cache
def _start_renewing() -> None:
    def renew() -> None:
        while True:
            time.sleep(RENEW_SECONDS)
            for lease in list(_held):
                with _renewing, suppress(StorageError):
                    if lease.is_held:
                        lease._write()

    threading.Thread(target=renew, name="flink-gpu leases", daemon=True).start()

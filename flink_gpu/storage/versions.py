"""A name's series of versions, and how writers agree on the next.

Version N is the empty file `N.<generation>`. Not every file system can create a file only if it is absent,
but all list what has been written. So writers vote, with files `N.<generation>.<round>`, as in Aspnes's
lean consensus. Nobody holds a lock, so a writer that dies blocks nobody, and nothing depends on clocks.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from random import SystemRandom
from typing import NamedTuple

from flink_gpu.errors import StorageError
from flink_gpu.storage import leases
from flink_gpu.storage.blocks import GENERATION
from flink_gpu.storage.folders import Folder

DROPPED = "0" * 32
"""Stands for the generation in a version that has no table."""
_ENTRY = re.compile(rf"(?P<version>\d+)\.(?P<generation>{GENERATION.pattern})(\.(?P<round>\d+))?")
_TURN = re.compile(r"[0-9a-f]{32}\.[0-9a-f]{32}")
# A listing takes time, and must not miss both a new version and the votes that it replaces.
_VERSIONS_KEPT = 3
_LONGEST_WAIT_SECONDS = 60


class Newest(NamedTuple):
    """The newest version, and the generations that have votes to be the next."""

    version: int
    generation: str
    candidates: frozenset[str] = frozenset()


class _Listed(NamedTuple):
    version: int
    generation: str
    round: int
    """0 for a version that is decided."""
    file: str


class VersionLog:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def start(self, generation: str) -> None:
        """Record version 0. From then on, a listing without a version is known to have failed."""
        self._folder.create()
        self._folder.touch(f"0.{generation}", durable=True)

    def look(self) -> Newest | None:
        entries = self._entries()
        newest = max((entry for entry in entries if not entry.round), default=None)
        if newest is None:
            return None
        candidates = frozenset(entry.generation for entry in entries if entry.version > newest.version)
        return Newest(newest.version, newest.generation, candidates)

    def settled(self) -> Newest | None:
        """The head, after finishing any vote, so that a dead writer's change cannot appear later."""
        head = self.look()
        if head is not None and head.candidates:
            self.propose(head.version + 1, min(head.candidates))
            return self.look()
        return head

    def propose(self, version: int, generation: str) -> bool:
        """Vote until `version` is decided. Whether it is known to be `generation`."""
        choice, entries = generation, self._entries()
        for round_ in count(1):
            if decided := [entry for entry in entries if entry.version >= version and not entry.round]:
                return any(entry[:2] == (version, generation) for entry in decided)
            votes = {(entry.round, entry.generation) for entry in entries if entry.version == version}
            # Two rounds ahead of every rival: each that comes later must adopt this choice.
            if round_ > 2 and {other for at, other in votes if at == round_ - 2} == {choice}:
                break
            if (ahead := {other for at, other in votes if at == round_}) and choice not in ahead:
                choice = min(ahead)
            self._folder.touch(vote := f"{version}.{choice}.{round_}")
            if round_ > 2:
                time.sleep(SystemRandom().uniform(0, 0.005 * min(round_, 100)))
            entries = self._entries()
            if not any(entry.file == vote or entry.version > version for entry in entries):
                raise StorageError(f"{self._folder.path} cannot be listed: a new file does not show.")
        self._folder.touch(f"{version}.{choice}", durable=True)
        for entry in entries:
            if entry.version <= version - _VERSIONS_KEPT:
                with suppress(StorageError):
                    self._folder.delete_file(entry.file)
        return choice == generation

    @contextmanager
    def turn(self) -> Iterator[str]:
        """Ask other writers to wait, or quick commits would keep a slow one from ever landing."""
        with leases.Lease(self._folder, f"{time.time_ns():032x}") as lease:
            yield lease.file

    def await_turn(self, own: str | None) -> None:
        """Wait a while for the writers that asked earlier. This is a courtesy: safety rests on the votes."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while time.monotonic() < deadline and any(
            _TURN.fullmatch(name) and (own is None or name < own) and leases.is_live(self._folder, name)
            for name in self._folder.names()
        ):
            time.sleep(0.02 if self._folder.is_local else 0.2)

    def _entries(self) -> list[_Listed]:
        found = filter(None, map(_ENTRY.fullmatch, self._folder.names()))
        return [_Listed(int(e["version"]), e["generation"], int(e["round"] or 0), e.string) for e in found]

"""The other true answers to a ranking's questions, which must not count against a rank."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from typing import IO

import numpy as np

from flink_gpu.compute.embeddings import keys
from flink_gpu.errors import StorageError

_ANSWERS_IN_MEMORY = 1 << 20


class KnownAnswers:
    """(question, key) pairs by shard. A hub's answers can be much of the graph, so they spill to a file."""

    def __init__(self) -> None:
        self._held: dict[int, list[np.ndarray]] = defaultdict(list)
        self._spilled: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._count = 0
        self._latest = -1, np.zeros(0, np.int64)
        self._file: IO[bytes] | None = None

    def add(self, homes: np.ndarray, pairs: np.ndarray) -> None:
        for shard, rows in keys.by_home(homes):
            if shard >= 0:
                self._held[shard].append(pairs[rows])
                self._count += len(rows)
        if self._count > _ANSWERS_IN_MEMORY:
            self._spill()

    def of(self, shard: int, shard_keys: np.ndarray) -> np.ndarray:
        """Each distinct answer among `shard_keys` as `question * len(shard_keys) + row`, ascending."""
        if self._latest[0] == shard:  # Validation asks again in each epoch.
            return self._latest[1]
        parts = [np.zeros((0, 2), np.int64), *self._held[shard]]
        for offset, size in self._spilled[shard]:
            assert self._file is not None
            self._file.seek(offset)
            parts.append(np.frombuffer(self._file.read(size), np.int64).reshape(-1, 2))
        questions, answers = np.concatenate(parts).T
        rows = keys.find(shard_keys, answers)
        self._latest = shard, np.unique((questions * len(shard_keys) + rows)[rows >= 0])
        return self._latest[1]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _spill(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            for shard, parts in self._held.items():
                self._spilled[shard].append(
                    (self._file.tell(), self._file.write(np.concatenate(parts).tobytes()))
                )
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"Cannot keep the known answers in {tempfile.gettempdir()}: {error.strerror}. Free some "
                "space there, or set TMPDIR."
            ) from error
        self._held.clear()
        self._count = 0

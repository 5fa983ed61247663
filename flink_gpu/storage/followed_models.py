"""The version of a model's folder that a running job scores with."""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from flink_gpu.errors import StorageError, UsageError
from flink_gpu.runtime import counters
from flink_gpu.storage.paths import AnyPath

Predictor = Callable[..., Any]
# A job that trains the model may have been started together with this one.
_FIRST_VERSION_SECONDS = 30

logger = logging.getLogger("flink_gpu")


class FollowedModel:
    """Scores with what `load` makes of a folder. With `refresh`, it lags by at most so many seconds.

    A predictor may have `advance(folder)`, which takes over a later version at less cost. It returns that
    version, or None where it cannot. With `version_place`, the version is the output at that place.
    """

    def __init__(
        self, folder: AnyPath, load: Callable[[], Predictor], refresh: float | None, version_place: int | None
    ) -> None:
        self._folder, self._load, self._refresh, self._version_place = folder, load, refresh, version_place
        self._lock = nullcontext() if refresh is None else threading.Lock()
        self._looked, self._refused = time.monotonic(), b""
        while (
            refresh is not None
            and time.monotonic() < self._looked + _FIRST_VERSION_SECONDS
            and not self._read()
        ):
            time.sleep(0.2)
        self._manifest, self._version, self._predictor = self._newest()

    def __call__(self, *columns: Any) -> Any:
        with self._lock:
            # Twice in each interval, which leaves time to load a version within it.
            if self._refresh is not None and time.monotonic() >= self._looked + self._refresh / 2:
                self._move_on()
            try:
                results = self._predictor(*columns)
            except StorageError:
                # A large model reads its files as it goes, and a new version has removed them.
                if self._refresh is None or not self._move_on():
                    raise
                results = self._predictor(*columns)
            version = self._version
        counters.gauge("modelVersion", version)
        if (place := self._version_place) is None:
            return results
        listed = results if isinstance(results, tuple) else (results,)
        return *listed[:place], np.full(len(columns[0]), version), *listed[place:]

    def _move_on(self) -> bool:
        self._looked = time.monotonic()
        if (manifest := self._read()) in (b"", self._manifest, self._refused):
            return False
        try:
            if version := getattr(self._predictor, "advance", lambda _: None)(self._folder):
                self._manifest, self._version = manifest, version
            else:
                self._manifest, self._version, self._predictor = self._newest()
        except (StorageError, UsageError) as failure:
            # A folder that is being copied may be whole at the next look.
            self._refused = manifest if isinstance(failure, UsageError) else b""
            logger.warning(
                "flink-gpu: version %d of %s stays in use: %s", self._version, self._folder, failure
            )
            return False
        return True

    def _newest(self) -> tuple[bytes, int, Predictor]:
        """It loads again if the folder has changed meanwhile, unless the predictor knows its `version`."""
        while True:
            manifest, predictor = self._read(), self._load()
            if (version := getattr(predictor, "version", None)) or self._read() == manifest:
                return manifest, version or json.loads(manifest).get("revision", 1), predictor

    def _read(self) -> bytes:
        with suppress(OSError, StorageError):
            return (self._folder / "model.json").read_bytes()
        return b""

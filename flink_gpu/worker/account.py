"""A worker's part in its card's memory account. The supervisor keeps the account, in `cards.py`."""

from __future__ import annotations

import gc
import threading
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Any

from flink_gpu.runtime import memory
from flink_gpu.runtime.devices import CPU, Device
from flink_gpu.runtime.discovery import host_memory
from flink_gpu.runtime.options import Options
from flink_gpu.storage.cache import BlockCache, File
from flink_gpu.worker import instances
from flink_gpu.worker.protocol import Channel, Header

# Of the memory that a worker may use. Training's needs are not known, so its input must leave it room.
_KEPT_FOR_TRAINING, _FREE_WHILE_TRAINING = 1 / 8, 1 / 4


class Account:
    """Decides how much the cache may hold, and what gives way when memory runs out."""

    def __init__(self, supervisor: Channel, cache: BlockCache) -> None:
        self._supervisor, self._cache = supervisor, cache
        self._device = CPU
        self._allowed = self._card_budget = 0
        self._is_training = False
        self._numbers = count()
        self._answers: dict[int, Future[Any]] = {}
        cache.device.claim = self._claim
        threading.Thread(target=self._listen, daemon=True).start()

    def apply_limits(self, device: Device, options: Options) -> None:
        """A worker's limits are those of its latest session."""
        self._device, self._is_training = device, False
        host_limit, device_limit = options["gpu.cache.host-limit"], options["gpu.cache.device-limit"]
        self._cache.host.set_budget(host_memory() // 8 if host_limit is None else host_limit)
        if device.is_accelerator:
            self._allowed = memory.apply_limit(device, options["gpu.memory.limit"])
            self._card_budget = memory.total_bytes(device) // 2 if device_limit is None else device_limit
            own_share = self._allowed // 2 if device_limit is None else self._allowed
            self._cache.device.set_budget(min(self._card_budget, own_share))

    def give_way(self, device: Device) -> bool:
        """Free some of `device`: unused models, then cached blocks, then other workers'. False if none."""
        tier = self._cache.device if device.is_accelerator else self._cache.host
        has_freed = instances.forget_unused(device)
        if not has_freed and (has_freed := tier.shrink(tier.used // 2)):
            tier.budget = tier.used  # The next block would only take the room again.
        if has_freed:
            self._release()
        return has_freed or (device.is_accelerator and self._ask("reclaim", everything=False))

    def clear_card(self, spared: Collection[str] = ()) -> bool:
        """Free all that the card's workers can spare, but for a little of the `spared` generations."""
        if not self._device.is_accelerator:
            return False
        self._is_training, tier = True, self._cache.device
        kept = min(tier.bytes_of(spared), int(_KEPT_FOR_TRAINING * self._allowed))
        has_freed = tier.shrink(kept, spared) | instances.forget_unused(self._device)
        if has_freed:
            self._release()
        return self._ask("reclaim", everything=True) or has_freed

    def forget(self, gone: Collection[File]) -> None:
        """Drop the blocks that have been deleted, and the models of jobs that have ended."""
        has_freed = bool(gone) and self._cache.forget(gone)
        if instances.forget_ended_jobs() or (has_freed and self._device.is_accelerator):
            self._release()

    def _claim(self, wanted: int) -> int:
        if self._is_training:
            room = memory.room(self._device) - int(_FREE_WHILE_TRAINING * self._allowed)
            wanted = min(wanted, self._cache.device.used + max(room, 0))
        return self._ask("claim", wanted=wanted, budget=self._card_budget)

    def _release(self) -> None:
        gc.collect()  # Models are often in reference cycles.
        with suppress(RuntimeError):  # A broken context fails the session that broke it.
            release_unused(self._device)
        self._supervisor.send({"type": "cached", "bytes": self._cache.device.used})

    def _ask(self, question: str, **details: Any) -> Any:
        number = next(self._numbers)
        answer = self._answers[number] = Future()
        self._supervisor.send({"type": question, "number": number, **details})
        return answer.result()

    def _listen(self) -> None:
        with suppress(EOFError):
            while True:
                message = self._supervisor.receive()[0]
                if message["type"] == "answer":
                    self._answers.pop(message["number"]).set_result(message["value"])
                else:
                    self._shrink(message)

    def _shrink(self, request: Header) -> None:
        has_freed = self._cache.device.shrink(request["bytes"])
        if request["is_urgent"]:
            has_freed |= instances.forget_unused(self._device)
            if request["bytes"]:
                self._cache.device.budget = min(self._cache.device.budget, request["bytes"])
        self._release()
        self._supervisor.send({"type": "answer", "number": request["number"], "value": has_freed})


def release_unused(device: Device, *, with_scratch: bool = False) -> None:
    if device.kind == "cuda":
        from flink_gpu.distributed import torch_internals

        torch_internals.release_unused(with_scratch=with_scratch)

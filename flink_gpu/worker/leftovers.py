"""Keeping what one job leaves in a worker from the next: torch's switches, and memory."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import wrapt

from flink_gpu.runtime.devices import Device
from flink_gpu.worker import instances, user_code
from flink_gpu.worker.account import release_unused


class Leftovers:
    """Puts the worker back as it was whenever its last session ends.

    Switches cannot be put back under a running session, so `report(True)` asks the supervisor to send no
    other job here until `report(False)`.
    """

    def __init__(self, report: Callable[[bool], None]) -> None:
        self._report = report
        self._lock = threading.RLock()
        self._sessions = 0
        self._original: dict[str, Any] | None = None
        self._latest: dict[str, Any] | None = None
        self._modules = set(sys.modules)
        self._is_changed = self._is_spoilt = False
        wrapt.register_post_import_hook(self._remember_original, "torch")

    def begin_session(self) -> None:
        with self._lock:
            self._sessions += 1

    def inspect(self) -> None:
        """Notice what the user's code has set since the last call."""
        with self._lock:
            modules, self._modules = self._modules, set(sys.modules)
            if self._original is None:
                return
            from flink_gpu.runtime import torch_flags

            before, self._latest = self._latest, torch_flags.read()
            if self._latest != before:
                # A module that sets a switch as it is imported would not do so again for its next job.
                self._is_spoilt |= any(map(user_code.is_users, self._modules - modules))
                if not self._is_changed:
                    self._is_changed = True
                    self._report(True)

    def spoil(self) -> None:
        """Have the worker replaced after this session."""
        self._is_spoilt = True

    def end_session(self, device: Device) -> bool:
        """Clean up, and say whether the worker can serve another job."""
        with self._lock:
            self._sessions -= 1
            self.inspect()
            if self._original is not None:
                self._restore_flags()
            try:
                # A failed kernel leaves the CUDA context unusable for good.
                device.synchronize()
                # A kept model may hold a CUDA graph, which points into the libraries' scratch space.
                release_unused(device, with_scratch=not (self._sessions or instances.keeps_any()))
            except RuntimeError:
                return False
            rendezvous = sys.modules.get("flink_gpu.distributed.rendezvous")
            return not (self._is_spoilt or (rendezvous and rendezvous.outlives_its_gang()))

    def _remember_original(self, _torch: object) -> None:
        from flink_gpu.runtime import torch_flags

        self._original = self._latest = torch_flags.read()

    def _restore_flags(self) -> None:
        from flink_gpu.runtime import torch_flags

        torch_flags.reset_thread()
        if self._is_changed and not self._sessions and self._original is not None:
            self._is_spoilt |= not torch_flags.restore(self._original)
            # A constructor may have set them, and must then run again.
            instances.forget_unused()
            self._latest, self._is_changed = self._original, False
            self._report(False)

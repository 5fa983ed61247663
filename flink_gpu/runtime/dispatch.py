"""Choosing a device. The choice is a value that carries its reason."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from flink_gpu.errors import DeviceError
from flink_gpu.runtime.devices import CPU, Device
from flink_gpu.runtime.discovery import DeviceInfo


@dataclass(frozen=True)
class Decision:
    device: Device
    reason: str
    is_fallback: bool = False


def choose_device(
    request: str,
    find_gpus: Callable[[], Sequence[DeviceInfo]],
    *,
    needs_cupy: bool = False,
    stay_on_cpu: str | None = None,
    subtask: int = 0,
    load: Mapping[str, int] | None = None,
) -> Decision:
    """Decide where a subtask computes.

    `stay_on_cpu` is a reason not to use a GPU under `auto`. Among usable GPUs the one with the least
    `load` wins, and then the subtask's own, so that it finds its cached blocks again.
    """
    if request == "cpu":
        return Decision(CPU, "the CPU was requested")
    if request == "auto" and stay_on_cpu:
        return Decision(CPU, stay_on_cpu)

    gpus = find_gpus()
    usable = usable_gpus(request, gpus, needs_cupy=needs_cupy)
    if usable:
        start = subtask % len(usable)
        chosen = min(usable[start:] + usable[:start], key=lambda gpu: (load or {}).get(gpu.name, 0))
        return Decision(Device.parse(chosen.name), f"{chosen.description} is usable")

    reasons = [f"{gpu.name}: {gpu.problem or gpu.cupy_problem}" for gpu in _named(request, gpus)]
    reasons = [reason.removeprefix("cuda: ") for reason in reasons]
    reason = "; ".join(reasons) or f"the GPUs here are {', '.join(gpu.name for gpu in gpus)}"
    if request == "auto":
        return Decision(CPU, reason, is_fallback=True)
    raise DeviceError(f"Device {request!r} is not available: {reason}. Use device='auto' to allow the CPU.")


def usable_gpus(request: str, gpus: Sequence[DeviceInfo], *, needs_cupy: bool = False) -> list[DeviceInfo]:
    return [gpu for gpu in _named(request, gpus) if gpu.usable and not (needs_cupy and gpu.cupy_problem)]


def _named(request: str, gpus: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    _, _, index = request.partition(":")
    return [gpu for gpu in gpus if not index or gpu.name.partition(":")[2] in (index, "")]

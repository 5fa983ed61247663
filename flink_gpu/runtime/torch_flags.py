"""torch's switches, which hold for a whole process or thread and so outlive the code that sets them."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

Flags = dict[str, Any]
_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(path: str) -> _Switch:
    owner, _, name = path.rpartition(".")
    holder = operator.attrgetter(owner)(torch)
    return partial(getattr, holder, name), partial(setattr, holder, name)


def _deterministic() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


_cuda = torch.backends.cuda
# In the order of setting: the older precision switches overwrite the newer, and a parent its children.
_SWITCHES: dict[str, _Switch] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "deterministic": (_deterministic, lambda on: torch.use_deterministic_algorithms(on[0], warn_only=on[1])),
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{
        f"{name} attention": (getattr(_cuda, f"{name}_sdp_enabled"), getattr(_cuda, f"enable_{name}_sdp"))
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{
        path: _attribute(f"backends.{path}")
        for path in (
            *("cudnn.allow_tf32", "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic"),
            *("mkldnn.enabled", "mkldnn.deterministic"),
            *(f"cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
            "cuda.matmul.allow_fp16_accumulation",
            *("fp32_precision", "cudnn.fp32_precision", "mkldnn.fp32_precision"),
            *(f"{part}.fp32_precision" for part in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")),
            *(f"mkldnn.{part}.fp32_precision" for part in ("matmul", "conv", "rnn")),
        )
    },
}


def read() -> Flags:
    """The process's switches. One that torch refuses to read, after a mix of old and new ones, is None."""
    flags: Flags = dict.fromkeys(_SWITCHES)
    for name, (get, _) in _SWITCHES.items():
        with suppress(RuntimeError):
            flags[name] = get()
    return flags


def restore(flags: Flags) -> bool:
    """Set the switches back, and say whether they all are."""
    with warnings.catch_warnings(action="ignore"):
        for name, (_, put) in _SWITCHES.items():
            # Setting determinism imports torch's compiler, which takes seconds.
            if name != "deterministic" or _deterministic() != flags[name]:
                put(flags[name])
    return read() == flags


def reset_thread() -> None:
    """Give this thread the switches that a new one has."""
    torch.set_grad_enabled(True)
    torch.set_flush_denormal(False)
    torch.set_autocast_enabled("cpu", False)
    torch.set_autocast_enabled("cuda", False)
    if torch.get_default_device().type != "cpu":
        torch.set_default_device(None)

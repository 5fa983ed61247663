"""Deciding, once for each GPU, whether a Triton kernel may stand in for its reference."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch

from flink_gpu.runtime import memory


def works(name: str, device: torch.device, agrees: Callable[[torch.device], bool]) -> bool:
    """Try a tensor-core kernel on a sample, and log why if it is not to be used."""
    try:
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            reason = "the card has no TF32 tensor cores"
        elif agrees(device):
            return True
        else:
            reason = "it disagreed with the reference on a sample"
    except Exception as error:  # Triton may be missing, or lack a C compiler or support for the card.
        if memory.is_out_of_memory(error):
            raise
        reason = f"{type(error).__name__}: {error}"
    logging.getLogger(__name__).warning("%s uses torch on %s, not the fused kernel: %s", name, device, reason)
    return False

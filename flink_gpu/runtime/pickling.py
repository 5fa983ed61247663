"""Pickling the user's functions and values, to send them between the client and the workers."""

from __future__ import annotations

import hmac
import importlib
import io
import pickle
import secrets
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import cloudpickle

from flink_gpu.errors import StorageError

_SIGNATURE_BYTES = 32


class _Pickler(cloudpickle.CloudPickler):
    def __init__(self, file: io.BytesIO, stays_inside: Callable[[pickle.PickleBuffer], bool] | None) -> None:
        super().__init__(file, buffer_callback=stays_inside)
        self._has_parts = stays_inside is not None

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle only knows plain modules, and `torch.backends` and its children are of other classes.
        is_special = isinstance(value, ModuleType) and type(value) is not ModuleType
        if is_special and sys.modules.get(name := value.__name__) is value:
            return importlib.import_module, (name,)
        if self._has_parts and _is_plain_tensor(value):
            octets = value.view(-1).view(sys.modules["torch"].uint8).numpy()
            return _tensor, (octets, value.dtype, tuple(value.shape))
        return super().reducer_override(value)


def dumps(value: object, stays_inside: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """`stays_inside` is asked of each array's memory, and takes those that the pickle is to leave out."""
    buffer = io.BytesIO()
    _Pickler(buffer, stays_inside).dump(value)
    return buffer.getvalue()


def _is_plain_tensor(value: Any) -> bool:
    """Whether its bytes, type and shape are all there is to it. torch would copy them into the pickle."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or value.layout != torch.strided:
        return False
    extras = vars(value), value.requires_grad, value.is_quantized, value.is_nested, value.is_conj()
    if any(extras) or value.is_neg() or not value.is_cpu:
        return False
    return value.numel() > 1 and value.is_contiguous()


def _tensor(octets: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.from_numpy(octets).view(dtype).view(shape).clone()


def new_key() -> str:
    return secrets.token_hex(32)


def signed(pickled: bytes, key: str, name: str) -> bytes:
    """A pickle for the file `name` in a folder that others may write to. The key travels in the job."""
    return _signature(pickled, key, name) + pickled


def load_signed(contents: Any, key: str, name: str) -> Any:
    """Unpickling runs code, so only what `signed` made with this key for this file is loaded."""
    view = memoryview(contents).cast("B")
    signature, pickled = view[:_SIGNATURE_BYTES], view[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, _signature(pickled, key, name)):
        raise StorageError(
            f"The file {name!r} in the persist folder was not written by this job, so it is not loaded. "
            "Check who can write to gpu.persist.dir."
        )
    return pickle.loads(pickled)


def _signature(pickled: bytes | memoryview, key: str, name: str) -> bytes:
    return hmac.digest(f"{key}/{name}".encode(), pickled, "sha256")

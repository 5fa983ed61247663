"""Pickling the user's functions and values, to send them between the client and the workers."""

from __future__ import annotations

import importlib
import io
import sys
from types import ModuleType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle only knows plain modules, and `torch.backends` and its children are of other classes.
        is_special = isinstance(value, ModuleType) and type(value) is not ModuleType
        if is_special and sys.modules.get(name := value.__name__) is value:
            return importlib.import_module, (name,)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()

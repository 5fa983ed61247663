"""A package's public names, each of which loads on first use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flink_gpu.runtime.interrupts import import_whole


def lazy_names(
    package: str, names_by_module: Mapping[str, Sequence[str]], submodules: Sequence[str] = ()
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """Its `__all__`, `__getattr__` and `__dir__`. The modules are named from `flink_gpu` on."""
    module_of = {name: module for module, names in names_by_module.items() for name in names}
    public = sorted([*submodules, *module_of])

    def load(name: str) -> Any:
        if name in submodules:
            return import_whole(f"{package}.{name}")
        if name in module_of:
            return getattr(import_whole(f"flink_gpu.{module_of[name]}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return public, load, public.copy

"""The algorithms that are called by name: every module here. `make declarations` tells the jar of them."""

import pkgutil
from importlib import import_module

from flink_gpu.worker.serving.declaring import ALGORITHMS

__all__ = ["ALGORITHMS"]

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)

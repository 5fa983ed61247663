"""The thread pools of the BLAS and OpenMP libraries that this process has loaded."""

from __future__ import annotations

import sys
from functools import lru_cache

from threadpoolctl import ThreadpoolController


def thread_pools(api: str) -> ThreadpoolController:
    """`api` is `"blas"` or `"openmp"`."""
    return _loaded(len(sys.modules)).select(user_api=api)


@lru_cache(maxsize=1)
def _loaded(_modules: int) -> ThreadpoolController:
    """Finding them takes milliseconds, and only an import adds one."""
    return ThreadpoolController()

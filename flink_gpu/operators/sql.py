"""Preparing a Python program's environment for the SQL functions, models and connector."""

from __future__ import annotations

from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.pyflink_internals import java_of

MODULE = "gpu"
# Read by `sql/calls/Plans.java`.
_WORKER_NEEDS = "$internal.flink-gpu.worker"


def load_module(bridge: Bridge) -> None:
    """Add the module and the catalog `gpu` unless they are there, and let SQL share this program's workers.

    They get the import path as it is now, so call this again after changing `sys.path`.
    """
    t_env = bridge.t_env
    t_env.get_config().set(_WORKER_NEEDS, bridge.client_needs_json())
    bridge.java.addCatalog()
    if all(entry.name() != MODULE for entry in t_env.list_full_modules()):
        # Unlike a statement, this does not start the SQL parser.
        java_of(t_env).loadModule(MODULE, bridge.jvm.sql.GpuModule())
        # Before Flink's own functions, so that its ML_PREDICT takes DOUBLE values for FLOAT inputs.
        t_env.use_modules(MODULE, *(name for name in t_env.list_modules() if name != MODULE))

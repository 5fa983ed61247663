"""`udf`: a batch function as a scalar in any SQL expression."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pyflink.table import StreamTableEnvironment, TableEnvironment
from pyflink.table.types import DataType
from pyflink.table.udf import UserDefinedScalarFunctionWrapper

from flink_gpu.errors import SetupError, UsageError
from flink_gpu.operators.bridge import Bridge, client_needs, java_spec
from flink_gpu.operators.failures import mark, translate_everywhere
from flink_gpu.operators.flow import Placement
from flink_gpu.operators.gateway import start_jvm
from flink_gpu.operators.mapping import function_stage, name_of, output_type, with_batching
from flink_gpu.operators.pyflink_internals import JavaBackedFunction, java_of
from flink_gpu.runtime.blobs import Blob
from flink_gpu.runtime.types import Schema
from flink_gpu.worker import plan
from flink_gpu.worker.functions import is_generator
from flink_gpu.worker.plan import Stage


def udf(
    result_type: str | DataType,
    *,
    input_types: Sequence[str | DataType] | None = None,
    constants: dict[str, Any] | None = None,
    library: str | None = None,
    device: str | None = None,
    isolated: bool = False,
    keep: bool = False,
    deterministic: bool = True,
    batch_size: int | None = None,
    on_error: str = "raise",
    uid: str | None = None,
) -> Callable[[Callable[..., Any]], UserDefinedScalarFunctionWrapper]:
    """Make a SQL scalar function of a function that `map_batches` would take, with the same arguments.

    Beside columns, a numeric literal arrives as an array of length one, which broadcasts against them.

    Args:
        input_types: SQL types to convert the arguments to. Unset, each arrives in its own type.
        deterministic: False keeps Flink from computing a repeated call once, or one call twice.
    """
    if callable(result_type):
        raise UsageError('udf needs the type of the result, as in @gpu.udf("ARRAY<FLOAT>").')
    placement = Placement(device, isolated)
    result = output_type(result_type)
    declared = {str(position): output_type(type_) for position, type_ in enumerate(input_types or ())}

    def decorate(fn: Callable[..., Any]) -> UserDefinedScalarFunctionWrapper:
        if is_generator(fn):
            raise UsageError(f"{name_of(fn)} is a generator, and a udf returns one value for each row.")
        stage = function_stage(fn, "map", (), {"result": result.text}, constants, library, keep)
        return _Udf(with_batching(stage, batch_size, on_error, None, uid), declared, placement, deterministic)

    return decorate


class _Udf(JavaBackedFunction):
    def __init__(self, stage: Stage, declared: Schema, placement: Placement, deterministic: bool) -> None:
        result = stage.outputs["result"].text
        super().__init__(refuse_pandas_route, None, result, "pandas", bool(deterministic), stage.name)
        self._stage, self._declared, self._placement = stage, declared, placement

    def java_function(self) -> Any:
        jvm = start_jvm()
        translate_everywhere()
        # PyFlink does not say for which environment it asks, and that one's jobs must be routed.
        for candidate in gc.get_referrers(TableEnvironment, StreamTableEnvironment):
            if isinstance(candidate, TableEnvironment) and java_of(candidate) is not None:
                Bridge.of(candidate)
        stage, blobs = self._stage, list[Blob]()
        template = {
            "uid": stage.uid,
            "source": plan.ring(self._declared),
            "stages": [stage.to_json(blobs)],
            "sink": plan.ring(stage.outputs),
            "worker": client_needs(is_embedded=True) | self._placement.needs([stage]),
        }
        spec = java_spec(template, blobs, jvm.org.apache.flink.configuration.Configuration())
        return jvm.org.flinkgpu.sql.functions.GpuScalarFunction(spec, self._deterministic)


def refuse_pandas_route(advice: str) -> NoReturn:
    """What PyFlink runs where the operator was not replaced. Its route would change values."""
    problem = "A GPU function was left to PyFlink's operator, which would change its values."
    raise RuntimeError(mark(SetupError(f"{problem} {advice}")))

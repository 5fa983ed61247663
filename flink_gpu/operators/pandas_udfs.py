"""PyFlink's own pandas UDFs as a worker's stage. The Java side is `routing/PandasUdfs.java`.

This runs in a worker, but lies here since it needs PyFlink: the conversions to and from pandas are
PyFlink's own, so that a function gets and gives the values that it does there.
"""

from __future__ import annotations

import base64
import json
import os
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pytz
from pyflink.fn_execution.utils import operation_utils
from pyflink.metrics import MetricGroup
from pyflink.table.types import LocalZonedTimestampType, RowType
from pyflink.table.udf import DelegatingScalarFunction, FunctionContext
from pyflink.table.utils import arrow_to_pandas, pandas_to_arrow

from flink_gpu.operators.pyflink_internals import literal_value
from flink_gpu.runtime.types import SqlType, parse_type

Evaluation = Callable[[Sequence[Any]], Any]


class PandasUdf:
    """`expression` is a tree of calls, columns and literals. It names the pickled `functions`."""

    def __init__(
        self,
        expression: Mapping[str, Any],
        result: str,
        zone: str,
        parameters: Mapping[str, str],
        **functions: bytes,
    ) -> None:
        # A module that makes an environment as it is imported must not start a JVM here.
        os.environ["PYFLINK_GATEWAY_DISABLED"] = "true"
        self._result, self._zone = parse_type(result), zone
        self._columns: list[tuple[str, SqlType]] = []
        self._udfs: list[Any] = []
        self._metrics: dict[str, Callable[[], float]] = {}
        self._evaluate = self._compile(expression, functions)
        for udf in self._udfs:
            udf.open(FunctionContext(_MetricGroup(self._metrics, []), dict(parameters)))

    def __call__(self, *arrays: pa.Array) -> pa.Array:
        given = zip(arrays, self._columns, strict=False)  # Without a column, one array only counts the rows.
        series = [self._to_pandas(array, *column) for array, column in given]
        result, type_ = self._evaluate(series), self._result
        if type_.is_vector and (vectors := _plain_vectors(result, type_)) is not None:
            return vectors
        schema = pa.schema([("result", _as_in_pyflink(type_))])
        return pandas_to_arrow(schema, self._zone_for(type_), [_kind(type_)], [result]).column(0)

    def metrics(self) -> dict[str, float]:
        return {path: int(read()) for path, read in list(self._metrics.items())}

    def close(self) -> None:
        for udf in self._udfs:
            udf.close()

    def _to_pandas(self, array: pa.Array, name: str, type_: SqlType) -> Any:
        own = pa.concat_arrays([array]).cast(_as_in_pyflink(type_))
        return arrow_to_pandas(self._zone_for(type_), [_kind(type_)], [pa.record_batch([own], [name])])[0]

    def _zone_for(self, type_: SqlType) -> Any:
        return pytz.timezone(self._zone) if isinstance(_kind(type_), LocalZonedTimestampType) else None

    def _compile(self, expression: Mapping[str, Any], functions: Mapping[str, bytes]) -> Evaluation:
        if "literal" in expression:
            value = literal_value(base64.b64decode(expression["literal"]))
            return lambda _: value
        if "column" in expression:
            self._columns.append((expression["name"], parse_type(expression["type"])))
            return lambda series: series[expression["column"]]
        udf = pickle.loads(functions[expression["function"]])
        self._udfs.append(udf)
        call = udf.eval
        if isinstance(udf, DelegatingScalarFunction):
            call = partial(operation_utils.check_pandas_udf_result, udf.func)
        arguments = [self._compile(argument, functions) for argument in expression["arguments"]]
        if expression["takes_row"] and all("column" in argument for argument in expression["arguments"]):
            as_frame = operation_utils.wrap_input_series_as_dataframe
            return lambda series: call(as_frame(*(argument(series) for argument in arguments)))
        return lambda series: call(*(argument(series) for argument in arguments))


def _plain_vectors(result: Any, type_: SqlType) -> pa.Array | None:
    """PyFlink's conversion tests each element, to make NULL of NaN. Without any, copying gives the same."""
    if not isinstance(result, pd.Series):
        return None
    try:
        vectors = pa.array(result.to_numpy(), type_.arrow, from_pandas=False)
    except (pa.ArrowException, OverflowError):
        return None
    elements = vectors.values.to_numpy(zero_copy_only=False)
    return None if elements.dtype.kind == "f" and np.isnan(elements.min(initial=0)) else vectors


def _kind(type_: SqlType) -> Any:
    """PyFlink's conversions only tell these two kinds of type from the rest."""
    if pa.types.is_struct(type_.arrow):
        return RowType()
    return LocalZonedTimestampType() if getattr(type_.arrow, "tz", None) else None


def _as_in_pyflink(type_: SqlType) -> pa.DataType:
    """There, an instant has no zone, and a timestamp without a fraction counts seconds."""
    arrow, children = type_.arrow, list(map(_as_in_pyflink, type_.children))
    if pa.types.is_timestamp(arrow):
        return pa.timestamp("s" if re.match(r"TIMESTAMP\w*\(0\)", type_.text) else arrow.unit)
    if pa.types.is_struct(arrow):
        return pa.struct(zip((field.name for field in arrow), children, strict=True))
    return (pa.map_ if pa.types.is_map(arrow) else pa.list_)(*children) if children else arrow


class _Count:
    """A counter, a meter's events or a distribution's sum."""

    def __init__(self) -> None:
        self._count = 0

    def inc(self, n: int = 1) -> None:
        self._count += n

    def dec(self, n: int = 1) -> None:
        self._count -= n

    def get_count(self) -> int:
        return self._count

    mark_event = update = inc
    __call__ = get_count


class _MetricGroup(MetricGroup):
    """Its metrics are read with the session's counters, and Flink shows each as a gauge."""

    def __init__(self, metrics: dict[str, Any], path: list[Any]) -> None:
        self._metrics, self._path = metrics, path

    def add_group(self, name: str, extra: str | None = None) -> _MetricGroup:
        return _MetricGroup(self._metrics, [*self._path, name if extra is None else [name, extra]])

    def gauge(self, name: str, obj: Callable[[], float]) -> None:
        self._metrics[json.dumps([*self._path, name])] = obj

    def counter(self, name: str) -> Any:
        return self._metrics.setdefault(json.dumps([*self._path, name]), _Count())

    def meter(self, name: str, time_span_in_seconds: int = 60) -> Any:
        return self.counter(name)

    def distribution(self, name: str) -> Any:
        return self.counter(name)

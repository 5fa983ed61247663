"""Every name that PyFlink keeps private and this package uses. `pyproject.toml` bounds PyFlink's version."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from pyflink.datastream import DataStream, KeyedStream
from pyflink.table import Table, TableEnvironment, types
from pyflink.table.udf import UserDefinedScalarFunctionWrapper

WORKER_MODE_VARIABLE = "_python_worker_execution_mode"


def java_of(wrapper: TableEnvironment | Table | DataStream) -> Any:
    """The Java object behind it. None for an environment that is still being made."""
    if isinstance(wrapper, DataStream):
        return (wrapper._values() if isinstance(wrapper, KeyedStream) else wrapper)._j_data_stream
    return wrapper._j_table if isinstance(wrapper, Table) else getattr(wrapper, "_j_tenv", None)


def environment_of(table: Table) -> TableEnvironment:
    return table._t_env


def settle_jars(t_env: TableEnvironment) -> None:
    """What PyFlink does before each job: load the jars that the settings name."""
    t_env._before_execute()


def type_text(declared: types.DataType) -> str:
    return types._to_java_data_type(declared).getLogicalType().asSerializableString()


def literal_value(encoded: bytes) -> Any:
    from pyflink.fn_execution.utils import operation_utils  # It loads Beam, which takes half a second.

    return operation_utils._parse_constant_value(encoded)[1]


class LazyTable(Table):
    """A Table whose Java side is made by `plan` when something first needs it."""

    def __init__(self, t_env: TableEnvironment) -> None:
        self._t_env = t_env

    @cached_property
    def _j_table(self) -> Any:
        return self.plan()


class LazyStream(DataStream):
    """Likewise."""

    @cached_property
    def _j_data_stream(self) -> Any:
        return self.plan()

    @property
    def is_planned(self) -> bool:
        return "_j_data_stream" in vars(self)


class JavaBackedFunction(UserDefinedScalarFunctionWrapper):
    """What PyFlink takes for a scalar function, while Flink gets what `java_function` returns."""

    def _java_user_defined_function(self) -> Any:
        return self.java_function()

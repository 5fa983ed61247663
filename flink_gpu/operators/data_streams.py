"""PyFlink DataStreams as the input of the lazy calls."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from pyflink.common import Types
from pyflink.datastream import DataStream, StreamExecutionEnvironment
from pyflink.table import EnvironmentSettings, StreamTableEnvironment

from flink_gpu.errors import UsageError
from flink_gpu.operators.bridge import Bridge, parse_columns
from flink_gpu.operators.environment import udfs_in_processes
from flink_gpu.operators.failures import flink_failures
from flink_gpu.operators.java import jar_path
from flink_gpu.operators.pyflink_internals import java_of

TIMESTAMP = "$timestamp"
"""The column that carries each record's timestamp, as in Java's `StreamColumns`."""


class StreamColumns:
    """A DataStream's records as columns."""

    def __init__(self, stream: DataStream) -> None:
        records = java_of(stream)
        if records.getType().equals(Types.PICKLED_BYTE_ARRAY().get_java_type_info()):
            raise UsageError(
                "The DataStream holds pickled objects, which have no columns. Declare its type, as in "
                "output_type=Types.ROW_NAMED(['id', 'vector'], [Types.LONG(), Types.LIST(Types.FLOAT())])."
            )
        self.bridge = _bridge_for(records.getExecutionEnvironment())
        with flink_failures("Reading the DataStream's type"):
            self.java = self.bridge.java.columnsOf(records)
            self.schema = parse_columns(self.java.columnsJson())

    @staticmethod
    def of(stream: DataStream) -> StreamColumns:
        if "_flink_gpu_columns" not in stream.__dict__:
            stream.__dict__["_flink_gpu_columns"] = StreamColumns(stream)
        return stream.__dict__["_flink_gpu_columns"]


@lru_cache(maxsize=8)
def _bridge_for(java_environment: Any) -> Bridge:
    """A bridge whose table environment only serves to read this environment's settings and types."""
    with udfs_in_processes():
        env = StreamExecutionEnvironment(java_environment)
        bridge = Bridge(StreamTableEnvironment.create(env, EnvironmentSettings.in_streaming_mode()))
    env.add_jars(jar_path().as_uri())
    return bridge

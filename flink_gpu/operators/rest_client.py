"""Asking a JobManager's REST endpoint through Flink's own client, which knows its TLS options."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from pyflink.util.java_utils import add_jars_to_context_class_loader

from flink_gpu.operators.failures import translate_everywhere
from flink_gpu.operators.gateway import start_jvm
from flink_gpu.operators.java import jar_path


@contextmanager
def rest_client(options: Mapping[str, str]) -> Iterator[Any]:
    """The Java `RestCluster` that Flink's options describe. What it cannot ask is a `SetupError`."""
    jvm = start_jvm()
    translate_everywhere()
    add_jars_to_context_class_loader([jar_path().as_uri()])
    connection = jvm.org.apache.flink.configuration.Configuration.fromMap(dict(options))
    with closing(jvm.org.flinkgpu.jobs.RestCluster(connection)) as client:
        yield client

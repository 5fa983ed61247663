"""Making a table environment, or preparing the user's own."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from pyflink.common import Configuration
from pyflink.datastream import StreamExecutionEnvironment
from pyflink.table import EnvironmentSettings, StreamTableEnvironment, TableEnvironment

from flink_gpu.checks import check_count
from flink_gpu.errors import UsageError
from flink_gpu.operators.bridge import Bridge, client_needs
from flink_gpu.operators.flink_config import read_options
from flink_gpu.operators.gateway import drop_spare_class_loader, is_launched_here, start_jvm, variables
from flink_gpu.operators.java import python_jars
from flink_gpu.operators.pyflink_internals import WORKER_MODE_VARIABLE
from flink_gpu.operators.rest_client import rest_client
from flink_gpu.operators.sql import load_module
from flink_gpu.runtime.options import Options

_LOOPBACK = "127.0.0.1"
_EMBEDDED = {
    "rest.bind-address": _LOOPBACK,
    "jobmanager.bind-host": _LOOPBACK,
    "taskmanager.bind-host": _LOOPBACK,
    "taskmanager.host": _LOOPBACK,
    "python.executable": sys.executable,
}
# These are read from the job's configuration, but describe the cluster.
_FROM_THE_CLUSTER = ("python.executable", "gpu.persist.dir", "jobmanager.scheduler")
# A config.yaml may be that of a running cluster, whose ports, slots and leader are its own.
_OF_ANOTHER_CLUSTER = re.compile(
    r"execution\.target|high-availability.*|taskmanager\.numberOfTaskSlots|rest\.bind-port"
    r"|(jobmanager|taskmanager|blob)\..*port"
)


def environment(
    parallelism: int | None = None,
    *,
    streaming: bool = False,
    cluster: str | None = None,
    config: Mapping[str, object] | None = None,
) -> StreamTableEnvironment:
    """A table environment with the jar attached: in batch mode, embedded and on loopback by default.

    Args:
        parallelism: Subtasks for each operator. Unset, Flink's `parallelism.default`.
        streaming: Use streaming mode.
        cluster: `host:port` of a session cluster's REST endpoint, to run there; `https://host:port` for TLS.
        config: Any Flink options, those under `gpu.` included.
    """
    given = {
        key: str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in (config or {}).items()
    }
    Options({key: value for key, value in given.items() if key.startswith("gpu.")})
    if parallelism is not None:
        given["parallelism.default"] = str(check_count(parallelism, "parallelism"))
    if streaming:
        # As batch mode does by itself. Otherwise Flink copies each vector between every two operators.
        given.setdefault("pipeline.object-reuse", "true")
    given["execution.runtime-mode"] = "STREAMING" if streaming else "BATCH"
    remote = remote_options(cluster)
    jvm = start_jvm()
    # Under `flink run` this holds the command's target and the file's settings.
    environments = jvm.org.apache.flink.streaming.api.environment.StreamExecutionEnvironment
    inherited = environments.getExecutionEnvironment()
    configuration = jvm.org.apache.flink.configuration.Configuration(inherited.getConfiguration())
    embedded = cluster is None and configuration.getString("execution.target", "local") == "local"
    inherited_options = dict(configuration.toMap())
    for key, value in job_options(inherited_options | _from_file(jvm), remote, given, embedded).items():
        if value != inherited_options.get(key):
            configuration.setString(key, value)
    if embedded and is_launched_here():
        jvm.org.flinkgpu.session.SpareWorker.start(configuration, json.dumps(client_needs(is_embedded=True)))
        jvm.org.flinkgpu.embedded.EmbeddedExecutors.prepare(configuration)
    java = environments(configuration) if remote else environments.getExecutionEnvironment(configuration)

    drop_spare_class_loader()
    builder = EnvironmentSettings.new_instance().with_configuration(
        Configuration(j_configuration=configuration)
    )
    settings = (builder.in_streaming_mode() if streaming else builder.in_batch_mode()).build()
    with udfs_in_processes():
        t_env = StreamTableEnvironment.create(StreamExecutionEnvironment(java), settings)
    if remote:
        # As `flink run -py` does: a cluster has the operators of Python UDFs only if the job brings them.
        for jar in python_jars():
            Bridge.of(t_env).add_jar(jar)
    attach(t_env)
    return t_env


def job_options(
    stored: Mapping[str, Any], remote: Mapping[str, str], given: Mapping[str, str], is_embedded: bool
) -> dict[str, Any]:
    """A client's options: those `given`, before those of where its jobs run, before those `stored`."""
    options = {**stored, **(_EMBEDDED if is_embedded else remote), **given}
    if remote:
        with rest_client({key: str(value) for key, value in options.items()}) as client:
            theirs = client.settings()
        options = {
            key: theirs.getString(key, "") for key in _FROM_THE_CLUSTER if theirs.containsKey(key)
        } | options
    if is_embedded and "rest.bind-port" not in options:
        is_served = str(options.get("gpu.embedded.web-interface")).lower() == "true"
        # Each job that runs at once needs a port.
        first = int(options.get("rest.port", 8081))
        options["rest.bind-port"] = f"{first}-{min(first + 100, 65535)}" if is_served else "0"
    return options


def for_any_cluster(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if not _OF_ANOTHER_CLUSTER.fullmatch(key)}


def attach(t_env: TableEnvironment) -> None:
    """Add the jar and the SQL module to an environment. Only raw SQL needs this."""
    bridge = Bridge.of(t_env)
    bridge.options()
    load_module(bridge)


def udfs_in_processes() -> AbstractContextManager[None]:
    """Otherwise a new environment serves local UDFs from the client, on all network interfaces."""
    return variables({WORKER_MODE_VARIABLE: os.environ.get(WORKER_MODE_VARIABLE, "process")})


def _from_file(jvm: Any) -> dict[str, str]:
    """The settings in FLINK_CONF_DIR, which PyFlink itself only searches for Java's flags."""
    folder = os.environ.get("FLINK_CONF_DIR")
    if not folder or not is_launched_here() or not read_options(Path(folder)):
        return {}
    loaded = jvm.org.apache.flink.configuration.GlobalConfiguration.loadConfiguration(folder)
    return for_any_cluster(loaded.toMap())


def remote_options(cluster: str | None) -> dict[str, str]:
    """The options by which Flink reaches the session cluster at an address, if one is given."""
    if cluster is None:
        return {}
    address = re.fullmatch(r"(https?://)?\[?([^/\[\]]+?)\]?:(\d{1,5})/?", cluster)
    if address is None:
        raise UsageError(f"{cluster!r} is not a cluster's address. Write host:port, such as localhost:8081.")
    return {
        "execution.target": "remote",
        "rest.address": address[2],
        "rest.port": address[3],
        **({"security.ssl.rest.enabled": "true"} if address[1] == "https://" else {}),
        # Flink's 20 tries, 3 s apart, would make a wrong address look like a hang.
        "rest.retry.max-attempts": "5",
        "rest.retry.delay": "1 s",
    }

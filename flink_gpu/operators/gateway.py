"""Starting PyFlink's JVM, and making it the same for all of this program's calls and closed to others'."""

from __future__ import annotations

import logging
import os
import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pyflink.java_gateway import get_gateway
from pyflink.table import TableEnvironment
from pyflink.util.java_utils import create_url_class_loader, get_field, get_field_value, is_instance_of

from flink_gpu.operators.java import jar_path, launch_variables, python_jars
from flink_gpu.operators.pyflink_internals import java_of
from flink_gpu.runtime.interrupts import uninterrupted

_setting_variables = threading.RLock()


def is_launched_here() -> bool:
    """False under `flink run`, whose JVM started this program."""
    return "PYFLINK_GATEWAY_PORT" not in os.environ


def start_jvm() -> Any:
    """The JVM's classes. PyFlink could not take up an interrupted start again."""
    with _setting_variables, uninterrupted():
        return _started_jvm()


def share_class_loader_of(t_env: TableEnvironment) -> None:
    """Have all calls use a class loader that the environment sees too, so that both can be given a jar."""
    with _setting_variables, uninterrupted():
        _require_token()
    needed = get_field_value(java_of(t_env), "resourceManager").getUserClassLoader().getParent()
    loader = ancestor = get_gateway().jvm.Thread.currentThread().getContextClassLoader()
    while ancestor is not None and ancestor != needed:
        ancestor = ancestor.getParent()
    is_extensible = needed is not None and is_instance_of(needed, "java.net.URLClassLoader")
    _share(needed if ancestor is None and is_extensible else loader)


def drop_spare_class_loader() -> None:
    """PyFlink puts each environment's class loader under the last one's, which slows every look-up."""
    thread = get_gateway().jvm.Thread.currentThread()
    loader = thread.getContextClassLoader()
    is_plain = loader.getClass().getName() == "java.net.URLClassLoader"
    if is_plain and (parent := loader.getParent()) is not None:
        is_spare = {Path(unquote(url.getPath())) for url in loader.getURLs()} <= {jar_path(), *python_jars()}
        if is_spare and parent.getResource("org/flinkgpu/GpuException.class") is not None:
            thread.setContextClassLoader(parent)


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    with _setting_variables:
        before = {name: os.environ.get(name) for name in values}
        os.environ.update(values)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


@cache
def _started_jvm() -> Any:
    with variables(launch_variables() if is_launched_here() else {}):
        jvm = get_gateway().jvm
    # py4j would log a second traceback for each Ctrl-C.
    logging.getLogger().addFilter(lambda record: record.msg != "KeyboardInterrupt while sending command.")
    _require_token()
    loader = jvm.Thread.currentThread().getContextClassLoader()
    if not is_instance_of(loader, "java.net.URLClassLoader"):
        _share(create_url_class_loader([jvm.java.net.URL(jar_path().as_uri())], loader))
    return jvm


@cache
def _require_token() -> None:
    """PyFlink starts py4j's server without a token, so any user of the machine could call any Java method."""
    if not is_launched_here():  # The server is `flink run`'s, which may have other clients.
        return
    gateway, token = get_gateway(), secrets.token_hex(32)
    server = gateway.java_gateway_server
    get_field(server.getClass(), "authToken").set(server, token)
    gateway.gateway_parameters.auth_token = token


def _share(loader: Any) -> None:
    """py4j serves each connection on a Java thread, and PyFlink sets the class loader of only one.

    Threads for later connections inherit the server thread's.
    """
    for thread, stack in get_gateway().jvm.Thread.getAllStackTraces().items():
        if len(stack) >= 2 and "py4j.Gateway" in stack[len(stack) - 2].getClassName():
            thread.setContextClassLoader(loader)

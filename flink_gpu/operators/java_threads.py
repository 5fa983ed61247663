"""py4j serves each of its connections on a Java thread, and PyFlink assumes that there is only one.

A second appears as soon as two Python threads call at once: in a sweep, or when a progress display's
thread happens to collect a Java object.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from functools import cache
from typing import Any

from pyflink.java_gateway import get_gateway


@cache
def keep_planner_thread() -> None:
    """Send calls over the connection in use now whenever it is free, and never collect garbage on it.

    Flink's planner keeps state in a thread-local, and fails on any other Java thread.
    """
    client = get_gateway()._gateway_client
    if not client.deque:
        return
    planners = client.deque.pop()
    free, collecting = [planners], threading.local()
    take, give_back, collect = (
        client._get_connection,
        client._give_back_connection,
        client.garbage_collect_object,
    )

    def take_connection() -> Any:
        if not getattr(collecting, "now", False):
            with suppress(IndexError):
                return free.pop()
        return take()

    def collect_elsewhere(target: str) -> None:
        before, collecting.now = getattr(collecting, "now", False), True
        try:
            collect(target)
        finally:
            collecting.now = before

    client._get_connection = take_connection
    client._give_back_connection = lambda used: free.append(used) if used is planners else give_back(used)
    client.garbage_collect_object = collect_elsewhere


def share_class_loader() -> None:
    """Let calls from any Python thread see the attached jars.

    PyFlink adds them to the class loader of one Java thread. Later threads inherit the server thread's.
    """
    threads = get_gateway().jvm.Thread
    loader = threads.currentThread().getContextClassLoader()
    for thread, stack in threads.getAllStackTraces().items():
        if len(stack) >= 2 and "py4j.Gateway" in stack[len(stack) - 2].getClassName():
            thread.setContextClassLoader(loader)

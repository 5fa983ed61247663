"""A session's counts may skip a message only if another is sure to follow."""

import socket
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from flink_gpu.worker.link import Link
from flink_gpu.worker.protocol import Channel


@pytest.mark.parametrize(("unread", "has_counts"), [("free", True), ("batch", False)])
def test_the_answer_to_the_last_batch_has_the_counts(monkeypatch, unread, has_counts):
    monkeypatch.setattr("flink_gpu.worker.link._METRICS_SECONDS", 1000)
    workers_end, subtask = map(Channel, socket.socketpair())
    link = Link(
        workers_end, SimpleNamespace(cancelled=threading.Event(), metrics=lambda is_final: {"rows": 1})
    )
    with closing(workers_end), closing(subtask):
        link.send({"type": "ready"})
        for kind in ("free", "batch"):
            subtask.send({"type": kind, "slot": 0})
        link.receive("work")
        link.settled = range(1)
        link.send({"type": "batch", "slot": 0})
        subtask.send({"type": unread, "slot": 1})
        link.send({"type": "consumed", "slot": 0})
        *_, last = (subtask.receive()[0] for _ in range(3))
    assert (last["type"], "metrics" in last) == ("consumed", has_counts)

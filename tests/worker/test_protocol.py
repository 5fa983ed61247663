"""A peer that does not speak the protocol gets an error, and costs nothing else."""

import os
import socket
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flink_gpu as gpu
from flink_gpu.runtime.types import schema_of
from flink_gpu.worker import codec, pool, protocol
from tests.support.sessions import VECTORS, open_session, stage

ONE = pa.record_batch({"n": [1]})
NONSENSE = [
    b"GET / HTTP/1.1\r\n\r\n",
    protocol.SIZES.pack(2, 0) + b"[]",
    protocol.encode({"type": "open"}),
    protocol.encode({"type": "acquire"}, payload_bytes=2**31 - 1),
]


@pytest.mark.parametrize("message", NONSENSE, ids=range(len(NONSENSE)))
def test_nonsense_does_not_disturb_a_worker_or_its_supervisor(message):
    with open_session(ONE.schema, [stage(lambda n: n + 1, ["n"], {"n": "INT"})]) as session:
        for path in (session.grant["socket"], pool.pool_folder(os.getpid()) / "pool.sock"):
            with socket.socket(socket.AF_UNIX) as stranger, suppress(ConnectionError):
                stranger.settimeout(30)
                stranger.connect(str(path))
                stranger.sendall(message)
                stranger.shutdown(socket.SHUT_WR)
                while stranger.recv(4096):
                    pass
        assert session.call(ONE)["n"].to_pylist() == [2]


@given(
    nodes=st.lists(st.integers(-1, 2**40), max_size=4), buffers=st.lists(st.integers(-1, 2**40), max_size=6)
)
def test_a_layout_that_does_not_fit_its_columns_is_an_error(nodes, buffers):
    schema = schema_of(pa.schema({"v": VECTORS}))
    with pytest.raises(gpu.WorkerError, match="does not match its layout"):
        codec.decode(schema, {"rows": 1, "nodes": nodes, "buffers": buffers}, np.zeros(64, np.uint8))

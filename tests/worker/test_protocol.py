"""A peer that does not speak the protocol gets an error, and costs nothing else."""

import os
import socket
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest

from benchmarks import worker_pool
from flink_gpu.runtime.batches import ColumnBatch, DenseColumn
from flink_gpu.runtime.types import parse_type, schema_of
from flink_gpu.worker import codec, protocol
from tests.support.fuzzing import damaged_json, randoms, success_or_a_clear_error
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
        for path in (session.grant["socket"], worker_pool.pool_folder(os.getpid()) / "pool.sock"):
            with socket.socket(socket.AF_UNIX) as stranger, suppress(ConnectionError):
                stranger.settimeout(30)
                stranger.connect(str(path))
                stranger.sendall(message)
                stranger.shutdown(socket.SHUT_WR)
                while stranger.recv(4096):
                    pass
        assert session.call(ONE)["n"].to_pylist() == [2]


def test_a_damaged_batch_gives_valid_columns_or_an_error():
    rows = pa.record_batch(
        {
            "v": pa.array([[1.0, 2.0], None, [], [None]], VECTORS),
            "s": [{"text": b"ab", "flags": [True]}, None, {"text": b"", "flags": []}, {}],
            "m": pa.array([[(1, 2)], [], None, [(3, None)]], pa.map_(pa.int32(), pa.int64())),
        }
    )
    schema = schema_of(rows.schema)
    encoding = codec.Encoding.of(ColumnBatch.from_arrow(schema, rows))
    memory = np.zeros(encoding.size, np.uint8)
    layout = encoding.write(memory)
    assert codec.decode(schema, layout, memory).copy_to_arrow().to_pylist() == rows.to_pylist()
    for random in randoms(300):
        damaged = (damaged_json(layout, random), memory)
        if random.random() < 0.5:
            damaged = (layout, memory.copy())
            place = random.choice(layout["buffers"][::2]) + random.randrange(16)
            damaged[1][place % len(memory)] = random.randrange(256)
        with success_or_a_clear_error(damaged):
            codec.decode(schema, *damaged).copy_to_arrow().validate(full=True)


@pytest.mark.parametrize("kind", ["acquire", "open", "batch"])
def test_a_damaged_message_ends_its_own_session_and_no_other(kind, monkeypatch):
    plus_one, send, sent = [stage(lambda n: n + 1, ["n"], {"n": "INT"})], protocol.Channel.send, []

    def send_damaged(channel, header, payload=b""):
        if header["type"] == kind:
            # Another code, or a promise of more blobs, is a fair request for a new worker or for patience.
            fixed = {key: header[key] for key in ("code", "blobs") if key in header}
            header = {**damaged_json(header, random), **fixed}
            sent.append(header)
        send(channel, header, payload)

    with open_session(ONE.schema, plus_one) as bystander:
        with monkeypatch.context() as patch:
            patch.setattr(protocol.Channel, "send", send_damaged)
            for random in randoms(25):  # noqa: B007
                sent.clear()
                with success_or_a_clear_error(sent), open_session(ONE.schema, plus_one) as session:
                    session.call(ONE)
        assert bystander.call(ONE)["n"].to_pylist() == [2]


def test_a_buffer_in_the_settled_part_stays_and_the_others_are_copied():
    memory = np.zeros(1 << 16, np.uint8)
    values = memory[1024:][: 3 * 4096].view(np.float32).reshape(3, 1024)
    values[:] = np.arange(values.size).reshape(values.shape)
    vector = parse_type("ARRAY<FLOAT>")
    columns = {"stays": DenseColumn(vector, values), "strided": DenseColumn(vector, values[:, ::2])}
    layout = codec.Encoding.of(ColumnBatch(columns, 3)).write(
        memory, 1 << 14, range(1024, 1 << 14), memory.ctypes.data
    )
    assert [place for place in layout["buffers"][::2] if place < 1 << 14] == [1024]
    decoded = codec.decode(dict.fromkeys(columns, vector), layout, memory)
    for name, column in columns.items():
        assert decoded.columns[name].arrow().to_pylist() == column.values.tolist()

"""Sessions on real device workers, without a JVM."""

import base64
import json
import subprocess
import time
import uuid
from contextlib import contextmanager

import cloudpickle
import pyarrow as pa

from benchmarks.worker_client import ClientSession
from flink_gpu.runtime.pickling import load_signed
from flink_gpu.runtime.types import parse_type, schema_of
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.worker import plan
from tests.support.stores import write

SIMULATED = {"gpu.testing.simulated-gpus": "1"}
VECTORS = pa.list_(pa.float32())


def stage(fn, inputs, outputs, constants=None, **keywords):
    return plan.Stage(
        name="fn",
        inputs=inputs,
        outputs={name: parse_type(text) for name, text in outputs.items()},
        pickled=cloudpickle.dumps((fn, constants or {})),
        **keywords,
    )


def open_session(source, stages, options=None, subtask=0, *, keywords=None, **needs):
    """A session from an Arrow schema or a manifest, through `stages`, to the ring."""
    if isinstance(source, pa.Schema):
        schema = schema_of(source)
        origin = plan.ring(schema)
    else:
        schema = source.schema
        origin = plan.ring(schema) | {"kind": "blocks", "table": source.reference, "shares": 1}
    for step in stages:
        schema = step.result_schema(schema)
    blobs = []
    session = {
        "source": origin,
        "stages": [step.to_json(blobs) for step in stages],
        "sink": plan.ring(schema),
        "worker": {"device": "cpu", **needs},
    }
    return ClientSession(session, blobs, options, subtask=subtask, **(keywords or {}))


def persist_to(folder, rows, blocks=8, level="device"):
    """The manifest of a record batch, stored in about so many blocks."""
    return write(
        BlockStore(str(folder)), rows, uuid.uuid4().hex, level=level, block_bytes=rows.nbytes // blocks
    )


def run_alone(body, folder, inputs=None, options=None, *, keywords=None, **needs):
    """Run `body(gang)` as the only rank of a gang on a real worker. Returns its result and the metrics."""
    store = BlockStore(str(folder))
    with store.begin() as run:
        sink = {
            **plan.ring(plan.RECEIPT),
            "kind": "gang",
            "body": 0,
            "key": "k",
            "root": store.root,
            "generation": run.generation,
        }
        sink |= {"inputs": {name: manifest.reference for name, manifest in (inputs or {}).items()}}
        sink |= {"attempt": 0}
        worker = {"device": "cpu", "exclusive": True, "gang": True, **needs}
        session = {"name": "gang", "source": {"kind": "none", "columns": []}, "sink": sink, "worker": worker}
        with ClientSession(session, [cloudpickle.dumps(body)], options, **(keywords or {})) as rank:
            receipt = json.loads(rank.request({"type": "end"})["receipt"][0].as_py())
            return load_signed(base64.b64decode(receipt["contents"]), "k", receipt["name"])[0], rank.metrics


@contextmanager
def own_pool():
    """Keywords for sessions on a supervisor of their own, which has today's environment variables."""
    with subprocess.Popen(["sleep", "600"]) as owner:
        try:
            yield {"owner": owner.pid}
        finally:
            owner.kill()


def apply(columns, *stages, options=None, **needs):
    batch = pa.record_batch(columns)
    with open_session(batch.schema, stages, options, **needs) as session:
        return session.call(batch)


def read_all(session):
    return session.request({"type": "read", "ticket": {"share": 0, "shares": 1}})


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return outcome


def is_running(pid):
    from flink_gpu.runtime.processes import start_time

    return start_time(pid) is not None

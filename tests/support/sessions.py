"""Sessions on real device workers, without a JVM."""

import time

import cloudpickle
import pyarrow as pa

from flink_gpu.runtime.types import parse_type, schema_of
from flink_gpu.worker import plan
from flink_gpu.worker.client import ClientSession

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


def open_session(source, stages, options=None, subtask=0, **needs):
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
    return ClientSession(session, blobs, options, subtask=subtask)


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

"""JSON events and CDC changes through a model into Kafka, on a real broker."""

import json
import os
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

import flink_gpu as gpu
from flink_gpu.operators.bridge import Bridge
from tests.kafka.models import score
from tests.support.sessions import eventually

pytestmark = [pytest.mark.flink, pytest.mark.kafka]

JARS = Path(__file__).parent / "target" / "dependency"
PARTITIONS = 2


@pytest.fixture(scope="module")
def connector():
    found = list(JARS.glob("flink-sql-connector-kafka-*.jar"))
    if not found:
        pytest.skip("no Kafka jars; `make test-kafka` fetches them")
    return found[0]


@pytest.fixture(scope="module")
def broker(connector, tmp_path_factory):
    """The address of a broker that is its own controller."""
    folder = tmp_path_factory.mktemp("kafka")
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        address, controller = (f"127.0.0.1:{each.getsockname()[1]}" for each in sockets)
    settings = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "listeners": f"PLAINTEXT://{address},CONTROLLER://{controller}",
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.voters": f"1@{controller}",
        "log.dirs": folder / "data",
        "offsets.topic.num.partitions": 1,
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.num.partitions": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
    }
    (config := folder / "server.properties").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    jars = ":".join(str(jar) for jar in JARS.glob("*.jar") if jar != connector)
    java = ["java", "-Xmx512m", *os.environ["JVM_ARGS"].split(), "-cp", jars]
    subprocess.run(
        [*java, "kafka.tools.StorageTool", "format", "-t", "A" * 21 + "w", "-c", config], check=True
    )
    with subprocess.Popen([*java, "kafka.Kafka", config]) as process:
        try:
            admin = AdminClient({"bootstrap.servers": address, "log_level": 0})
            topics = [NewTopic(name, PARTITIONS) for name in ("events", "scores", "changes", "current")]
            for created in admin.create_topics(topics, request_timeout=90).values():
                created.result()
            yield address
        finally:
            process.kill()


class Topics:
    def __init__(self, address):
        self._settings = {"bootstrap.servers": address, "log_level": 0}
        self._producer = Producer(self._settings)
        self._consumers, self._records = {}, {}

    def send(self, topic, values, key="id"):
        for value in values:
            self._producer.produce(topic, json.dumps(value), str(value.get(key)))
        assert self._producer.flush(30) == 0

    def committed(self, topic):
        """Every committed record so far, as its key and value."""
        if topic not in self._consumers:
            reading = {"group.id": topic, "isolation.level": "read_committed", "enable.auto.commit": False}
            self._consumers[topic], self._records[topic] = Consumer(self._settings | reading), []
            self._consumers[topic].assign(
                [TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)]
            )
        for record in self._consumers[topic].consume(10_000, 0.2):
            self._records[topic].append(
                [json.loads(part or "null") for part in (record.key(), record.value())]
            )
        return self._records[topic]


def change(op, before, after):
    rows = [row and {"id": row[0], "features": [row[1], 0.5]} for row in (before, after)]
    return {"op": op, "before": rows[0], "after": rows[1], "id": (before or after)[0]}


def test_exactly_once_across_a_killed_worker_with_a_poisoned_record_and_cdc(broker, connector, make_env):
    config = {
        "execution.checkpointing.interval": "500 ms",
        "restart-strategy.type": "fixed-delay",
        "restart-strategy.fixed-delay.attempts": 10,
        "restart-strategy.fixed-delay.delay": "100 ms",
        "gpu.device": "cpu",
    }
    t_env, topics = make_env(PARTITIONS, streaming=True, config=config), Topics(broker)
    Bridge.of(t_env).add_jar(connector)
    reading = "'connector' = 'kafka', 'scan.startup.mode' = 'earliest-offset'"
    writing = "'sink.delivery-guarantee' = 'exactly-once', 'properties.transaction.timeout.ms' = '600000'"
    for name, columns, options in [
        ("events", "id BIGINT, features ARRAY<FLOAT>", f"{reading}, 'format' = 'json'"),
        (
            "changes",
            "id BIGINT PRIMARY KEY NOT ENFORCED, features ARRAY<FLOAT>",
            f"{reading}, 'format' = 'debezium-json'",
        ),
        (
            "scores",
            "id BIGINT, score FLOAT, pid INT, error STRING",
            f"'connector' = 'kafka', 'format' = 'json', {writing}",
        ),
        (
            "current",
            "id BIGINT PRIMARY KEY NOT ENFORCED, score FLOAT",
            f"'connector' = 'upsert-kafka', 'key.format' = 'json', 'value.format' = 'json', {writing}",
        ),
    ]:
        prefix = f", 'sink.transactional-id-prefix' = '{name}'" * (writing in options)
        t_env.execute_sql(
            f"""CREATE TEMPORARY TABLE `{name}` ({columns})
                WITH ('topic' = '{name}', 'properties.bootstrap.servers' = '{broker}', {options}{prefix})"""
        )
    t_env.execute_sql(
        """CREATE TEMPORARY MODEL scorer
        INPUT (features ARRAY<FLOAT>) OUTPUT (score FLOAT, pid INT, error STRING)
        WITH ('provider' = 'gpu', 'function' = 'tests.kafka.models:score',
              'on-error' = 'null', 'error-column' = 'error')"""
    )
    changed = gpu.map_batches(
        t_env.from_path("changes"), score, inputs=["features"], outputs={"score": "FLOAT", "pid": "INT"}
    )
    inserts = t_env.create_statement_set()
    inserts.add_insert_sql(
        "INSERT INTO scores SELECT id, score, pid, error "
        "FROM ML_PREDICT(TABLE events, MODEL scorer, DESCRIPTOR(features))"
    )
    inserts.add_insert_sql(f"INSERT INTO `current` SELECT id, score FROM {changed}")

    def events(ids):
        return [{"id": n, "features": [n, 1, 2] if n == 13 else [n, 0.5]} for n in ids]

    def current():
        latest = {key["id"]: value for key, value in topics.committed("current")}
        return {key: value["score"] for key, value in latest.items() if value}

    topics.send("events", events(range(2000)))
    topics.send("changes", [change("c", None, (n, n)) for n in range(3)])
    job = inserts.execute().get_job_client()
    try:
        eventually(lambda: len(topics.committed("scores")) >= 2000 and len(current()) == 3, 90)
        worker = topics.committed("scores")[0][1]["pid"]
        for first in range(2000, 6000, 200):
            topics.send("events", events(range(first, first + 200)))
            if first == 4000:
                os.kill(worker, signal.SIGKILL)
        topics.send("changes", [change("u", (1, 1), (1, 100)), change("d", (2, 2), None)])
        eventually(lambda: current() == {0: 5, 1: 105}, 90)
        eventually(lambda: len({value["id"] for _, value in topics.committed("scores")}) == 6000, 90)
    finally:
        job.cancel().result()

    rows = sorted((value for _, value in topics.committed("scores")), key=lambda row: row["id"])
    assert [(row["id"], row["score"]) for row in rows] == [
        (n, None if n == 13 else n + 5) for n in range(6000)
    ]
    assert [row["id"] for row in rows if row["error"]] == [13] and "3 values" in rows[13]["error"]
    assert rows[-1]["pid"] != worker

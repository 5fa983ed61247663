"""Gangs on three hosts that share nothing but S3, one of which is cut off while it trains.

The JobManager, S3 and the client are on a fourth. One run of `three_hosts_program` serves all the tests.
"""

import http.client
import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import networkx
import numpy as np
import pytest
from numpy.testing import assert_allclose

from flink_gpu.cluster.configuration import write_configuration
from flink_gpu.operators.flink_config import flink_home
from tests.cluster import three_hosts_program as program
from tests.support.hosts import hosts
from tests.support.s3 import s3_server
from tests.support.sessions import eventually

pytestmark = [pytest.mark.flink, pytest.mark.recovery, pytest.mark.timeout(600)]

NAMES = ["alder", "birch", "cedar"]
# Flink's default is 50 s. All other timeouts, flink-gpu's included, are the defaults.
HEARTBEAT_SECONDS = 12


@contextmanager
def running(host, name, *command, **keywords):
    with (host.folder / f"{name}.log").open("w") as log:
        keywords = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **keywords}
        with subprocess.Popen([*host.prefix, *command], text=True, **keywords) as process:
            try:
                yield process
            finally:
                process.kill()


def flink_process(host, role, head, tables):
    options = {
        "jobmanager.rpc.address": head.name,
        "rest.address": head.name,
        **dict.fromkeys(["jobmanager.bind-host", "taskmanager.bind-host", "rest.bind-address"], host.address),
        "taskmanager.host": host.name,
        "taskmanager.numberOfTaskSlots": 1,
        "heartbeat.timeout": f"{HEARTBEAT_SECONDS} s",
        "env.log.dir": host.folder,
        "gpu.persist.dir": tables,
    }
    write_configuration(host.folder / "conf", options)
    script = ["bash", flink_home() / "bin" / f"{role}.sh", "start-foreground"]
    return running(host, role, "env", f"FLINK_CONF_DIR={host.folder / 'conf'}", *script)


def slots(head):
    def ask():
        with closing(http.client.HTTPConnection(head.address, 8081, timeout=10)) as connection:
            connection.request("GET", "/overview")
            return json.load(connection.getresponse()).get("slots-total")

    with suppress(OSError):
        return head.call(ask)


def is_rank(process):
    """Only a process that is in a gang has Gloo's threads."""
    with suppress(OSError):
        return any("gloo" in name.read_text() for name in Path(f"/proc/{process.pid}/task").glob("*/comm"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """What the program reported, and what was seen from outside it."""
    with ExitStack() as stack:
        head, *others = stack.enter_context(hosts(tmp_path_factory.mktemp("hosts"), "head", *NAMES))
        tables, list_keys = stack.enter_context(s3_server(head))
        stack.enter_context(flink_process(head, "jobmanager", head, tables))
        for host in others:
            stack.enter_context(flink_process(host, "taskmanager", head, tables))
        eventually(lambda: slots(head) == 3, 180)

        command = [sys.executable, program.__file__, "head:8081", tables.replace("/tables?", "/run?")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        client = stack.enter_context(running(head, "client", *command, **pipes))
        seen = SimpleNamespace()

        def read_until(fact):
            while not hasattr(seen, fact):
                line = client.stdout.readline()
                assert line, (head.folder / "client.log").read_text()
                if line.startswith("report "):
                    vars(seen).update(json.loads(line.removeprefix("report ")))

        read_until("training_on")
        # Rank 0 also serves the group's store and commits the checkpoints.
        seen.lost = next(host for host in others if host.name == seen.training_on[0])
        seen.ranks = [process for host in others for process in host.processes() if is_rank(process)]
        seen.lost.cut_off()
        cut_at = time.monotonic()
        read_until("error")
        seen.seconds_to_error = time.monotonic() - cut_at
        read_until("resumed")
        seen.ranks_left = [rank for rank in seen.ranks if rank.is_running()]

        seen.lost.reconnect()
        eventually(lambda: slots(head) == 3, 180)
        print(file=client.stdin, flush=True)
        read_until("scores_afterwards")
        assert client.wait(60) == 0, (head.folder / "client.log").read_text()
        seen.keys = list_keys()
    return seen


def links():
    return [(head, tail) for head, tail in program.edges().T.tolist() if head != tail]


def assert_is_pagerank(scores):
    expected = networkx.pagerank(networkx.MultiDiGraph(links()), tol=1e-12)
    assert dict(zip(scores["node"], scores["score"], strict=True)) == pytest.approx(expected, rel=1e-5)


def test_all_hosts_write_to_one_persisted_table(run):
    assert sorted(zip(run.links["head"], run.links["tail"], strict=True)) == sorted(links())
    assert sorted(set(run.links["host"])) == NAMES


def test_pagerank_on_three_hosts_is_that_of_networkx(run):
    assert_is_pagerank(run.scores)


def test_a_lost_host_ends_the_training_soon_and_leaves_no_rank_running(run):
    assert sorted(run.training_on) == NAMES
    assert run.error and run.seconds_to_error < HEARTBEAT_SECONDS + 30
    assert len(run.ranks) == 3 and run.ranks_left == []


def test_the_error_names_the_lost_host_and_what_to_do(run):
    kind, message = run.error
    assert kind == "GangError", message
    assert run.lost.name in message or run.lost.address in message
    assert re.search("resume|restarts", message)


def test_the_other_hosts_resume_to_the_weights_of_an_unbroken_run(run):
    x, y = program.samples()
    weights, velocity = np.zeros(8), np.zeros(8)
    for _ in range(program.EPOCHS):
        for rows in np.arange(len(x)).reshape(-1, program.STEP_ROWS):
            gradient = 2 * (x[rows] @ weights - y[rows]) @ x[rows] / len(rows)
            velocity = program.MOMENTUM * velocity + gradient
            weights -= program.RATE * velocity

    assert sorted([run.lost.name, *(rank["host"] for rank in run.resumed)]) == NAMES
    for rank in run.resumed:
        assert rank["first_step"] >= program.FIRST_CHECKPOINT
        assert_allclose(rank["weights"], weights, rtol=1e-9)
    assert_allclose(run.saved, weights, rtol=1e-9)


def test_s3_holds_the_last_two_checkpoints_and_every_ranks_log(run):
    checkpoints = {key.split("/")[2] for key in run.keys if re.match(r"run/checkpoints/\d", key)}
    logs = {key.split("/")[2] for key in run.keys if key.startswith("run/tensorboard/rank")}
    assert len(checkpoints) == 2 and logs == {"rank-0", "rank-1", "rank-2"}


def test_the_host_joins_a_gang_again_when_it_is_back(run):
    assert_is_pagerank(run.scores_afterwards)

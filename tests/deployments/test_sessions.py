"""Session clusters with Flink's other schedulers. The adaptive one's endpoint has mutual TLS."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

import flink_gpu as gpu
from flink_gpu.cluster.local import LocalCluster
from flink_gpu.operators.java import check_java
from flink_gpu.runtime.processes import start_time
from tests.support.clusters import add_task_manager
from tests.support.sessions import eventually
from tests.support.tables import in_jvm

pytestmark = [pytest.mark.deployment, pytest.mark.flink, pytest.mark.timeout(400)]

ROOT = Path(__file__).parents[2]
RING = pa.table({"head": np.arange(8), "tail": (np.arange(8) + 1) % 8})


def tls_options(folder):
    store, keytool = folder / "rest.p12", Path(check_java()[0]).resolve().with_name("keytool")
    subject = ["-dname", "CN=localhost", "-ext", "SAN=ip:127.0.0.1,dns:localhost"]
    secrets = ["-keystore", store, "-storepass", "secret", "-keyalg", "RSA"]
    subprocess.run([keytool, "-genkeypair", *subject, *secrets], check=True, capture_output=True)
    options = {"enabled": "true", "authentication-enabled": "true", "keystore": store, "truststore": store}
    options |= dict.fromkeys(["keystore-password", "key-password", "truststore-password"], "secret")
    return {f"security.ssl.rest.{key}": str(value) for key, value in options.items()}


@pytest.fixture(scope="module", params=["Adaptive", "AdaptiveBatch"])
def session(request, tmp_path_factory):
    """The cluster, of two slots, and what its clients must set."""
    folder = tmp_path_factory.mktemp("session")
    tls = tls_options(folder) if request.param == "Adaptive" else {}
    config = {
        "jobmanager.scheduler": request.param,
        "gpu.persist.dir": str(folder / "tables"),
        "env.java.opts.all": os.environ["JVM_ARGS"],
        # Flink would run a job on too few slots after a second, or else give it up.
        "jobmanager.adaptive-scheduler.submission.resource-stabilization-timeout": "1 s",
        "slot.request.timeout": "3 s",
    }
    with LocalCluster.start(folder / "cluster", task_managers=1, slots=2, config=config | tls) as running:
        running.client_options, running.scheduler = tls, request.param
        yield running


def connect(session, slot_timeout="60 s", **keywords):
    config = session.client_options | {"gpu.gang.slot-timeout": slot_timeout}
    return gpu.environment(2, cluster=session.address, config=config, **keywords)


def test_built_in_gangs_from_python_and_sql(session):
    t_env = connect(session)
    edges = gpu.persist(in_jvm(gpu.from_arrow(t_env, RING)), "ring")
    t_env.execute_sql("CALL gpu.sys.pagerank('ring', 'ranks')")
    for ranks in (gpu.graph.pagerank(edges), gpu.persisted(t_env, "ranks")):
        np.testing.assert_allclose(gpu.to_numpy(ranks, "score"), [1 / 8] * 8)


def test_streamed_input_with_and_without_a_shuffle_upstream(session):
    t_env = connect(session)
    rows = gpu.from_numpy(t_env, np.ones((40, 1)))
    grouped = t_env.sql_query(f"SELECT SUM(id) AS id FROM {rows} GROUP BY MOD(id, 20)")
    tables = [in_jvm(rows), grouped]
    if session.scheduler == "Adaptive":
        tables.append(in_jvm(gpu.from_numpy(connect(session, streaming=True), np.ones((40, 1)))))
    for table in tables:
        totals = gpu.train(table, lambda ctx: sum(batch["id"].sum().item() for batch in ctx.batches(5)))
        assert len(totals) == 2 and sum(totals) == sum(range(40))


def test_all_ranks_restart_together(session):
    def loop(ctx):
        if (ctx.attempt, ctx.rank) == (0, 1):
            raise RuntimeError("once")
        return ctx.attempt

    assert gpu.train(gpu.from_numpy(connect(session), np.ones((4, 1))), loop, restarts=1) == [1, 1]


def test_a_gang_waits_for_slots_as_long_as_its_own_timeout_says(session):
    def ranks(slot_timeout):
        table = gpu.from_numpy(connect(session, slot_timeout), np.ones((4, 1)))
        return gpu.train(table, lambda ctx: ctx.world_size, workers=3)

    with pytest.raises(gpu.GangError, match="needs 3 slots at once, but the cluster has 2"):
        ranks("2 s")

    def jobs():
        return len(session.ask("/jobs")["jobs"])

    with ThreadPoolExecutor(1) as pool:
        before, waiting = jobs(), pool.submit(ranks, "120 s")
        eventually(lambda: jobs() > before, 60)
        add_task_manager(session)
        assert waiting.result() == [3, 3, 3]


def sql_command(session, script):
    options = [f"-D{key}={value}" for key, value in session.client_options.items()]
    command = [sys.executable, "-m", "flink_gpu.cli.main", "sql", "--cluster", session.address]
    return [*command, "-f", script, *options]


def test_the_sql_command(session, tmp_path):
    gpu.persist(gpu.from_arrow(connect(session), RING), "ring")
    script = tmp_path / "a script.sql"
    script.write_text(
        """CREATE CATALOG gpu WITH ('type' = 'gpu');
        SET 'sql-client.execution.result-mode' = 'tableau';
        SET 'execution.runtime-mode' = 'batch';
        INSERT INTO gpu.sys.ring VALUES (7, 8);
        CALL gpu.sys.bfs('ring', 'hops', 'source=0');
        CALL gpu.sys.bfs('ring', 'hops', 'sorce=0');"""
    )
    done = subprocess.run(sql_command(session, script), capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "bfs has no setting 'sorce'" in done.stdout, done.stdout + done.stderr
    assert "bfs" in [job["name"] for job in session.ask("/jobs/overview")["jobs"]]
    assert gpu.to_numpy(gpu.persisted(connect(session), "hops"), "distance").tolist() == list(range(9))


def test_a_terminated_sql_command_cancels_its_call_and_leaves_nothing(session, tmp_path):
    def states():
        return [job["state"] for job in session.ask("/jobs/overview")["jobs"] if job["name"] == "pagerank"]

    gpu.persist(gpu.from_arrow(connect(session), RING), "ring")
    script = tmp_path / "endless.sql"
    script.write_text(
        """CREATE CATALOG gpu WITH ('type' = 'gpu');
        CALL gpu.sys.pagerank('ring', 'never', 'iterations=1000000000');"""
    )
    with psutil.Popen(
        sql_command(session, script), stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as command:
        try:
            eventually(lambda: "RUNNING" in states(), 120)
            jvms = [one for one in command.children(recursive=True) if one.name() == "java"]
        finally:
            os.killpg(command.pid, signal.SIGTERM)  # As `timeout` and service managers do.
        errors = command.communicate(timeout=60)[1]
    assert len(jvms) == 1 and not jvms[0].is_running() and "Traceback" not in errors, errors
    eventually(lambda: "CANCELED" in states(), 60)


def test_a_sql_command_killed_while_it_asks_the_cluster_leaves_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        arguments = ["-m", "flink_gpu.cli.main", "sql", "--cluster", f"127.0.0.1:{silent.getsockname()[1]}"]
        with psutil.Popen(
            [sys.executable, *arguments], env=os.environ | {"TMPDIR": str(tmp_path)}
        ) as command:
            try:
                question, _ = silent.accept()
                started = command.children(recursive=True)
                assert "java" in [one.name() for one in started]
            finally:
                command.kill()
        with question:
            eventually(lambda: not any(start_time(one.pid) for one in started), 30)
    assert not list(tmp_path.glob("flink-gpu-sql.*"))


def test_a_cluster_that_cannot_be_asked_is_an_error(session):
    is_secured = bool(session.client_options)
    address, advice = (
        (session.address, "If it uses TLS") if is_secured else (f"https://{session.address}", "uses TLS")
    )
    with pytest.raises(gpu.SetupError, match=f"(?s)at {session.address} cannot be asked.*{advice}"):
        gpu.environment(cluster=address, config={"rest.retry.max-attempts": 0})

"""The primitives on a real JobManager with two TaskManager processes."""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyflink
import pytest

import flink_gpu as gpu
from flink_gpu.operators.java import check_java
from tests.support.processes import measure_family
from tests.support.sessions import eventually
from tests.support.tables import in_jvm, report

pytestmark = [pytest.mark.flink, pytest.mark.cluster]

X = np.random.default_rng(0).random((4000, 16), np.float32)
ENDLESS = (
    """CREATE TEMPORARY TABLE endless (n INT) WITH ('connector' = 'datagen', 'rows-per-second' = '200')"""
)
HOLE = "CREATE TEMPORARY TABLE hole (n INT, m BIGINT) WITH ('connector' = 'blackhole')"


def get(cluster, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{cluster.address}{path}", timeout=30) as reply:
        return json.load(reply)


def gauges(cluster, job):
    """The `gpu` gauges of a job with one vertex, by subtask."""
    vertex = (
        f"/jobs/{job.get_job_id()}/vertices/{get(cluster, f'/jobs/{job.get_job_id()}')['vertices'][0]['id']}"
    )
    names = [metric["id"] for metric in get(cluster, f"{vertex}/metrics") if ".gpu." in metric["id"]]
    found = {}
    for metric in (
        get(cluster, f"{vertex}/metrics?get={urllib.parse.quote(','.join(names))}") if names else ()
    ):
        found.setdefault(metric["id"].split(".")[0], {})[metric["id"].split(".")[-1]] = metric["value"]
    return found


@pytest.fixture
def start_endless(make_env, cluster):
    """Starts streaming jobs of parallelism 2, each with a session open until it is cancelled."""
    t_env = make_env(streaming=True, cluster=cluster.address)
    t_env.execute_sql(ENDLESS)
    t_env.execute_sql(HOLE)
    jobs = []

    def start(fn=lambda n: n):
        table = gpu.map_batches(t_env.from_path("endless"), fn, inputs=["n"], outputs={"m": "BIGINT"})
        jobs.append(table.execute_insert("hole").get_job_client())
        return jobs[-1]

    yield start
    for job in jobs:
        if str(job.get_job_status().result()).endswith("RUNNING"):
            job.cancel().result()
    eventually(lambda: cluster.status().free_slots == 4)


def test_persist_and_map_batches_use_both_and_readers_get_their_cached_blocks(make_env, cluster):
    t_env = make_env(4, cluster=cluster.address, config={"gpu.persist.block-size": "16 kb"})
    outputs = {"vector": "ARRAY<FLOAT>", "pid": "INT"}
    source = in_jvm(gpu.from_numpy(t_env, X))

    def located(v):
        return v + 1, np.full(len(v), os.getpid())

    cached = gpu.persist(gpu.map_batches(source, located, inputs=["vector"], outputs=outputs, parallelism=4))
    np.testing.assert_array_equal(gpu.to_numpy(cached, order_by="id"), X + 1)
    owners = {psutil.Process(int(pid)).parent().ppid() for pid in set(gpu.to_numpy(cached, "pid"))}
    assert owners == set(cluster.task_manager_pids)

    gpu.to_arrow(gpu.map_batches(cached, located, inputs=["vector"], outputs=outputs))
    assert report(t_env)["cacheHits"] > report(t_env)["cacheMisses"]


def test_python_files_are_shipped_and_never_stale(make_env, cluster, tmp_path):
    module = tmp_path / "shipped_scaling.py"
    t_env = make_env(1, cluster=cluster.address)

    def scaled():
        fn = lambda n: __import__("shipped_scaling").scale(n)  # noqa: E731
        table = gpu.map_batches(gpu.from_numpy(t_env, X[:3]), fn, inputs=["id"], outputs={"id": "INT"})
        return gpu.to_numpy(table, "id").tolist()

    t_env.add_python_file(str(module))
    for factor in (2, 3):
        module.write_text(f"def scale(n):\n    return n * {factor}\n")
        assert scaled() == [0, factor, 2 * factor]


def test_flink_run_submits_a_python_program(cluster, tmp_path):
    (tmp_path / "helper.py").write_text("def total(v):\n    return v.sum(axis=1)\n")
    (tmp_path / "job.py").write_text(
        "import flink_gpu as gpu, helper\n"
        "table = gpu.from_numpy(gpu.environment(), [[1, 2], [3, 4]])\n"
        "out = gpu.map_batches(table, helper.total, inputs=['vector'], outputs={'total': 'INT'})\n"
        "print('totals', gpu.to_numpy(out, 'total').tolist())\n"
    )
    flink = Path(pyflink.__path__[0], "bin", "flink")
    command = [flink, "run", "-pyclientexec", sys.executable, "-pyfs", "helper.py", "-py", "job.py"]
    folders = {"FLINK_CONF_DIR": str(cluster.conf_dir), "FLINK_LOG_DIR": str(tmp_path)}
    before = len(get(cluster, "/jobs")["jobs"])
    run = subprocess.run(
        command, cwd=tmp_path, env=os.environ | folders, capture_output=True, text=True, timeout=170
    )
    assert "totals [3, 7]" in run.stdout, run.stdout + run.stderr
    assert len(get(cluster, "/jobs")["jobs"]) == before + 1


def test_a_folder_that_is_not_shared_is_said_to_be(make_env, cluster, tmp_path, monkeypatch, request):
    # The client's JVM stays in the folder where the tests began.
    request.addfinalizer(partial(shutil.rmtree, Path.cwd() / "unshared", ignore_errors=True))
    # One path that means another folder to each process, as a local path does across machines.
    monkeypatch.chdir(tmp_path)
    t_env = make_env(cluster=cluster.address, config={"gpu.persist.dir": "/proc/self/cwd/unshared"})
    with pytest.raises(gpu.StorageError, match="the folder is not shared"):
        gpu.persist(t_env.from_elements([(1,)], ["n"]), "t")
    assert not list(tmp_path.glob("unshared/generations/*"))
    t_env.execute_sql("CREATE TABLE t (n INT) WITH ('connector' = 'gpu-cache')")
    with pytest.raises(gpu.StorageError, match="than on the job's client"):
        t_env.execute_sql("INSERT INTO t VALUES (1)").wait()


def test_two_jobs_in_four_slots_share_one_worker_on_each_task_manager_and_report_metrics(
    cluster, start_endless
):
    jobs = [start_endless(), start_endless()]

    def all_busy():
        subtasks = [values for job in jobs for values in gauges(cluster, job).values()]
        return len(subtasks) == 4 and all(int(values["rowsOut"]) > 0 for values in subtasks) and subtasks

    subtasks = eventually(all_busy, 90)
    assert len({values["workerPid"] for values in subtasks}) == 2
    for values in subtasks:
        assert re.fullmatch(r"cpu|cuda:\d+", values["device"]) and values["deviceReason"]
        assert int(values["batches"]) > 0 and int(values["bytesIn"]) >= 4 * int(values["batches"])
        assert {
            "transferMillis",
            "computeMillis",
            "retries",
            "cacheHits",
            "deviceMemoryBytes",
            "latencyMillis_p99",
        } < values.keys()


@pytest.mark.timeout(400)
def test_twenty_cancelled_jobs_leave_nothing_growing(cluster, start_endless, tmp_path):
    managers = [psutil.Process(pid) for pid in cluster.task_manager_pids]
    jcmd = Path(check_java()[0]).resolve().with_name("jcmd")

    def cycle(number):
        marker = tmp_path / str(number)
        job = start_endless(lambda n: marker.touch() or n)
        eventually(marker.exists, 60)
        assert total(rings)
        job.cancel().result()
        eventually(lambda: cluster.status().free_slots == 4)

    def total(measure):
        return sum(sum(measure_family(manager, measure).values()) for manager in managers)

    def rings(process):
        return sum(mapping.path.startswith("/dev/shm/#") for mapping in process.memory_maps())

    def usage():
        metaspace = 0
        for manager in managers:
            subprocess.run([jcmd, str(manager.pid), "GC.run"], capture_output=True, check=True)
            heap = subprocess.run([jcmd, str(manager.pid), "GC.heap_info"], capture_output=True, text=True)
            metaspace += int(re.search(r"Metaspace\s+used (\d+)K", heap.stdout)[1])
        return {
            "processes": total(lambda _: 1),
            "threads": total(psutil.Process.num_threads),
            "files": total(psutil.Process.num_fds),
            "metaspace": metaspace,
        }

    for number in range(2):
        cycle(f"warm-{number}")
    before = usage()
    for number in range(20):
        cycle(number)
    eventually(lambda: total(rings) == 0)
    after = usage()
    assert after["processes"] <= before["processes"]
    assert after["threads"] <= before["threads"] + 15 and after["files"] <= before["files"] + 15
    assert after["metaspace"] <= before["metaspace"] * 1.05


def test_too_few_slots_is_an_error_within_the_gangs_own_timeout(make_env, cluster):
    """The cluster's slot.request.timeout is 60 s."""
    table = gpu.from_numpy(make_env(cluster=cluster.address, config={"gpu.gang.slot-timeout": "2 s"}), X)
    with pytest.raises(gpu.GangError, match=r"needs 5 slots at once, but the cluster has 4.*\(2 s\)"):
        gpu.train(table, lambda ctx: 0, workers=5)
    newest = max(get(cluster, "/jobs/overview")["jobs"], key=lambda job: job["start-time"])
    assert newest["state"] == "CANCELED"
    eventually(lambda: cluster.status().free_slots == 4)


def test_the_demo_runs_there(cluster, tables_folder, tmp_path):
    from typer.testing import CliRunner

    from flink_gpu.cli.main import app

    edges = tmp_path / "rings.tsv"
    edges.write_text("".join(f"n{i}\tstep{k}\tn{(i + k) % 60}\n" for i in range(60) for k in (1, 2, 3, 4)))
    before = len(get(cluster, "/jobs")["jobs"])
    result = CliRunner().invoke(app, ["demo", "--cluster", cluster.address, "--edges", str(edges)])
    assert result.exit_code == 0 and "MRR" in result.output, result.output + repr(result.exception)
    assert len(get(cluster, "/jobs")["jobs"]) > before + 2

import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest
from typer.testing import CliRunner

from flink_gpu.cli.cluster import app
from flink_gpu.cluster.configuration import write_configuration
from flink_gpu.cluster.local import LocalCluster
from flink_gpu.errors import SetupError, StorageError, UsageError
from flink_gpu.operators.flink_config import flink_home, parse_options
from tests.support.clusters import add_task_manager


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def listening(pid):
    addresses = (c.laddr.ip for c in psutil.Process(pid).net_connections() if c.status == psutil.CONN_LISTEN)
    return [ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in addresses]


@pytest.mark.cluster
def test_start_status_grow_and_stop(tmp_path):
    folder = tmp_path / "my cluster"
    flink_files = set(flink_home().glob("log/*"))
    started = run(
        "start",
        "--dir",
        folder,
        "--task-managers",
        1,
        "--slots",
        3,
        "--port",
        0,
        *("-D", "gpu.device=cpu", "-D", "env.java.opts.taskmanager=-XX:TieredStopAtLevel=1"),
    )
    with LocalCluster.open(folder) as cluster:
        assert f'cluster="{cluster.address}"' in started.output
        assert "3 free of 3" in run("status", "--dir", folder).output
        with pytest.raises(UsageError, match="already running"):
            LocalCluster.start(folder)

        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{cluster.address}/jobmanager/config") as reply:
            options = {entry["key"]: entry["value"] for entry in json.load(reply)}
        assert options["gpu.python.executable"] == options["python.executable"] == sys.executable
        assert options["gpu.device"] == "cpu"

        added = add_task_manager(cluster)
        status = json.loads(run("status", "--dir", folder, "--json").output)
        assert (status["task_managers"], status["slots"], status["task_manager_pids"][1]) == (2, 6, added)
        pids = [cluster.job_manager_pid, *cluster.task_manager_pids]
        for pid in pids:
            assert (addresses := listening(pid))
            assert all(address.is_loopback for address in addresses)

        os.kill(pids[1], signal.SIGKILL)
        while pids[1] in cluster.task_manager_pids:
            time.sleep(0.05)
        assert cluster.task_manager_pids == [added]
        assert run("stop", "--dir", folder).output == "Stopped.\n"

    assert all(
        not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE for pid in pids
    )
    stopped = run("status", "--dir", folder)
    assert (stopped.exit_code, stopped.output) == (1, "Not running.\n")
    assert {path.name for path in folder.iterdir()} == {"cluster.json", "conf", "log", "pid"}
    assert "Successful registration" in (cluster.log_dir / "taskmanager-2.log").read_text()
    assert set(flink_home().glob("log/*")) == flink_files


@pytest.mark.cluster
def test_a_failed_start_names_its_cause_and_leaves_nothing(tmp_path):
    with pytest.raises(SetupError, match=r"cannot start a taskmanager as configured: .*[Mm]emory"):
        LocalCluster.start(tmp_path, config={"taskmanager.memory.process.size": "1m"})
    with pytest.raises(SetupError, match=r"(?s)taskmanager-1 ended while starting: .*missing\.jar"):
        LocalCluster.start(tmp_path, 1, config={"env.java.opts.taskmanager": "-javaagent:missing.jar"}).stop()
    assert not [
        p for p in psutil.process_iter(["cmdline"]) if str(tmp_path / "conf") in (p.info["cmdline"] or [])
    ]


def test_a_taken_port_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(SetupError, match=f"Port {port} cannot be used.*--port"):
            run("start", "--dir", tmp_path, "--port", port)


def test_unusable_settings_are_refused(tmp_path):
    with pytest.raises(UsageError, match="KEY=VALUE"):
        run("start", "--dir", tmp_path, "-D", "gpu.device")
    with pytest.raises(UsageError, match="--task-managers must be a whole number of at least 1"):
        LocalCluster.start(tmp_path, task_managers=0)
    with pytest.raises(UsageError, match=r"rest\.bind-address cannot be set"):
        LocalCluster.start(tmp_path, config={"rest": {"bind-address": "localhost"}})
    with pytest.raises(UsageError, match="No cluster has been started"):
        run("status", "--dir", tmp_path)
    (tmp_path / "conf").mkdir()
    with pytest.raises(UsageError, match="is not a cluster's"):
        LocalCluster.start(tmp_path)


def test_stop_spares_a_process_that_took_over_a_pid(tmp_path):
    with pytest.raises(SetupError, match="No java was found in"):
        LocalCluster.start(tmp_path, config={"env.java.home": tmp_path})
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        record = {"name": "jobmanager", "pid": bystander.pid, "birth": "an earlier boot/1"}
        (tmp_path / "pid" / "jobmanager.json").write_text(json.dumps(record))
        assert run("stop", "--dir", tmp_path).output == "Not running.\n"
        assert bystander.poll() is None
    (tmp_path / "cluster.json").write_text("{")
    with pytest.raises(StorageError, match=r"cluster\.json is damaged"):
        LocalCluster.open(tmp_path)


def test_a_users_jvm_flags_keep_the_ones_flink_needs(tmp_path):
    write_configuration(tmp_path, {"env.java.opts.all": "-Dx=1"})
    options = parse_options((tmp_path / "config.yaml").read_text())
    assert options["env.java.opts.all"] == "-Dx=1"
    assert "--add-opens" in options["env.java.default-opts.all"]

"""Programs that run inside a JobManager. Flink's own scripts start the standalone ones, with ZooKeeper."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import requests

from flink_gpu.cluster.configuration import write_configuration
from flink_gpu.cluster.local import LocalCluster
from flink_gpu.operators.flink_config import flink_home
from tests.support.flink import IS_FLINK_2_2
from tests.support.hosts import free_port
from tests.support.java import example_jar
from tests.support.sessions import eventually

pytestmark = [pytest.mark.deployment, pytest.mark.timeout(600)]

HAS_SEVERAL_JOBS_WITH_HA = not IS_FLINK_2_2
CLICKS = ("--job-classname", "org.flinkgpu.examples.Clicks")


class Application:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack

    def configure(self, *, is_highly_available, **more):
        hosts = [
            "jobmanager.rpc.address",
            "jobmanager.bind-host",
            "taskmanager.host",
            "taskmanager.bind-host",
        ]
        options = dict.fromkeys([*hosts, "rest.address", "rest.bind-address"], "127.0.0.1")
        options |= {"jobmanager.rpc.port": free_port(), "rest.port": free_port(), "gpu.device": "cpu"}
        options |= {"gpu.persist.dir": self.folder / "tables", "gpu.gang.slot-timeout": "120 s"}
        options |= dict.fromkeys(["io.tmp.dirs", "web.tmpdir", "user.artifacts.base-dir"], self.folder)
        if is_highly_available:
            options["high-availability"] = {
                "type": "zookeeper",
                "storageDir": (self.folder / "ha").as_uri(),
                "zookeeper": {"quorum": self._start_zookeeper(), "client.session-timeout": "6 s"},
            }
        write_configuration(self.folder / "conf", options | more)

    def start(self, script, *arguments):
        return self._spawn(
            script, ["bash", flink_home() / "bin" / f"{script}.sh", "start-foreground", *arguments]
        )

    def output(self, script="standalone-job"):
        return (self.folder / f"{script}.out").read_text()

    def finished(self, job_manager):
        assert job_manager.wait(400) == 0, self.output()[-6000:]
        assert "Application completed SUCCESSFULLY" in self.output()

    def run_with_a_failover(self, *program):
        if HAS_SEVERAL_JOBS_WITH_HA:
            first = self.start("standalone-job", *program)
            eventually(lambda: (self.folder / "stalled").exists() or first.poll() is not None, 300)
            assert first.poll() is None, self.output()[-6000:]
            self.kill(first)
        (self.folder / "stalled").touch()
        self.finished(self.start("standalone-job", *program))

    def kill(self, process):
        if process.poll() is None:
            for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                each.kill()
        process.wait()

    def _start_zookeeper(self):
        port, config = free_port(), self.folder / "zoo.cfg"
        settings = {"clientPort": port, "clientPortAddress": "127.0.0.1", "dataDir": self.folder / "zoo"}
        config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()) + "tickTime=500\n")
        main = "org.apache.flink.runtime.zookeeper.FlinkZooKeeperQuorumPeer"
        java = ["java", "-Dzookeeper.admin.enableServer=false", "-cp", f"{flink_home() / 'lib'}/*"]
        self._spawn("zookeeper", [*java, main, "--zkConfigFile", config, "--peerId", "1"])
        return f"127.0.0.1:{port}"

    def _spawn(self, name, command):
        folders = {
            "FLINK_CONF_DIR": self.folder / "conf",
            "FLINK_LOG_DIR": self.folder,
            "FLINK_PID_DIR": self.folder,
        }
        variables = os.environ | folders | {"FLINK_HOME": flink_home()}
        with (self.folder / f"{name}.out").open("a") as output:
            process = subprocess.Popen(command, cwd=self.folder, env=variables, stdout=output, stderr=output)
        self._stack.callback(self.kill, process)
        return process


@pytest.fixture
def application(tmp_path):
    with ExitStack() as stack:
        yield Application(tmp_path, stack)


def test_a_users_jar_trains_and_scores(application, tmp_path):
    application.configure(is_highly_available=HAS_SEVERAL_JOBS_WITH_HA)
    jar = example_jar(tmp_path, bundles_flink_gpu=True)
    application.start("taskmanager")

    application.finished(
        application.start("standalone-job", "--jars", jar.as_uri(), *CLICKS, tmp_path / "model")
    )

    assert re.search(r"Held-out AUC: (0\.99|1\.0)", application.output())
    assert re.search(r"FALSE \| +0\.0\d* \|\n\| +TRUE \| +(0\.9|1\.0)", application.output())


def test_a_python_program_survives_a_failover_and_a_gang_that_ends_early(application, tmp_path):
    application.configure(is_highly_available=HAS_SEVERAL_JOBS_WITH_HA)
    driver = ("--job-classname", "org.apache.flink.client.python.PythonDriver")
    program = (*driver, "-py", Path(__file__).with_name("program.py"), tmp_path)
    application.start("taskmanager")

    application.run_with_a_failover(*program)

    found = json.loads((tmp_path / "found.json").read_text())
    assert found == {"ranks": [1], "hops": [3], "log": [0, 1, 2, 7], "replaced": 4, "early": [4, 4]}
    assert "to CANCELED" in application.output()


def test_calls_survive_a_failover_and_a_failure_that_is_caught(application, tmp_path):
    application.configure(
        is_highly_available=HAS_SEVERAL_JOBS_WITH_HA, **{"jobmanager.scheduler": "adaptive"}
    )
    jar = example_jar(tmp_path, Path(__file__).with_name("Statements.java"), bundles_flink_gpu=True)
    application.start("taskmanager")

    application.run_with_a_failover("--jars", jar.as_uri(), "--job-classname", "Statements")

    assert re.search(r"Caught: .*The graph has no node 9", application.output())
    assert re.search(r"\| +3 \| +2 \|", application.output())


def test_the_setting_that_allows_only_one_job_is_named(application, tmp_path):
    setting = "execution.submit-failed-job-on-application-error"
    more = {setting: True} if HAS_SEVERAL_JOBS_WITH_HA else {}
    application.configure(is_highly_available=True, **more)
    jar = example_jar(tmp_path, bundles_flink_gpu=True)

    application.start("standalone-job", "--jars", jar.as_uri(), *CLICKS, tmp_path / "model").wait(200)

    assert f"{setting if more else 'high-availability.type'} allows only one" in application.output()


def test_a_jar_that_is_uploaded_to_a_session_cluster(tmp_path):
    jar = example_jar(tmp_path, bundles_flink_gpu=True)
    config = {"gpu.persist.dir": str(tmp_path / "tables"), "gpu.device": "cpu", "web.submit.enable": True}
    program = {"entryClass": CLICKS[1], "programArgsList": [str(tmp_path / "model")]}
    with LocalCluster.start(tmp_path / "cluster", 1, config=config) as cluster, requests.Session() as web:
        web.trust_env, jars = False, f"http://{cluster.address}/jars"
        stored = web.post(f"{jars}/upload", files={"jarfile": (jar.name, jar.read_bytes())}).json()
        uploaded = f"{jars}/{Path(stored['filename']).name}"

        assert "Submit the jar with `flink run`" in web.post(f"{uploaded}/run", json=program).text
        assert not cluster.ask("/jobs")["jobs"]

        if not IS_FLINK_2_2:
            started = web.post(f"{uploaded}/run-application", json=program).json()
            path = f"/applications/{started['applicationid']}"
            eventually(lambda: cluster.ask(path)["status"] in ("FINISHED", "FAILED"), 300)
            assert cluster.ask(path)["status"] == "FINISHED"
            assert re.search(r"AUC: (0\.99|1\.0)", (cluster.log_dir / "jobmanager.out").read_text())

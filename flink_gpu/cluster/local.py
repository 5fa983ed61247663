"""A JobManager and TaskManagers as processes on this machine, from the pip package, on loopback."""

from __future__ import annotations

import fcntl
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from flink_gpu.checks import check_count
from flink_gpu.cluster import rest
from flink_gpu.cluster.configuration import write_configuration
from flink_gpu.errors import SetupError, StorageError, UsageError
from flink_gpu.operators.flink_config import flatten, flink_home, read_options, write_whole
from flink_gpu.operators.java import find_java
from flink_gpu.runtime.processes import birth_of

HOST = "127.0.0.1"
START_TIMEOUT_S = 120.0
STOP_TIMEOUT_S = 15.0

_FORMAT_VERSION = 1
_MAIN_CLASSES = {
    "jobmanager": "org.apache.flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint",
    "taskmanager": "org.apache.flink.runtime.taskexecutor.TaskManagerRunner",
}
_LOOPBACK = dict.fromkeys(
    (
        "jobmanager.rpc.address",
        "jobmanager.bind-host",
        "taskmanager.host",
        "taskmanager.bind-host",
        "rest.address",
        "rest.bind-address",
    ),
    HOST,
)


@dataclass(frozen=True)
class ClusterStatus:
    address: str
    running: bool  # the JobManager's process lives
    responding: bool  # and it answers; the counts below are its own
    task_managers: int = 0
    slots: int = 0
    free_slots: int = 0
    running_jobs: int = 0
    problem: str | None = None  # why it does not answer


@dataclass(frozen=True)
class _Process:
    name: str
    pid: int
    birth: str | None

    @property
    def alive(self) -> bool:
        return self.birth is not None and birth_of(self.pid) == self.birth

    def signal(self, number: int) -> None:
        if self.alive:  # else the pid may be someone else's by now
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class LocalCluster:
    """A cluster whose configuration, logs and pid files are in `folder`. It outlives this process."""

    def __init__(self, folder: Path, state: dict[str, Any]) -> None:
        self.folder = folder
        self.conf_dir = folder / "conf"
        self.log_dir = folder / "log"
        self.address = f"{HOST}:{state['port']}"
        self._state = state
        self._scratch = folder / f"tmp-{state['id']}"
        self._children: list[subprocess.Popen[bytes]] = []

    @classmethod
    def start(
        cls,
        folder: str | os.PathLike[str],
        task_managers: int = 2,
        slots: int = 2,
        port: int = 0,
        config: Mapping[str, Any] | None = None,
    ) -> Self:
        """Starts a cluster and returns once every TaskManager has registered. Port 0 takes a free one."""
        task_managers, slots = check_count(task_managers, "--task-managers"), check_count(slots, "--slots")
        port = check_count(port, "--port", 0, 65535)
        folder = Path(folder).expanduser().resolve()
        config = dict(flatten(config or {}))
        with _locked(folder):
            cls._claim(folder)
            rest_port, rpc_port = _free_ports(port, 0)
            fixed = _LOOPBACK | {
                "rest.port": rest_port,
                "jobmanager.rpc.port": rpc_port,
                "taskmanager.numberOfTaskSlots": slots,
            }
            # rest.bind-port stays unset, or the SQL client's own endpoint would take the cluster's port.
            if clash := sorted({*fixed, "rest.bind-port"} & config.keys()):
                raise UsageError(
                    f"{clash[0]} cannot be set: this cluster stays on loopback, and its port and slots have "
                    "options of their own."
                )
            cluster = cls(folder, {"version": _FORMAT_VERSION, "id": secrets.token_hex(4), "port": rest_port})
            cluster._save()
            defaults = {
                "env.log.dir": cluster.log_dir,
                "env.pid.dir": folder / "pid",
                "env.java.default-opts.jobmanager": "-XX:TieredStopAtLevel=1",  # starts sooner; moves no rows
            }
            options = write_configuration(cluster.conf_dir, {**defaults, **config, **fixed})
            try:
                cluster._boot(options, task_managers)
            except BaseException:
                cluster._terminate()
                raise
        return cluster

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """The cluster last started in `folder`, running or not."""
        folder = Path(folder).expanduser().resolve()
        if not (folder / "cluster.json").is_file():
            raise UsageError(f"No cluster has been started in {folder}. Run: flink-gpu cluster start")
        state = _read_json(folder / "cluster.json", {"version", "id", "port"})
        if state["version"] != _FORMAT_VERSION:
            raise StorageError(f"The cluster in {folder} is of another flink-gpu version. Stop it with that.")
        return cls(folder, state)

    @property
    def task_manager_pids(self) -> list[int]:
        """The live TaskManagers, oldest first."""
        return [p.pid for p in self._processes() if p.name != "jobmanager" and p.alive]

    @property
    def job_manager_pid(self) -> int | None:
        return next((p.pid for p in self._processes() if p.name == "jobmanager" and p.alive), None)

    def status(self) -> ClusterStatus:
        if self.job_manager_pid is None:
            return ClusterStatus(self.address, running=False, responding=False)
        try:
            overview = self.ask("/overview")
        except SetupError as error:
            return ClusterStatus(self.address, running=True, responding=False, problem=str(error))
        counts = (overview[key] for key in ("taskmanagers", "slots-total", "slots-available", "jobs-running"))
        return ClusterStatus(self.address, True, True, *counts)

    def ask(self, path: str) -> Any:
        """The JSON at a path of the REST endpoint."""
        return rest.ask(self.address, read_options(self.conf_dir), path)

    def stop(self) -> None:
        """Ends the cluster's processes, and its jobs with them. The logs stay."""
        with _locked(self.folder):
            self._terminate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @classmethod
    def _claim(cls, folder: Path) -> None:
        """Makes sure that starting here overwrites nothing but what a dead cluster left."""
        if (folder / "cluster.json").exists():
            earlier = cls.open(folder)
            if earlier.job_manager_pid is not None:
                raise UsageError(
                    f"A cluster is already running in {folder}, at {earlier.address}. Stop it first, or use "
                    "another folder."
                )
            earlier._terminate()
        elif taken := [name for name in ("conf", "log", "pid") if (folder / name).exists()]:
            raise UsageError(f"{folder / taken[0]} exists and is not a cluster's. Use another folder.")

    def _boot(self, options: Mapping[str, Any], task_managers: int) -> None:
        for path in (self.log_dir, self.folder / "pid", self._scratch):
            path.mkdir(exist_ok=True)
        java = find_java(options.get("env.java.home"))
        with ThreadPoolExecutor() as pool:
            commands = pool.map(lambda role: self._command(java, role, options), _MAIN_CLASSES)
            self._state["commands"] = dict(zip(_MAIN_CLASSES, commands, strict=True))
        self._save()
        job_manager = self._spawn("jobmanager", "jobmanager", [])
        self._await([job_manager, *(self._spawn_task_manager() for _ in range(task_managers))])

    def _command(self, java: str, role: str, options: Mapping[str, Any]) -> list[str]:
        """What Flink's scripts would run. They start three helper JVMs for each process; this starts one."""
        home = flink_home()
        jars = sorted((home / "lib").glob("*.jar"), key=lambda jar: (jar.name.startswith("flink-dist"), jar))
        classpath = os.pathsep.join(map(str, jars))
        helper = subprocess.run(
            [
                *(
                    java,
                    "-XX:TieredStopAtLevel=1",
                    "-cp",
                    f"{home / 'bin' / 'bash-java-utils.jar'}:{jars[-1]}",
                ),
                "org.apache.flink.runtime.util.bash.BashJavaUtils",
                "GET_JM_RESOURCE_PARAMS" if role == "jobmanager" else "GET_TM_RESOURCE_PARAMS",
                *("--configDir", str(self.conf_dir)),
            ],
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
        )
        results = re.findall(r"BASH_JAVA_UTILS_EXEC_RESULT:(.*)", helper.stdout)
        if len(results) != 2:
            raise SetupError(
                f"Flink cannot start a {role} as configured: {_cause(helper.stdout + helper.stderr)}"
            )
        keys = [f"env.java.{kind}.{who}" for kind in ("default-opts", "opts") for who in ("all", role)]
        flags = [flag for key in keys for flag in shlex.split(str(options.get(key, "")))]
        return [
            *(java, *results[0].split(), "-XX:+IgnoreUnrecognizedVMOptions", *flags),
            f"-Dlog4j.configurationFile={(self.conf_dir / 'log4j.properties').as_uri()}",
            *("-cp", classpath, _MAIN_CLASSES[role], "--configDir", str(self.conf_dir), *results[1].split()),
            *([] if "io.tmp.dirs" in options else ["-D", f"io.tmp.dirs={self._scratch}"]),
            *([] if "web.tmpdir" in options else ["-D", f"web.tmpdir={self._scratch}"]),
        ]

    def _spawn_task_manager(self) -> _Process:
        number = max((_number(process.name) for process in self._processes()), default=0) + 1
        name = f"taskmanager-{number}"
        return self._spawn("taskmanager", name, ["-D", f"taskmanager.resource-id={self._resource_id(name)}"])

    def _resource_id(self, name: str) -> str:
        return f"{name}-{self._state['id']}"

    def _spawn(self, role: str, name: str, arguments: list[str]) -> _Process:
        home = flink_home()
        folders = {f"FLINK_{part.upper()}_DIR": str(home / part) for part in ("bin", "lib", "opt", "plugins")}
        environment = {**os.environ, **folders, "FLINK_HOME": str(home), "FLINK_CONF_DIR": str(self.conf_dir)}
        java, *command = self._state["commands"][role]
        with open(self.log_dir / f"{name}.out", "wb") as output:
            child = subprocess.Popen(
                [java, f"-Dlog.file={self.log_dir / name}.log", *command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=environment,
                start_new_session=True,
            )
        self._children.append(child)
        process = _Process(name, child.pid, birth_of(child.pid))
        try:
            write_whole(self._pid_file(name), json.dumps(asdict(process)).encode())
        except BaseException:
            child.kill()
            raise
        return process

    def _await(self, processes: list[_Process]) -> None:
        wanted = {self._resource_id(p.name) for p in processes if p.name != "jobmanager"}
        deadline = time.monotonic() + START_TIMEOUT_S
        while time.monotonic() < deadline:
            for process in processes:
                if not process.alive:
                    logs = [self.log_dir / f"{process.name}.{kind}" for kind in ("out", "log")]
                    text = "".join(log.read_text(errors="replace") for log in logs if log.exists())
                    raise SetupError(
                        f"{process.name} ended while starting: {_cause(text)}\nSee {self.log_dir}."
                    )
            try:
                reply, problem = self.ask("/taskmanagers"), ""
            except SetupError as error:
                reply, problem = {}, f" {error}"
            # A TaskManager is listed a moment before its slots are.
            if wanted <= {
                manager["id"] for manager in reply.get("taskmanagers", []) if manager["slotsNumber"]
            }:
                return
            time.sleep(0.2)
        raise SetupError(
            f"The cluster was not ready after {START_TIMEOUT_S:.0f} s.{problem} See {self.log_dir}."
        )

    def _terminate(self) -> None:
        processes = self._processes()
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in reversed(processes):
                process.signal(number)
            deadline = time.monotonic() + STOP_TIMEOUT_S
            while any(process.alive for process in processes) and time.monotonic() < deadline:
                time.sleep(0.05)
        self._children = [child for child in self._children if child.poll() is None]
        if stuck := [process.pid for process in processes if process.alive]:
            raise SetupError(f"The processes {stuck} of the cluster in {self.folder} survived SIGKILL.")
        for process in processes:
            self._pid_file(process.name).unlink(missing_ok=True)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _pid_file(self, name: str) -> Path:
        return self.folder / "pid" / f"{name}.json"

    def _processes(self) -> list[_Process]:
        records = [
            _read_json(file, {"name", "pid", "birth"}) for file in (self.folder / "pid").glob("*.json")
        ]
        processes = [_Process(record["name"], record["pid"], record["birth"]) for record in records]
        return sorted(processes, key=lambda process: _number(process.name))

    def _save(self) -> None:
        write_whole(self.folder / "cluster.json", json.dumps(self._state).encode())


def _number(name: str) -> int:
    return int(name.partition("-")[2] or 0)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
    except OSError as error:
        raise StorageError(f"The cluster's folder {folder} cannot be used: {error}") from None


def _read_json(file: Path, keys: set[str]) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(content := json.loads(file.read_text()), dict) and keys <= content.keys():
            return content
    raise StorageError(
        f"{file} is damaged. End the cluster's Java processes yourself, and delete the folder."
    )


def _free_ports(*ports: int) -> list[int]:
    with ExitStack() as probes:
        return [probes.enter_context(_listen(port)).getsockname()[1] for port in ports]


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise SetupError(
            f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. Pass another with --port, or 0 "
            "for any free one."
        ) from None


def _cause(output: str) -> str:
    """The innermost exception in a JVM's output, else its last lines."""
    exceptions = re.findall(
        r"^(?:Caused by: |Exception in thread \S+ )?[\w.$]+(?:Exception|Error): (.+)", output, re.M
    )
    return " ".join(dict.fromkeys(exceptions[-2:] or output.strip().splitlines()[-3:])) or "it wrote nothing."

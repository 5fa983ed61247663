"""Containers without an engine: buildah runs each on a host of `tests.support.hosts`."""

import http.client
import json
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tests.image.images import buildah
from tests.support.hosts import hosts

DEFAULT_SHM = 64 << 20  # Docker's and Kubernetes'


class Container:
    """A container of `image` on `host`. Volumes are written as for `docker run -v`."""

    def __init__(self, image, host, *, environment=None, volumes=(), user=None, shm_size=DEFAULT_SHM):
        self.host = host
        self.id = buildah("from", "--pull-never", image)
        self.config = json.loads(buildah("inspect", "--type", "image", image))["OCIv1"]["config"]
        self._flags = ["--isolation=chroot", f"--hostname={host.name}"]
        self._flags += [f"--env={name}={value}" for name, value in (environment or {}).items()]
        self._flags += [f"--volume={volume}" for volume in volumes] + ([f"--user={user}"] if user else [])
        self._log = host.folder / f"{self.id}.log"
        self._shm_size = shm_size
        self._process = None

    def _command(self, command):
        return [*self.host.prefix, "buildah", "run", *self._flags, self.id, "--", *command]

    def start(self, command=None, entrypoint=None):
        subprocess.run(
            [*self.host.prefix, "mount", f"-oremount,size={self._shm_size}", "/dev/shm"], check=True
        )
        command = [*(entrypoint or self.config["Entrypoint"]), *(command or self.config["Cmd"])]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                self._command(command), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self

    def execute(self, *command, timeout=120):
        """As `docker exec`: beside the container's command, and without the entry point."""
        return subprocess.run(
            self._command(command), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )

    @property
    def log(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def _trouble(self):
        lines = [line for line in self.log.splitlines() if not re.match(r"\s+at |\S+ \S+ INFO ", line)]
        return "\n".join([f"All of it is in {self._log}", *lines[-40:]])

    def wait(self, status=0, seconds=600):
        """Returns what it printed."""
        assert self._process.wait(seconds) == status, self._trouble()
        return self.log

    def until(self, condition, seconds=300, interval=1):
        """Polls while the container runs, and returns the condition's first true value."""
        deadline = time.monotonic() + seconds
        while not (outcome := condition()):
            assert self._process.poll() is None and time.monotonic() < deadline, self._trouble()
            time.sleep(interval)
        return outcome

    def ask(self, path, port=8081):
        """The JSON of its REST endpoint, or an empty dictionary."""
        with closing(http.client.HTTPConnection(self.host.address, port, timeout=10)) as connection:
            try:
                self.host.call(connection.request, "GET", path)
                reply = connection.getresponse()
                return json.load(reply) if reply.status == 200 else {}
            except (OSError, http.client.HTTPException):
                return {}

    def remove(self):
        if self._process:
            self._process.kill()
            self._process.wait()
        buildah("rm", self.id)


class Engine:
    """Hosts on one network, and the containers and named volumes made on them."""

    def __init__(self, image, machines, shared, cleanup):
        self.image = image
        self.hosts = {host.name: host for host in machines}
        self._shared = shared
        self._cleanup = cleanup

    def create(self, host, **keywords):
        container = Container(self.image, self.hosts[host], **keywords)
        self._cleanup.callback(container.remove)
        return container

    def volume(self, name, target):
        """A named volume's folder. As in Docker, it starts as a copy of the image's, with its owner."""
        folder = self._shared / name
        if not folder.exists():
            folder.mkdir()
            helper = self.create(next(iter(self.hosts)), user="0", volumes=[f"{folder}:/volume"])
            helper.execute("cp", "-a", f"{target}/.", "/volume").check_returncode()
        return folder

    def folder(self, name, *files, **texts):
        """A folder to mount, which every host sees and every user reads."""
        folder = self._shared / name
        folder.mkdir()
        for file in files:
            shutil.copy(file, folder)
        for file, text in texts.items():
            (folder / file).write_text(text)
        for path in [folder, *folder.iterdir()]:
            path.chmod(0o755)
        return folder

    def up(self, services, name):
        """As `docker compose up NAME`. Returns each service's containers, once they are healthy."""
        started = {}
        for needed in services[name].get("depends_on", ()):
            started |= self.up(services, needed)
        service = services[name]
        replicas = service.get("deploy", {}).get("replicas")
        names = [name] if replicas is None else [f"{name}{number + 1}" for number in range(replicas)]
        started[name] = [self.start(service, host) for host in names]
        for container in started[name]:
            await_health(container, service["healthcheck"])
        return started

    def start(self, service, host, command=None, *, volumes=(), environment=None):
        """Starts one container of a compose service."""
        mounts = list(volumes)
        for volume in service["volumes"]:
            source, target = volume["source"], volume["target"]
            folder = self.volume(source, target) if volume["type"] == "volume" else source
            mounts.append(f"{folder}:{target}:{'ro' if volume.get('read_only') else 'rw'}")
        container = self.create(
            host,
            environment=service["environment"] | (environment or {}),
            volumes=mounts,
            user=service["user"],
            shm_size=service.get("shm_size", DEFAULT_SHM),
        )
        return container.start(command or service["command"], service["entrypoint"])


def await_health(container, check):
    kind, *command = check["test"]
    assert kind == "CMD"
    interval = seconds(check["interval"])
    patience = seconds(check["start_period"]) + check["retries"] * interval
    container.until(lambda: container.execute(*command).returncode == 0, patience, interval)


def seconds(duration):
    return sum(int(n) * {"m": 60, "s": 1}[unit] for n, unit in re.findall(r"(\d+)([ms])", duration))


@contextmanager
def engine(image, folder, *names):
    """Yields an Engine with a host for each name. The containers' logs stay in `folder`."""
    with ExitStack() as cleanup:
        # Hosts do not share /tmp.
        shared = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="flink-gpu-", dir="/var/tmp")))
        with hosts(folder, *names) as machines:
            yield Engine(image, machines, shared, cleanup)

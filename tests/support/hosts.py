"""Hosts in namespaces of the test's own, on a network that has no route to or from this machine's.

    with hosts(tmp_path, "head", "one") as (head, one):
        subprocess.run([*one.prefix, "ping", "-c1", "head"])

Each has its own address, name, process ids, boot id, /tmp, /dev/shm and home. Of this machine's /tmp it sees
only its own folder, the repository and Python's import path.
"""

import ctypes
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent.parent
TOOLS = ("ip", "unshare", "nsenter", "setpriv", "mount", "hostname")
CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    folder: Path  # at the same path for the test and the host, and its working directory
    _init: int
    _switch: int

    @property
    def prefix(self):
        """What to put before a command to run it here. Killing the process so started kills the command."""
        enter = ["nsenter", f"--target={self._init}", "--net", "--mount", "--uts", "--ipc", "--pid"]
        own = ["HOME=/tmp/home", "TMPDIR=/tmp", f"HOSTNAME={self.name}"]
        unset = [
            f"--unset={name}" for name in os.environ if name.startswith("XDG_") or "PROXY" in name.upper()
        ]
        return [*enter, "setpriv", "--pdeathsig=KILL", "env", f"--chdir={self.folder}", *unset, *own]

    def call(self, function, *arguments):
        """Calls a function of the test with this host's network. Names do not resolve, so pass addresses."""

        def inside():
            with open(f"/proc/{self._init}/ns/net") as network:
                if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"cannot enter the network of {self.name}")
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:  # only this thread changes networks
            return thread.submit(inside).result()

    def processes(self):
        """What runs here, with this machine's process ids."""
        own = os.readlink(f"/proc/{self._init}/ns/pid")
        return [process for process in psutil.process_iter() if _pid_namespace(process.pid) == own]

    def cut_off(self):
        """Drops its packets silently in both directions. Its processes go on, and no connection is reset."""
        _ip(self._switch, f"link set to-{self.name} nomaster")

    def reconnect(self):
        _ip(self._switch, f"link set to-{self.name} master switch")


@contextmanager
def hosts(folder, *names):
    """Yields a Host for each name (of up to 12 characters). Afterwards, all that runs on them is killed."""
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        pytest.skip(f"hosts in namespaces need {', '.join(missing)}")
    addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
    with ExitStack() as stack:
        switch = stack.enter_context(_namespaces([]))
        _ip(switch, "link add switch type bridge", "link set switch up", or_skip=True)
        made = []
        for name, address in addresses.items():
            own = Path(folder).resolve() / name
            init = stack.enter_context(_namespaces(_furnish(own, name, addresses)))
            _ip(switch, f"link add to-{name} type veth peer name eth0 netns {init}", or_skip=True)
            _ip(switch, f"link set to-{name} master switch up")
            _ip(init, f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up")
            made.append(Host(name, address, own, init, switch))
        yield made


def free_port(address="127.0.0.1"):
    with socket.create_server((address, 0)) as probe:
        return probe.getsockname()[1]


def _furnish(own, name, addresses):
    """Fills a host's folder, and returns the commands that put its parts in place."""
    scratch = own.with_name(f"{name}.tmp")
    (scratch / "home").mkdir(parents=True)
    (own / "etc").mkdir(parents=True)
    files = {
        "/etc/hosts": "127.0.0.1 localhost\n" + "".join(f"{at} {host}\n" for host, at in addresses.items()),
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
        "/proc/sys/kernel/random/boot_id": f"{uuid.uuid4()}\n",
    }
    commands = [["hostname", name], ["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]]
    for path, text in files.items():
        (own / "etc" / Path(path).name).write_text(text)
        commands.append(["mount", "--bind", own / "etc" / Path(path).name, path])
    needed = [Path(path).absolute() for path in (own, ROOT, sys.prefix, sys.base_prefix, *sys.path)]
    wanted = {path for path in needed if Path("/tmp") in path.parents and path.is_dir()}
    for path in sorted(wanted):
        if not wanted.intersection(path.parents):
            (scratch / path.relative_to("/tmp")).mkdir(parents=True)
            commands.append(["mount", "--bind", path, scratch / path.relative_to("/tmp")])
    return [*commands, ["mount", "--rbind", scratch, "/tmp"]]


@contextmanager
def _namespaces(commands):
    """Yields the id of a process that is the first in new namespaces, and has run the commands there.

    It waits for the end of its input, so even a killed test leaves nothing: with it the kernel kills the
    host's other processes, and then removes the mounts and links.
    """
    name = f"flink-gpu-{secrets.token_hex(6)}"
    script = "; ".join(
        ["set -e", *(shlex.join(map(str, line)) for line in commands), "echo ready; cat; exit"]
    )
    apart = ["unshare", "--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
    if refusal := subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True).stderr:
        pytest.skip(f"network namespaces cannot be made here: {refusal.strip()}")
    try:
        holder = subprocess.Popen(
            ["ip", "netns", "exec", name, *apart, "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        answer = holder.stdout.readline().strip()
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)  # the name only: the process keeps it
    with holder:
        if answer != "ready":
            pytest.skip(f"a host's namespaces cannot be made here: {answer}")
        (init,) = psutil.Process(holder.pid).children()
        try:
            yield init.pid
        finally:
            init.kill()


def _ip(pid, *commands, or_skip=False):
    command = ["nsenter", f"--target={pid}", "--net", "ip", "-batch", "-"]
    done = subprocess.run(command, input="\n".join(commands), capture_output=True, text=True)
    if done.returncode and or_skip:
        pytest.skip(f"this kernel cannot link namespaces: {done.stderr.strip()}")
    assert done.returncode == 0, done.stderr


def _pid_namespace(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:  # it has ended
        return None

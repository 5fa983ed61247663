"""Writes the container's Flink configuration, then runs `jobmanager`, `taskmanager` or any command.

The options are those of `flink-gpu cluster start`, with the container's addresses, and then the YAML in
FLINK_PROPERTIES and in FLINK_PROPERTIES_EXTRA. The second is for compose override files.
"""

import os
import socket
import sys
from pathlib import Path

from flink_gpu.operators.cluster_config import flink_home, parse_options, write_configuration

ROLES = ("jobmanager", "taskmanager")


def configure(role: str) -> None:
    job_manager = os.environ.get("JOB_MANAGER_RPC_ADDRESS", "jobmanager")
    options = {
        "jobmanager.rpc.address": job_manager,
        "rest.address": job_manager,
        # A container's interfaces reach only its own network; the compose file decides what is published.
        "jobmanager.bind-host": "0.0.0.0",
        "taskmanager.bind-host": "0.0.0.0",
        "rest.bind-address": "0.0.0.0",
        "blob.server.port": 6124,
        "taskmanager.rpc.port": 6122,
    }
    if role == "taskmanager":  # peers and gang ranks connect here, and a pod's name does not resolve
        options["taskmanager.host"] = os.environ.get("POD_IP") or socket.gethostbyname(socket.gethostname())
    for variable in ("FLINK_PROPERTIES", "FLINK_PROPERTIES_EXTRA"):
        options |= parse_options(os.environ.get(variable, ""))
    write_configuration(Path(os.environ["FLINK_CONF_DIR"]), options)


def main(command: list[str]) -> None:
    if not command:
        sys.exit("Usage: jobmanager | taskmanager | COMMAND [ARGUMENT...]")
    configure(command[0])
    scripts = flink_home() / "bin"
    os.environ["PATH"] += os.pathsep + str(scripts)  # for `flink` and `sql-client.sh`
    if command[0] in ROLES:
        command = [str(scripts / f"{command[0]}.sh"), "start-foreground", *command[1:]]
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])

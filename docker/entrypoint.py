"""Prepares the container's Flink configuration and plugins, then runs a role or any command.

/opt/flink/conf may be a read-only mount, or a file of the user's, so it is never written. Flink gets a copy
in the temporary folder, with the container's variables applied.
"""

import os
import re
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from flink_gpu.cluster import configuration
from flink_gpu.errors import SetupError
from flink_gpu.operators import flink_config

FLINK_HOME = Path(os.environ.get("FLINK_HOME", "/opt/flink"))
ROLES = {
    "jobmanager": "jobmanager.sh",
    "taskmanager": "taskmanager.sh",
    "standalone-job": "standalone-job.sh",
    "history-server": "historyserver.sh",
}
USAGE = f"Usage: {' | '.join(ROLES)} | COMMAND [ARGUMENT...]"
OPTION_VARIABLES = {
    "JOB_MANAGER_RPC_ADDRESS": "jobmanager.rpc.address",
    "TASK_MANAGER_NUMBER_OF_TASK_SLOTS": "taskmanager.numberOfTaskSlots",
}


def write_defaults() -> None:
    """Fills /opt/flink/conf when the image is built."""
    addresses = {
        "jobmanager.rpc.address": "jobmanager",
        "rest.address": "jobmanager",
        # A container's interfaces reach only its own network; whoever starts it decides what is published.
        "jobmanager.bind-host": "0.0.0.0",
        "taskmanager.bind-host": "0.0.0.0",
        "rest.bind-address": "0.0.0.0",
        "blob.server.port": 6124,
        "taskmanager.rpc.port": 6122,
    }
    options = configuration.write_configuration(FLINK_HOME / "conf", addresses)
    del options["taskmanager.host"]  # unset, it is the address from which the JobManager is reached
    flink_config.write_options(FLINK_HOME / "conf", options)


def options_from_variables() -> dict[str, Any]:
    options: dict[str, Any] = {
        key: os.environ[variable] for variable, key in OPTION_VARIABLES.items() if os.environ.get(variable)
    }
    for variable in ("FLINK_PROPERTIES", "FLINK_PROPERTIES_EXTRA"):
        given = flink_config.check_options(os.fsencode(os.environ.get(variable, "")), variable)
        for key, value in given.items():  # ${NAME} lets a password come from a secret of its own
            options[key] = os.path.expandvars(value) if isinstance(value, str) else value
    if "jobmanager.rpc.address" in options:
        options.setdefault("rest.address", options["jobmanager.rpc.address"])
    return options


def configure(role: str) -> None:
    copy = Path(tempfile.gettempdir(), "flink-conf")
    source = Path(os.environ.get("FLINK_CONF_DIR") or copy).absolute()
    if source == copy:
        source = FLINK_HOME / "conf"
    if not (source / "config.yaml").exists():
        raise SetupError(
            f"{source} has no config.yaml. Add one to what is mounted there (Flink 2 does not read "
            "flink-conf.yaml), or mount single files and pass options in FLINK_PROPERTIES."
        )
    options = configuration.installation_options() | flink_config.read_options(source)
    if role == "taskmanager" and os.environ.get("POD_IP"):
        options.setdefault("taskmanager.host", os.environ["POD_IP"])
    options |= options_from_variables()

    # Links, so that log4j sees a ConfigMap change. Without a file of its own, it would log nothing.
    stock = (flink_config.flink_home() / "conf").glob("log4j*.properties")
    files = {file.name: file for file in [*stock, *source.glob("[!.]*")] if file.name != "config.yaml"}
    try:
        copy.mkdir(exist_ok=True)
        for name, file in files.items():
            link(copy / name, file)
        flink_config.write_options(copy, options)
    except OSError as error:
        raise SetupError(
            f"{copy} cannot be written: {error.strerror}. Mount a writable volume at {copy.parent}."
        ) from None
    os.environ["FLINK_CONF_DIR"] = str(copy)


def enable_plugins() -> None:
    """Links each jar that ENABLE_BUILT_IN_PLUGINS names from opt/ into a folder of its own in plugins/."""
    offered = {jar.name: jar for jar in sorted(FLINK_HOME.glob("opt/*.jar"))}
    for name in re.findall(r"[^;\s]+", os.environ.get("ENABLE_BUILT_IN_PLUGINS", "")):
        if name not in offered:
            raise SetupError(
                f"ENABLE_BUILT_IN_PLUGINS names {name}, which is not in {FLINK_HOME / 'opt'}. "
                f"Add it to the image, or choose from these, separated by ';': {', '.join(offered)}"
            )
        folder = FLINK_HOME / "plugins" / offered[name].stem
        try:
            folder.mkdir(exist_ok=True)
            link(folder / name, offered[name])
        except OSError as error:
            raise SetupError(
                f"ENABLE_BUILT_IN_PLUGINS cannot write {folder}: {error.strerror}. Run as user 9999, "
                "mount a writable volume there, or link the jar in an image of your own."
            ) from None


def link(path: Path, target: Path) -> None:
    """A restarted container has its links already."""
    if path.resolve() != target.resolve():
        path.unlink(missing_ok=True)
        path.symlink_to(target)


def main(command: list[str]) -> None:
    if not command:
        sys.exit(USAGE)
    if command == ["help"]:
        print(USAGE)
        return
    try:
        configure(command[0])
        enable_plugins()
    except SetupError as error:
        sys.exit(str(error))
    if command[0] in ROLES:
        command = [str(FLINK_HOME / "bin" / ROLES[command[0]]), "start-foreground", *command[1:]]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}\n{USAGE}")


if __name__ == "__main__":
    main(sys.argv[1:])

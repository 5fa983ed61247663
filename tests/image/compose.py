"""The compose files, as Docker Compose resolves them. That needs no engine."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
MISSING = "Docker Compose is not installed (conda-forge has it as docker-compose)"


@functools.cache
def compose_command():
    for command in (["docker", "compose"], ["docker-compose"]):
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True).returncode
        ):
            return command
    return None


def services(*files, **variables):
    flags = [part for file in files for part in ("-f", file)]
    reply = subprocess.check_output(
        [*compose_command(), *flags, "--profile", "demo", "config", "--format", "json"],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], "HOME": str(Path.home()), **variables},
        text=True,
    )
    return json.loads(reply.replace("$$", "$"))["services"]  # its output is a compose file again

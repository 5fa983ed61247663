"""Finding Java and the bridge jar, before any JVM starts."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from flink_gpu.errors import SetupError

JAVA_VERSION = 17
_ADVICE = f"Install a JDK {JAVA_VERSION} (such as openjdk-17-jdk-headless), or set JAVA_HOME to one."


def jar_path() -> Path:
    jar = Path(__file__).resolve().parents[1] / "jars" / "flink-gpu.jar"
    if not jar.exists():
        raise SetupError(f"{jar} is missing. Build it with `make jar`, or install with `pip install .`.")
    return jar


@cache
def check_java() -> tuple[str, int]:
    """The Java that Flink will start, and its version."""
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=str(Path(home, "bin")) if home else None)
    if java is None:
        raise SetupError(
            f"No java was found {f'in JAVA_HOME ({home})' if home else 'on the PATH'}. {_ADVICE}"
        )
    reply = subprocess.run([java, "-version"], capture_output=True, text=True)
    found = re.search(r'version "(?:1\.)?(\d+)', reply.stderr + reply.stdout)
    if found is None or int(found[1]) < JAVA_VERSION:
        raise SetupError(f"{java} is Java {found[1] if found else 'of no known version'}. {_ADVICE}")
    return java, int(found[1])


def collector_flags() -> str:
    """Flags for a JVM that moves rows, unless the user has chosen how it collects garbage.

    The default collector's heap grows with the number of rows, though each dies at once.
    """
    from pyflink.pyflink_gateway_server import get_jvm_opts, prepare_environment_variables

    variables = dict(os.environ)
    prepare_environment_variables(variables)
    chosen = get_jvm_opts(variables)
    chosen += [variables.get(name, "") for name in ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS")]
    return "" if re.search(r"Use\w+GC|-Xmn|NewSize", " ".join(chosen)) else "-XX:+UseParallelGC -Xmn192m"

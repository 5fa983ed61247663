"""Finding Java and the bridge jar, before any JVM starts."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from flink_gpu.errors import SetupError
from flink_gpu.operators import class_archive
from flink_gpu.operators.flink_config import conf_folder, flink_home, read_options, stock_java_flags

JAVA_VERSION = 17
_LOGGING = "log4j-cli.properties"
_HADOOP_SETTINGS = "/etc/hadoop/conf"
_OPTIONS_FOR_JAVA = ("env.java.opts", "env.java.opts.all", "env.java.default-opts.all")
_VARIABLES_FOR_JAVA = ("FLINK_ENV_JAVA_OPTS", "JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS")
_TUNING = {
    # The default collector's heap grows with the number of rows, though each dies at once.
    r"Use\w+GC|-Xmn|NewSize": "-XX:+UseParallelGC -Xmn192m",
    # Ten times Java's own. Code that runs for each row still gets there at once, but starting Flink does not.
    r"Tier|CompileThreshold": "-XX:Tier4InvocationThreshold=50000 -XX:Tier4MinInvocationThreshold=6000 "
    "-XX:Tier4CompileThreshold=150000 -XX:Tier4BackEdgeThreshold=400000",
}
_ADVICE = f"Install a JDK {JAVA_VERSION} (such as openjdk-17-jdk-headless), or set JAVA_HOME to one."


def jar_path() -> Path:
    jar = Path(__file__).resolve().parents[1] / "jars" / "flink-gpu.jar"
    if not jar.exists():
        raise SetupError(f"{jar} is missing. Build it with `make jar`, or install with `pip install .`.")
    return jar


def python_jars() -> list[Path]:
    """Flink's operators for Python UDFs, which are not among a cluster's own classes."""
    return list(_home().glob("opt/flink-python*.jar"))


def find_java(home: str | None = None) -> str:
    """The program in `home`, else in JAVA_HOME, else on the PATH."""
    home = home or os.environ.get("JAVA_HOME")
    if java := shutil.which("java", path=str(Path(home, "bin")) if home else None):
        return java
    raise SetupError(f"No java was found {f'in {home}/bin' if home else 'on the PATH'}. {_ADVICE}")


@cache
def check_java() -> tuple[str, int]:
    """The Java that Flink will start, and its version."""
    java = find_java()
    reply = subprocess.run([java, "-version"], capture_output=True, text=True)
    found = re.search(r'version "(?:1\.)?(\d+)', reply.stderr + reply.stdout)
    if found is None or int(found[1]) < JAVA_VERSION:
        raise SetupError(f"{java} is Java {found[1] if found else 'of no known version'}. {_ADVICE}")
    return java, int(found[1])


def java_flags() -> str:
    """The flags of a JVM that may run embedded jobs."""
    return _flags_beside(_chosen_flags(read_options(conf_folder())))


def launch_variables() -> dict[str, str]:
    """What PyFlink's JVM needs beside the user's settings, whose FLINK_CONF_DIR replaces all of Flink's."""
    java, stock, folder = Path(check_java()[0]), flink_home() / "conf", conf_folder()
    chosen = _chosen_flags(own := read_options(folder))
    flags, class_path = _flags_beside(chosen), _class_path()
    if not re.search(r"Xshare|SharedArchive|ArchiveClasses|AOTCache", flags + chosen):
        files = [java.resolve(), jar_path(), *sorted(_home().glob("lib/*.jar"))]
        flags += " " + class_archive.flags_for(files, flags + class_path)
    found = {"JVM_ARGS": flags, "HADOOP_CLASSPATH": class_path}
    if not own:  # PyFlink cannot read a file without settings.
        found["FLINK_CONF_DIR"] = str(stock)
    if "LOG4J_PROPERTIES" not in os.environ and not (folder / _LOGGING).exists():
        found["LOG4J_PROPERTIES"] = str(stock / _LOGGING)
    return found


def _class_path() -> str:
    """Only through this variable can the jar join Flink's own, where its classes outlive each job."""
    hadoop = os.environ.get("HADOOP_CLASSPATH")
    # PyFlink would look there by itself if the variable were unset.
    if hadoop is None and "HADOOP_CONF_DIR" not in os.environ and os.path.isdir(_HADOOP_SETTINGS):
        hadoop = _HADOOP_SETTINGS
    return os.pathsep.join(filter(None, [str(jar_path()), hadoop]))


def _home() -> Path:
    return Path(os.environ.get("FLINK_HOME") or flink_home())


def _chosen_flags(options: Mapping[str, Any]) -> str:
    """Those that the user gives Java in other ways than JVM_ARGS."""
    chosen = [str(value) for key, value in options.items() if key in _OPTIONS_FOR_JAVA]
    return " ".join([*chosen, *(os.environ.get(name, "") for name in _VARIABLES_FOR_JAVA)])


def _flags_beside(chosen: str) -> str:
    """Flags for a JVM that moves rows, except where the user has chosen otherwise."""
    tuning = " ".join(flags for pattern, flags in _TUNING.items() if not re.search(pattern, chosen))
    return " ".join([stock_java_flags(), os.environ.get("JVM_ARGS", tuning)])

"""`flink-gpu sql`: Flink's own SQL client, with the jars and options that it needs."""

import hashlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Annotated, Any

import typer

from flink_gpu.cli.flink_options import Cluster, FlinkOptions, parse
from flink_gpu.errors import SetupError
from flink_gpu.operators.flink_config import conf_folder, flink_home, read_options, write_options, write_whole
from flink_gpu.operators.java import check_java, jar_path, java_flags
from flink_gpu.storage.downloads import fetch
from flink_gpu.storage.user_cache import cache_folder

_MAVEN = "https://repo.maven.apache.org/maven2"
_GATEWAY = "flink-sql-gateway"
_PREPARATION = "LOAD MODULE gpu;\nCREATE CATALOG gpu WITH ('type' = 'gpu');\n"


def sql(
    file: Annotated[
        Path | None, typer.Option("--file", "-f", exists=True, dir_okay=False, help="A script to run.")
    ] = None,
    jars: Annotated[
        list[Path] | None,
        typer.Option("--jar", exists=True, help="Another jar, such as a connector. Repeatable."),
    ] = None,
    cluster: Cluster = None,
    options: FlinkOptions = None,
) -> None:
    """Start Flink's SQL client. Jobs run inside it, or on --cluster. A script that fails exits with 1."""
    check_java()
    cache = cache_folder("sql")
    cache.mkdir(parents=True, exist_ok=True)
    class_path = [jar_path(), *_gateway(cache), *filter(None, [os.environ.get("HADOOP_CLASSPATH")])]
    # Else a script's next statement would miss an insert's rows, and its end would cut the insert short.
    waiting = {} if file is None else {"table.dml-sync": "true"}
    # Asking a cluster starts a JVM, which lives as long as the process that started it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent) as apart:
        settings = apart.submit(_client_options, cluster, waiting | parse(options)).result()
    with tempfile.TemporaryDirectory(prefix="flink-gpu-sql.") as folder:
        write_options(Path(folder), settings)
        shutil.copy(flink_home() / "conf" / "log4j-cli.properties", folder)
        command: list[str | Path] = ["bash", flink_home() / "bin" / "sql-client.sh"]
        # The client takes only paths that are valid as URIs, so it gets links with plain names.
        for number, jar in enumerate([jar_path(), *(jars or ())]):
            (link := Path(folder, f"{number}.jar")).symlink_to(jar.absolute())
            command += ["--jar", link]
        # A script prepares its own session, as it must in any client.
        (script := Path(folder, "script.sql")).write_text(
            _PREPARATION if file is None else file.read_text("utf-8-sig"), "utf-8"
        )
        command += ["--init" if file is None else "--file", script]
        variables = {
            "FLINK_LOG_DIR": str(cache),
            **os.environ,
            "JVM_ARGS": java_flags(),
            "FLINK_HOME": str(flink_home()),
            "FLINK_CONF_DIR": folder,
            "HADOOP_CLASSPATH": os.pathsep.join(map(str, class_path)),
        }
        raise typer.Exit(_run([str(part) for part in command], variables, is_script=file is not None))


def _end_with_parent() -> None:
    """A pool's process whose parent is killed would wait for work forever."""

    def watch(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def _client_options(cluster: str | None, given: dict[str, str]) -> dict[str, Any]:
    from flink_gpu.operators.environment import for_any_cluster, job_options, remote_options

    stored = for_any_cluster(read_options(conf_folder()))
    options = job_options(stored, remote_options(cluster), given, is_embedded=cluster is None)
    options["execution.target"] = "gpu-" + options.get("execution.target", "local").removeprefix("gpu-")
    # The client's own endpoint would take rest.bind-port too. An embedded job falls back on rest.port.
    if options.pop("rest.bind-port", None) == "0":
        options["rest.port"] = 0
    options["sql-gateway.endpoint.rest.bind-address"] = "127.0.0.1"  # Else it takes statements from any host.
    options.setdefault("python.client.executable", sys.executable)
    return options


def _gateway(cache: Path) -> list[Path]:
    """The jar that the client needs and Flink's pip package lacks, unless it has been added there."""
    if any(flink_home().glob(f"opt/{_GATEWAY}-*.jar")):
        return []
    version = next(flink_home().glob("lib/flink-dist-*.jar")).stem.removeprefix("flink-dist-")
    jar = cache / f"{_GATEWAY}-{version}.jar"
    if not jar.exists():
        url = f"{_MAVEN}/org/apache/flink/{_GATEWAY}/{version}/{jar.name}"
        typer.echo(f"Downloading {url}", err=True)
        advice = f"Fetch the jar yourself, to {jar}."
        content, checksum = fetch(url, advice), fetch(f"{url}.sha1", advice)
        if hashlib.sha1(content).hexdigest().encode() not in checksum:
            raise SetupError(f"{url} fails its checksum, and was not kept. Try again.")
        write_whole(jar, content)
    return [jar]


def _run(command: list[str], variables: dict[str, str], *, is_script: bool) -> int:
    """The client exits with 0 after a script's error, which only its output shows."""
    has_failed = False
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE if is_script else None) as client:
        # The terminal sends Ctrl-C to the client too, which then ends only its statement.
        handlers = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: client.terminate()),
        }
        try:
            for line in client.stdout or ():
                has_failed |= b"[ERROR] Could not execute" in line
                typer.echo(line, nl=False)
            return client.wait() or int(has_failed)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

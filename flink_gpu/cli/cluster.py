"""`flink-gpu cluster`: a multi-process Flink cluster on this machine, without Docker."""

import dataclasses
import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from flink_gpu.cli.flink_options import FlinkOptions, parse
from flink_gpu.cluster.local import LocalCluster
from flink_gpu.errors import UsageError
from flink_gpu.storage.user_cache import cache_folder

app = typer.Typer(help="Run a JobManager and TaskManagers on this machine.", no_args_is_help=True)

Folder = Annotated[
    Path,
    typer.Option(
        "--dir",
        default_factory=lambda: cache_folder("cluster"),
        show_default="~/.cache/flink-gpu/cluster",
        help="Folder for the configuration, logs and pid files.",
    ),
]


@app.command()
def start(
    folder: Folder,
    task_managers: Annotated[int, typer.Option(help="TaskManager processes.")] = 2,
    slots: Annotated[int, typer.Option(help="Slots in each TaskManager.")] = 2,
    port: Annotated[int, typer.Option(help="REST and web port on 127.0.0.1; 0 takes a free one.")] = 8081,
    options: FlinkOptions = None,
) -> None:
    """Start a cluster on loopback, and return when it is ready."""
    cluster = LocalCluster.start(folder, task_managers, slots, port, parse(options))
    typer.echo(f"Running at http://{cluster.address} (TaskManagers: {task_managers}, slots each: {slots})")
    typer.echo(f'Python:     gpu.environment(cluster="{cluster.address}")')
    typer.echo(f"Flink CLI:  export FLINK_CONF_DIR={shlex.quote(str(cluster.conf_dir))}")
    typer.echo(f"Logs:       {cluster.log_dir}")


@app.command()
def status(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the cluster's TaskManagers, slots and jobs. Exits with 1 unless it answers."""
    cluster = LocalCluster.open(folder)
    state = cluster.status()
    if as_json:
        extra = {"conf_dir": str(cluster.conf_dir), "task_manager_pids": cluster.task_manager_pids}
        typer.echo(json.dumps(dataclasses.asdict(state) | extra))
    elif state.responding:
        typer.echo(f"Running at http://{state.address}")
        typer.echo(f"TaskManagers: {state.task_managers} (pids {cluster.task_manager_pids})")
        typer.echo(f"Slots:        {state.free_slots} free of {state.slots}")
        typer.echo(f"Jobs:         {state.running_jobs} running")
    elif state.running:
        typer.echo(f"The JobManager runs but does not answer. {state.problem} See {cluster.log_dir}.")
    elif cluster.task_manager_pids:
        typer.echo(f"The JobManager has died; see {cluster.log_dir}. `stop` ends the TaskManagers it left.")
    else:
        typer.echo("Not running.")
    if not state.responding:
        raise typer.Exit(1)


@app.command()
def stop(folder: Folder) -> None:
    """Stop the cluster and its jobs. Logs and persisted tables stay."""
    try:
        cluster = LocalCluster.open(folder)
    except UsageError:
        typer.echo(f"No cluster has been started in {folder}.")
        return
    was_running = cluster.job_manager_pid is not None or cluster.task_manager_pids
    cluster.stop()
    typer.echo("Stopped." if was_running else "Not running.")

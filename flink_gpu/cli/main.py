"""The `flink-gpu` command."""

from __future__ import annotations

import sys

import typer

from flink_gpu import __version__
from flink_gpu.cli import cache, cluster, demo, doctor, embed, recommend, sql
from flink_gpu.errors import FlinkGpuError
from flink_gpu.operators.java import jar_path

app = typer.Typer(
    help="GPUs inside Apache Flink.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(doctor.doctor)
app.command()(sql.sql)
app.add_typer(embed.app, name="embed")
app.add_typer(recommend.app, name="recommend")
app.add_typer(cache.app, name="cache")
app.add_typer(cluster.app, name="cluster")


@app.command()
def jar() -> None:
    """Print the path of the jar that SQL and Java jobs need."""
    print(jar_path())


@app.command()
def version() -> None:
    """Print the version."""
    print(__version__)


def main() -> None:
    try:
        app()
    except FlinkGpuError as error:
        sys.exit(f"flink-gpu: {error}")


if __name__ == "__main__":
    main()

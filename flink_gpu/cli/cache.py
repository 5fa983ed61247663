"""`flink-gpu cache`: the named persisted tables. No JVM is started."""

from __future__ import annotations

import os
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from flink_gpu.errors import StorageError, UsageError
from flink_gpu.operators.flink_config import read_options

if TYPE_CHECKING:
    from flink_gpu.storage.block_store import BlockStore

app = typer.Typer(help="List and drop persisted tables.", no_args_is_help=True)

Location = Annotated[
    str | None,
    typer.Option("--dir", help="The folder or URI. Unset, gpu.persist.dir as Flink's files have it."),
]


@app.command("list")
def list_tables(location: Location = None) -> None:
    """Show each named table's rows, size and columns, and what is kept for savepoints."""
    from flink_gpu.runtime.types import describe_columns
    from flink_gpu.storage.cleanup import collect

    store = _store(location)
    collect(store)
    listing = Table("name", "version", "rows", "size", "level", "changed", "key", "columns", box=None)
    for name in store.names():
        try:
            with store.resolve(name) as table:
                listing.add_row(
                    Text(name),
                    str(table.version),
                    f"{table.rows:,}",
                    decimal(sum(block.bytes for block in table.blocks)),
                    table.level,
                    f"{datetime.fromtimestamp(table.created):%Y-%m-%d %H:%M}",
                    Text(", ".join(table.key)),
                    Text(describe_columns(table.schema)),
                )
        except StorageError as failure:
            listing.add_row(Text(name), *[""] * 6, Text(str(failure)))
    Console().print(listing if listing.rows else "No tables are persisted under a name.")
    for job in sorted({job for _, _, job in _kept(store)}):
        print(
            f"Blocks are kept for a savepoint or checkpoint of job {job}. `cache release {job}` frees them."
        )


@app.command()
def drop(names: list[str], location: Location = None) -> None:
    """Remove named tables. Programs that are reading one finish first."""
    from flink_gpu.storage.cleanup import collect

    store = _store(location)
    for name in names:
        store.drop(name)
        print(f"Dropped {name}.")
    collect(store)


@app.command()
def release(job: str, location: Location = None) -> None:
    """Stop keeping blocks for a job's savepoints and checkpoints, which may then no longer be restored."""
    from flink_gpu.storage import leases
    from flink_gpu.storage.cleanup import collect

    store = _store(location)
    if not (own := [(generation, holder) for generation, holder, owner in _kept(store) if owner == job]):
        raise UsageError(f"Nothing is kept for the job {job!r}. `flink-gpu cache list` shows the jobs.")
    for generation, holder in own:
        leases.let_go(store.leases, generation, holder)
    collect(store)
    print(f"Released the blocks of job {job}.")


def _kept(store: BlockStore) -> list[tuple[str, str, str]]:
    from flink_gpu.storage import leases

    return [(*each, leases.job_of(store.leases, *each)) for each in leases.kept(store.leases)]


def _store(location: str | None) -> BlockStore:
    from flink_gpu.storage.location import open_store

    return open_store(location or _flink_settings().get("gpu.persist.dir"))


def _flink_settings() -> dict[str, Any]:
    folder = os.environ.get("FLINK_CONF_DIR")
    return read_options(Path(folder)) if folder and Path(folder, "config.yaml").exists() else {}

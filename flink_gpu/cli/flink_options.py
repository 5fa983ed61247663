"""The options of every command that starts Flink."""

from typing import TYPE_CHECKING, Annotated

import typer

import flink_gpu as gpu
from flink_gpu.errors import UsageError

if TYPE_CHECKING:
    from pyflink.table import StreamTableEnvironment

Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Restarts = Annotated[int | None, typer.Option(help="How often training starts again after a failure.")]
Cluster = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A Flink session cluster.")]
FlinkOptions = Annotated[
    list[str] | None, typer.Option("-D", metavar="KEY=VALUE", help="A Flink option. Repeatable.")
]


def parse(options: list[str] | None) -> dict[str, str]:
    config = {}
    for option in options or []:
        key, equals, value = option.partition("=")
        if not (key.strip() and equals):
            raise UsageError(f"-D takes KEY=VALUE, as in -D gpu.device=cpu, not {option!r}.")
        config[key.strip()] = value
    return config


def environment(parallelism: int, cluster: str | None, options: list[str] | None) -> "StreamTableEnvironment":
    """A parallelism of 1 is every command's default, so `-D parallelism.default` goes before it."""
    config = parse(options)
    is_left_to_config = parallelism == 1 and "parallelism.default" in config
    return gpu.environment(None if is_left_to_config else parallelism, cluster=cluster, config=config)

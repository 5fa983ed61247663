"""A flag for each of a trainer's settings."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Annotated

import typer

from flink_gpu.compute.fitting.settings import Settings, help_of

Command = Callable[..., None]


def with_settings(panels: dict[str, type[Settings]]) -> Callable[[Command], Command]:
    """Replace a command's `**settings` by flags, which its help lists under the name of their panel."""

    def add_flags(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [own for own in signature.parameters.values() if own.kind is not own.VAR_KEYWORD]
        for panel, settings in panels.items():
            parameters += [_flag(field, panel) for field in dataclasses.fields(settings)]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return add_flags


def _flag(field: dataclasses.Field, panel: str) -> inspect.Parameter:
    kind, default = field.metadata["kind"], field.default
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else str(default)
    option = typer.Option(
        help=help_of(field), show_default=default is not None and shown, rich_help_panel=panel
    )
    annotation = Annotated[(str if kind is tuple else kind) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

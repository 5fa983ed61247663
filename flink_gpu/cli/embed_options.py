"""Options of `flink-gpu embed` that are generated: the training settings, and any option from a TOML file."""

import dataclasses
import difflib
import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gnn.config import EncoderConfig
from flink_gpu.errors import UsageError

_PATH_OPTIONS = {"edges", "validation", "test", "known", "output", "warm_start", "report", "folder"}
_PATH_OPTIONS |= {"features", "labels", "swap_dir"}


def with_training_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's `**settings` by a flag for each field of `TrainingConfig` and `EncoderConfig`."""
    signature = inspect.signature(command)
    parameters = [own for own in signature.parameters.values() if own.kind is not own.VAR_KEYWORD]
    for setting in (*dataclasses.fields(TrainingConfig), *dataclasses.fields(EncoderConfig)):
        rules = setting.metadata
        option = typer.Option(
            help=rules["help"] + (f" One of: {', '.join(rules['choices'])}." if "choices" in rules else ""),
            show_default=False if setting.default is None else str(setting.default),
            rich_help_panel="Encoder settings"
            if setting.name in EncoderConfig.names()
            else "Training settings",
        )
        optional = rules["kind"] | None
        annotation = Annotated[optional, option]  # type: ignore[valid-type]
        parameters.append(
            inspect.Parameter(
                setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _take_defaults(context: typer.Context, path: Path | None) -> Path | None:
    """Make the file's values the command's defaults, so that flags override them."""
    if path is None:
        return None
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    commands = ("preprocess", "train", "eval", "predict", "export")
    if any(isinstance(value, dict) for value in values.values()):
        for key, value in values.items():
            if key not in commands or not isinstance(value, dict):
                raise UsageError(
                    f"{path}: {key!r} is outside the tables [{'], ['.join(commands)}]. Move it into one."
                )
        values = values.get(context.command.name or "", {})
    parameters = {_key(parameter.opts[0]): parameter for parameter in context.command.params}
    del parameters["config"]
    context.default_map = {}
    for key, value in values.items():
        name = _key(key)
        if name not in parameters:
            close = difflib.get_close_matches(name, list(parameters), n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "The keys are the command's flags."
            raise UsageError(f"{path}: `embed {context.command.name}` has no option {key!r}. {hint}")
        texts = [
            _as_flag(name, part, path.parent) for part in (value if isinstance(value, list) else [value])
        ]
        context.default_map[parameters[name].name or name] = (
            texts if parameters[name].multiple else ",".join(texts)
        )
    return path


def _key(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_").lower()


def _as_flag(name: str, value: Any, folder: Path) -> str:
    """As text, a value is checked as its flag would be. As a number, 8.5 would be cut to fit an integer."""
    text = str(value)
    return str(folder / Path(text).expanduser()) if name in _PATH_OPTIONS and "://" not in text else text


ConfigFile = Annotated[
    Path | None,
    typer.Option(help="A TOML file of options. Flags override it.", is_eager=True, callback=_take_defaults),
]

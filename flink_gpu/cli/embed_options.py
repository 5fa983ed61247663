"""Taking the options of `flink-gpu embed` from a TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from flink_gpu.checks import suggestion
from flink_gpu.errors import UsageError

_PATH_OPTIONS = {"edges", "validation", "test", "known", "output", "warm_start", "report", "folder"}
_PATH_OPTIONS |= {"features", "labels", "swap_dir", "queries"}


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
    commands = ("preprocess", "train", "eval", "predict", "top-k", "export")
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
            hint = suggestion(name, parameters, "The keys are the command's flags.")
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

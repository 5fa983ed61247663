"""Where Flink and its config.yaml lie, and reading and writing that file as Flink does."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from flink_gpu.errors import SetupError


class _Loader(yaml.SafeLoader):
    """Flink reads YAML 1.2. PyYAML's 1.1 would make false of `off`, and numbers of 0123 and 12:30."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


class _Dumper(yaml.SafeDumper):
    """Also quotes the strings that only YAML 1.2 takes for numbers, such as 089 and 1e5."""


for _tag, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "0|-?[1-9][0-9]*",
    "float": r"-?[0-9]+\.[0-9]+",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[.0-9][-+.0-9eEo]*$"), None)


def flink_home() -> Path:
    """The Flink distribution inside the pip package, found without importing it."""
    spec = importlib.util.find_spec("pyflink")
    for folder in (spec and spec.submodule_search_locations) or ():
        if any(Path(folder, "lib").glob("flink-dist*.jar")):
            return Path(folder)
    raise SetupError("Flink's jars were not found. Run: pip install 'apache-flink>=2.2.1,<2.4'")


def conf_folder() -> Path:
    return Path(os.environ.get("FLINK_CONF_DIR") or flink_home() / "conf")


def stock_java_flags() -> str:
    """Those with which Flink opens Java's modules to itself."""
    return read_options(flink_home() / "conf")["env.java.opts.all"]


def parse_options(text: str) -> dict[str, Any]:
    """YAML, nested or not, as dotted keys."""
    return dict(flatten(yaml.load(text, _Loader) or {}))


def read_options(conf_dir: Path) -> dict[str, Any]:
    """The options in a configuration folder's config.yaml."""
    file = conf_dir / "config.yaml"
    try:
        content = file.read_bytes()
    except OSError as error:
        raise SetupError(f"{file} cannot be read: {error.strerror}. Mend or unset FLINK_CONF_DIR.") from None
    return check_options(content, str(file))


def check_options(content: bytes, source: str) -> dict[str, Any]:
    """The options in a user's YAML, or an error that names `source`."""
    try:
        return parse_options(content.decode("utf-8-sig"))
    except (AttributeError, ValueError, yaml.YAMLError) as error:
        detail = "" if isinstance(error, AttributeError) else f"\n{error}"
        raise SetupError(
            f"{source} is not YAML with lines such as `parallelism.default: 2`.{detail}"
        ) from None


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def write_options(conf_dir: Path, options: Mapping[str, Any]) -> None:
    text = yaml.dump(dict(options), Dumper=_Dumper, width=sys.maxsize, allow_unicode=True)
    write_whole(conf_dir / "config.yaml", text.encode())


def write_whole(file: Path, content: bytes) -> None:
    """Replaces a file of Flink's in one step. `storage/replacing.py` would make a command load PyArrow."""
    unfinished = file.with_name(f".{file.name}.{os.getpid()}")
    unfinished.write_bytes(content)
    unfinished.replace(file)

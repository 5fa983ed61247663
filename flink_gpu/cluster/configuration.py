"""The Flink configuration folder that the local cluster and the Docker image share."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flink_gpu.operators.flink_config import (
    flatten,
    flink_home,
    parse_options,
    read_options,
    stock_java_flags,
    write_options,
)

SHARED_OPTIONS = Path(__file__).with_name("cluster.yaml")


def installation_options() -> dict[str, Any]:
    """What any configuration needs to run on this Java and this Python."""
    return {
        # Moved aside, they survive a user's env.java.opts.all.
        "env.java.default-opts.all": stock_java_flags(),
        **dict.fromkeys(
            ("gpu.python.executable", "python.executable", "python.client.executable"), sys.executable
        ),
    }


def write_configuration(conf_dir: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Fills `conf_dir` with Flink's defaults, then the shared options, then `overrides`; returns them all."""
    stock = flink_home() / "conf"
    options = read_options(stock)
    del options["env.java.opts.all"]
    options |= installation_options() | parse_options(SHARED_OPTIONS.read_text())
    for key, value in flatten(overrides):
        options[key] = os.fspath(value) if isinstance(value, os.PathLike) else value

    conf_dir.mkdir(parents=True, exist_ok=True)
    for logging in stock.glob("log4j*.properties"):
        shutil.copyfile(logging, conf_dir / logging.name)
    write_options(conf_dir, options)
    return options

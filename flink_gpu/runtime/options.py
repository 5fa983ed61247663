"""The `gpu.` options. They are declared once, in options.json, which the jar ships too."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from importlib import resources
from typing import Any

from flink_gpu.checks import check_size, suggestion
from flink_gpu.errors import UsageError

DECLARED: dict[str, dict[str, Any]] = json.loads(
    resources.files(__package__).joinpath("options.json").read_text()
)

_SECONDS = {"": 1e-3, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(\d+)\s*([a-z]*)", text.lower())
    if match is None or match[2] not in _SECONDS:
        raise ValueError(text)
    return int(match[1]) * _SECONDS[match[2]]


def _within(value: float, low: float, high: float) -> Any:
    if not low <= value <= high:
        raise ValueError(value)
    return value


def seconds_of(duration: object, name: str) -> float:
    """The length of a `timedelta`, or of a duration as options write it."""
    if isinstance(duration, timedelta) and duration >= timedelta(0):
        return duration.total_seconds()
    with suppress(ValueError):
        if isinstance(duration, str) and not duration.strip().isdecimal():
            return _seconds(duration.strip())
    raise UsageError(f"{name} must be a duration such as '30 s', or a timedelta, not {duration!r}.")


def check_device(name: object) -> str:
    """Return `name` where it is a device that can be asked for."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(name)):
        raise UsageError(f"Unknown device {name!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.")
    return str(name)


_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "text": (str, "text"),
    "device": (check_device, "'auto', 'cpu', 'cuda' or 'cuda:N'"),
    "flag": (lambda text: bool(["false", "true"].index(text.lower())), "'true' or 'false'"),
    "count": (lambda text: _within(int(text), 1, 2**31 - 1), "a positive whole number"),
    "probability": (lambda text: _within(float(text), 0, 1), "a number from 0 to 1"),
    "size": (lambda text: check_size(text, "size", 0), "a size such as '512 mb'"),
    "duration": (_seconds, "a duration such as '30 s'"),
}


class Options:
    """Checked option values: sizes in bytes, durations in seconds, None where unset."""

    def __init__(self, given: Mapping[str, str] | None = None) -> None:
        self.given = dict(given or {})
        for key in self.given.keys() - DECLARED.keys():
            hint = suggestion(key, DECLARED, "See docs/configuration.md.")
            raise UsageError(f"Unknown option {key!r}. {hint}")
        self._values = {key: self._parse(key) for key in DECLARED}

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def _parse(self, key: str) -> Any:
        declared = DECLARED[key]
        text = self.given.get(key, declared["default"])
        if text is None:
            return None
        parse, expected = _PARSERS[declared["type"]]
        try:
            value = parse(text.strip())
            if "range" in declared:
                low, high = declared["range"]
                expected += f", from {low} to {high}"
                _within(value, parse(low), parse(high))
        except ValueError:
            raise UsageError(f"Option {key!r} is {text!r}, but must be {expected}.") from None
        return value

"""A trainer's settings, as a dataclass. Their checks, the command's flags and SQL's help derive from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, Self

from flink_gpu import checks
from flink_gpu.errors import UsageError

CUSTOM_MODEL = "custom"
"""The setting `model`, where that is the user's own torch module."""
PRECISIONS = ("bf16", "tf32", "fp32")
_CHECKS: dict[type, Callable[..., Any]] = {
    int: checks.check_count,
    float: checks.check_number,
    bool: checks.check_flag,
    str: checks.check_choice,
}


def setting(
    default: Any, kind: type, text: str, check: Callable[..., Any] | None = None, **rules: Any
) -> Any:
    """A field. `kind` is the type of its flag, and `rules` go to `check` or else to that type's check."""
    metadata = {"kind": kind, "help": text, "check": partial(check or _CHECKS[kind], **rules)}
    return dataclasses.field(default=default, metadata=metadata | {"choices": rules.get("choices", ())})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_unset = value is None and field.default is None
            if not is_unset and not (field.name == "model" and value == CUSTOM_MODEL):
                object.__setattr__(self, field.name, field.metadata["check"](value, field.name))
        for is_wrong, message in self._conflicts():
            if is_wrong:
                raise UsageError(message)

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def create(cls, **settings: Any) -> Self:
        """From keywords, of which None means the default."""
        refuse_unknown(settings, cls.names())
        return cls(**{name: value for name, value in settings.items() if value is not None})

    def filled(self, chosen: Mapping[str, Any], **forced: Any) -> Self:
        """With the `chosen` values for the settings that were left open."""
        open_ones = {name: value for name, value in chosen.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **open_ones | forced)

    def _conflicts(self) -> Iterable[tuple[bool, str]]:
        """Conditions that must not hold, each with its error."""
        return ()


def refuse_unknown(given: Iterable[str], names: Collection[str]) -> None:
    for name in given:
        if name not in names:
            hint = checks.suggestion(name, names, f"The settings are: {', '.join(names)}.")
            raise UsageError(f"Unknown setting {name!r}. {hint}")


def help_of(field: dataclasses.Field[Any]) -> str:
    choices = field.metadata["choices"]
    return field.metadata["help"] + (f" One of {', '.join(choices)}." if choices else "")

"""Checks of the numbers, sizes, paths and columns that a call is given, in whichever language it was made.

Each returns the value in its plain form, or raises a `UsageError` that names the argument.
"""

from __future__ import annotations

import difflib
import math
import numbers
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from flink_gpu.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa

LARGEST = 2**63 - 1
Ids = int | str | Iterable[int] | Iterable[str]
"""One id or several."""
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(?:i?b)?|b|bytes)?")
_SIZE_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")
# The second is what `Path` leaves of a URI.
_URI = re.compile(r".*://|(s3|hdfs):/", re.DOTALL)
_MOST_COLUMNS_SHOWN = 30
_CASTS = {"integers or strings": "STRING", "numbers": "DOUBLE", "arrays of numbers": "ARRAY<FLOAT>"}


def check_count(value: Any, name: str, least: int = 1, most: int = LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        is_open = most == LARGEST and not (isinstance(value, numbers.Integral) and int(value) > most)
        limits = f"of at least {least:,}" if is_open else f"from {least:,} to {most:,}"
        raise UsageError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(value)


def check_seed(seed: Any) -> int:
    return check_count(seed, "seed", 0)


def check_number(
    value: Any, name: str, *, positive: bool = False, below: float = math.inf, most: float = math.inf
) -> float:
    """A finite number that is not negative."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value < below and value <= most) or (positive and value == 0):
        limits = "above 0" if positive else "of at least 0"
        limits += f" and below {below:g}" * (below < math.inf) + f" and at most {most:g}" * (most < math.inf)
        raise UsageError(f"{name} must be a finite number {limits}, not {value!r}.")
    return float(value)


def check_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    return value


def check_text(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{name} must be a string that is not empty, not {value!r}.")
    return value


def check_choice(value: Any, name: str, choices: Collection[str]) -> str:
    chosen = value.lower().replace("-", "_") if isinstance(value, str) else None
    if chosen is None or chosen not in choices:
        raise UsageError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")
    return chosen


def suggestion(name: str, known: Iterable[str], otherwise: str) -> str:
    """The end of an error about a name that is not among the `known` ones."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {close[0]!r}?" if close else otherwise


def check_size(value: Any, name: str, least: int = 1) -> int:
    """Bytes, from a number or from text such as "1.5 gb". As in Flink's options, a kilobyte is 1,024."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if not match or (size := int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))) < least:
        raise UsageError(f"{name} must be a size such as '512 mb' or '4 gb', not {value!r}.")
    return size


def describe_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_SIZE_UNITS) - 1)
    return f"{size / 1024**power:,.{min(power, 1)}f} {_SIZE_UNITS[power]}"


def looks_like_uri(path: str | os.PathLike[str]) -> bool:
    return bool(_URI.match(os.fspath(path)))


def check_path(value: Any, name: str) -> str:
    """A path or a URI, as text."""
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a path or a URI, not {type(value).__name__}.")
    if not os.fspath(value):
        raise UsageError(f"{name} is empty. Give a path or a URI.")
    return os.fspath(value)


def check_local_path(value: Any, name: str) -> str:
    """A path whose files will be mapped into memory, as it reads from any working directory."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or looks_like_uri(value):
        given = "a URI" if looks_like_uri(str(value)) else repr(value)
        raise UsageError(f"{name} must be a local or mounted path, not {given}: its files are memory-mapped.")
    return os.path.abspath(os.path.expanduser(value))


def check_stopping(
    iterations: int | None, max_iterations: int | None, tolerance: float | None
) -> dict[str, Any]:
    """The options that were given, for an algorithm that runs a fixed number of rounds or to convergence."""
    if iterations is not None and (max_iterations, tolerance) != (None, None):
        raise UsageError(
            "iterations fixes the number of rounds. Pass it, or tolerance and max_iterations, not both."
        )
    counts = {"iterations": iterations, "max_iterations": max_iterations}
    options = {name: check_count(value, name) for name, value in counts.items() if value is not None}
    if tolerance is None:
        return options
    return options | {"tolerance": check_number(tolerance, "tolerance", positive=True)}


def id_list(ids: Any, strings: bool, argument: str) -> list[Any]:
    """One id or several, as a list, if they are of the table's kind."""
    listed = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    if not listed:
        raise UsageError(f"{argument} is empty. Name at least one id.")
    for one in listed:
        is_integer = isinstance(one, numbers.Integral) and -LARGEST - 1 <= int(one) <= LARGEST
        if not (isinstance(one, str) if strings else is_integer):
            kind = "strings" if strings else "64-bit integers"
            raise UsageError(f"The ids are {kind}, but {argument} holds {one!r}.")
    return [str(one) if strings else int(one) for one in listed]


class ColumnType(Protocol):
    @property
    def arrow(self) -> pa.DataType: ...

    @property
    def text(self) -> str: ...


Column = TypeVar("Column", bound=ColumnType)


def is_kind(arrow: pa.DataType, kind: str) -> bool:
    """`kind` is "numbers", "floats", "integers", "strings", "integers or strings", or "arrays of" one."""
    from pyarrow import types  # The command's start would wait for PyArrow.

    if kind.startswith("arrays of "):
        return types.is_list(arrow) and is_kind(arrow.value_type, kind.removeprefix("arrays of "))
    tests = {
        "numbers": (types.is_integer, types.is_floating, types.is_decimal),
        "floats": (types.is_floating,),
        "integers": (types.is_integer,),
        "strings": (types.is_string, types.is_large_string),
    }
    return any(test(arrow) for part in kind.split(" or ") for test in tests[part])


def hold(types: Collection[ColumnType], kinds: Sequence[str]) -> bool:
    """Whether there is a type for each of these kinds, in order."""
    return len(types) == len(kinds) and all(map(is_kind, (type_.arrow for type_ in types), kinds))


def require_columns(
    present: Collection[str], wanted: Iterable[Any], table: str = "The table", advice: str = ""
) -> None:
    for name in wanted:
        if not isinstance(name, str) or name not in present:
            shown = [*present][:_MOST_COLUMNS_SHOWN] + ["..."] * (len(present) > _MOST_COLUMNS_SHOWN)
            columns = f"Its columns are {', '.join(shown)}. {advice}".strip()
            raise UsageError(f"{table} has no column {name!r}. {columns}")


def column_type(schema: Mapping[str, Column], name: str, kind: str | None, argument: str) -> Column:
    """The type of a column that the keyword `argument` names, and that must hold `kind`."""
    require_columns(schema, [name], advice=f"Pass {argument}= one of them.")
    if kind and not is_kind(schema[name].arrow, kind):
        raise UsageError(
            f"Column {name!r} is {schema[name].text}, but {argument} needs {kind}. Cast it first."
        )
    return schema[name]


def holds_strings(schema: Mapping[str, ColumnType], name: str, argument: str) -> bool:
    """Check a column of ids, and say whether they are strings."""
    return is_kind(column_type(schema, name, "integers or strings", argument).arrow, "strings")


def check_columns(
    schema: Mapping[str, ColumnType] | pa.Schema,
    table: str,
    kinds: Mapping[str, str],
    optional: Collection[str] = (),
) -> None:
    """Check the columns of fixed names in the argument `table`, a Flink table's or an Arrow table's."""
    if isinstance(schema, Mapping):
        found = {name: (type_.arrow, type_.text) for name, type_ in schema.items()}
    else:
        found = {field.name: (field.type, str(field.type)) for field in schema}
    require_columns(found, [name for name in kinds if name not in optional], table, "Rename one in a SELECT.")
    for name, kind in kinds.items():
        if name in found and not is_kind(found[name][0], kind):
            raise UsageError(f"Column {name!r} of {table} is {found[name][1]}. CAST it to {_CASTS[kind]}.")


def refuse_taken(present: Collection[str], added: Iterable[str], table: str, call: str) -> None:
    """`table` is a plural, such as "queries"."""
    if taken := [name for name in added if name in present]:
        raise UsageError(
            f"The {table} already have a column {taken[0]!r}, which {call} adds. Rename or drop it."
        )

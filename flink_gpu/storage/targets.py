"""What a writer means to do to a named table, and whether its columns fit the table's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from flink_gpu.errors import UsageError
from flink_gpu.runtime.batches import children_of
from flink_gpu.runtime.types import Schema, SqlType, describe_columns, parse_type, schema_from_json
from flink_gpu.storage.blocks import HIDDEN
from flink_gpu.storage.key_search import require_comparable
from flink_gpu.storage.manifests import Manifest


@dataclass(frozen=True)
class Target:
    """`mode` is one of these:

    - `replace` and `append` refuse to repeat a key, and `upsert` needs one.
    - `overwrite` and `insert` are SQL's: the last row of a key wins, if there is a key.
    - `modify` changes or deletes the rows that a column of row ids names.
    """

    name: str
    mode: str
    schema: Schema
    """The table's columns that the writer gives."""
    key: tuple[str, ...] = ()
    level: str | None = None
    declared: Schema | None = None
    """The writer's idea of all columns, where it gives only some."""
    drops_columns: bool = False

    @staticmethod
    def from_json(spec: Mapping[str, Any]) -> Target:
        schema, declared = schema_from_json(spec["table"]), schema_from_json(spec["declared"])
        key = tuple(spec["key"])
        return Target(spec["name"], spec["mode"], schema, key, spec["level"], declared, spec["drops_columns"])

    @property
    def replaces(self) -> bool:
        return self.mode in ("replace", "overwrite")

    def layout(self, stored: Manifest | None) -> tuple[Schema, tuple[str, ...]]:
        """The table's columns and key after this writer's change to `stored`."""
        schema, key = self.declared or self.schema, self.key
        if stored is not None and self.mode == "overwrite":
            if not self.drops_columns:
                self._require_all_columns(schema, stored.schema)
            key = key or (stored.key if set(stored.key) <= schema.keys() else ())
        elif stored is not None and not self.replaces:
            self._require_known_columns(stored.schema)
            if key and stored.key and set(key) != set(stored.key):
                raise UsageError(
                    f"The persisted table {self.name!r} has the key {list(stored.key)}, not {list(key)}. "
                    "Use that key, or replace the table."
                )
            schema, key = stored.schema, stored.key or key
        self._check_key(schema, key)
        if reserved := [name for name in schema if name in HIDDEN]:
            raise UsageError(f"A named table cannot have a column {reserved[0]!r}. Rename it.")
        return {name: _not_null(type_) if name in key else type_ for name, type_ in schema.items()}, key

    def _check_key(self, schema: Schema, key: Sequence[str]) -> None:
        if self.mode == "upsert" and not key:
            raise UsageError(
                f"An upsert needs a key, and {self.name!r} has none. Pass key='id', for example."
            )
        for name in key:
            require_comparable(schema, name)
            if name not in self.schema and self.mode != "modify":
                raise UsageError(f"Rows for {self.name!r} need the column {name!r}, which is in its key.")

    def _require_known_columns(self, stored: Schema) -> None:
        for name, type_ in self.schema.items():
            if name not in stored or stored[name].arrow != type_.arrow:
                found = f"stores it as {stored[name].text}" if name in stored else "has no such column"
                raise UsageError(
                    f"Column {name!r} is {type_.text}, but the persisted table {self.name!r} {found}.\n"
                    f"Write some or all of {describe_columns(stored)}, or replace the table."
                )

    def _require_all_columns(self, declared: Schema, stored: Schema) -> None:
        if declared.keys() < stored.keys():
            others = {name: type_ for name, type_ in stored.items() if name not in declared}
            raise UsageError(
                f"INSERT OVERWRITE would destroy the columns of {self.name!r} that are not declared: "
                f"{describe_columns(others)}.\nDeclare them too, or set 'sink.drop-columns' = 'true'."
            )


def check_declaration(name: str, declared: Schema, stored: Schema) -> None:
    """Refuse to read columns that the table lacks, or whose stored values the declared type cannot hold."""
    for column, type_ in declared.items():
        own = stored.get(column)
        if own is None or own.arrow != type_.arrow or allows_more_nulls(own, type_):
            found = "has no such column" if own is None else f"stores it as {own.text}"
            raise UsageError(
                f"Column {column!r} is declared {type_.text}, but the persisted table {name!r} {found}.\n"
                f"Declare some or all of: {describe_columns(stored)}."
            )


def allows_more_nulls(loose: SqlType, strict: SqlType) -> bool:
    inside = map(allows_more_nulls, loose.children, strict.children)
    return (loose.nullable and not strict.nullable) or any(inside)


def breaks_not_null(array: pa.Array, type_: SqlType) -> bool:
    """Whether the array has a NULL, at any depth, where its type forbids one."""
    if array.null_count and not type_.nullable:
        return True
    return bool(type_.children) and any(map(breaks_not_null, children_of(array), type_.children))


def _not_null(type_: SqlType) -> SqlType:
    return parse_type(f"{type_.text} NOT NULL") if type_.nullable else type_

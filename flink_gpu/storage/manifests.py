"""A manifest: the columns and blocks of one version of a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from flink_gpu.checks import check_choice
from flink_gpu.runtime.types import Schema, arrow_schema, schema_from_json, schema_to_json
from flink_gpu.storage.blocks import Block

FORMAT = 2
LEVELS = ("device", "host", "disk")


class WriterProgress(NamedTuple):
    """How far a writer's changes are in the table, so that none is made twice."""

    sequence: int
    line: str
    """Shared by a job and those that are restored from it."""
    until: float | None
    """When it may be forgotten. Never, where a checkpoint may come back."""


class Reference(dict[str, Any]):
    """How a plan names a version. It keeps the manifest alive, and with that the client's lease."""

    manifest: Manifest


@dataclass(frozen=True)
class Manifest:
    """The order of its blocks is the order of the table's rows."""

    root: str
    generation: str
    """Whose folder holds this manifest. Its blocks may lie in others."""
    schema: Schema
    level: str
    blocks: Sequence[Block]
    created: float
    version: int = 0
    key: tuple[str, ...] = ()
    next_id: int = 0
    writers: Mapping[str, WriterProgress] = field(default_factory=dict)

    @cached_property
    def starts(self) -> list[int]:
        """The number of each block's first row, and last the number of rows."""
        return [0, *accumulate(block.rows for block in self.blocks)]

    @property
    def rows(self) -> int:
        return self.starts[-1]

    @property
    def bytes(self) -> int:
        return sum(block.live_bytes for block in self.blocks)

    @property
    def generations(self) -> set[str]:
        return {block.generation for block in self.blocks}

    @property
    def reference(self) -> Reference:
        reference = Reference(root=self.root, generation=self.generation)
        reference.manifest = self
        return reference

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "columns": schema_to_json(self.schema),
            "key": self.key,
            "level": self.level,
            "created": self.created,
            "version": self.version,
            "next_id": self.next_id,
            "writers": self.writers,
            "blocks": [block.to_json() for block in self.blocks],
        }

    @staticmethod
    def from_json(root: str, generation: str, record: Mapping[str, Any]) -> Manifest:
        """Raises ValueError, TypeError, KeyError or AttributeError for nonsense."""
        if record["format"] == 1:
            record = _upgraded(generation, record)
        schema, key = schema_from_json(record["columns"]), tuple(record["key"])
        arrow_schema(schema)
        blocks = [Block.from_json(block) for block in record["blocks"]]
        if not all(block.rows for block in blocks) or not all(name in schema for name in key):
            raise ValueError
        return Manifest(
            root,
            generation,
            schema,
            check_choice(record["level"], "level", LEVELS),
            blocks,
            float(record["created"]),
            int(record["version"]),
            key,
            int(record["next_id"]),
            {writer: WriterProgress(*progress) for writer, progress in record["writers"].items()},
        )


def _upgraded(generation: str, record: Mapping[str, Any]) -> dict[str, Any]:
    starts = [0, *accumulate(block["rows"] for block in record["blocks"])]
    blocks = [
        {**block, "generation": generation, "written": block["rows"], "pieces": (), "first_id": start}
        for block, start in zip(record["blocks"], starts, strict=False)
    ]
    return {**record, "blocks": blocks, "key": (), "version": 0, "next_id": starts[-1], "writers": {}}

"""A gang that runs an algorithm by its name. Its client may have no Python, so it opens and publishes its
tables itself.

The Java side is `algorithms/AlgorithmCall.java`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow as pa

from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import UsageError
from flink_gpu.runtime.types import Schema, schema_from_json, schema_to_json
from flink_gpu.storage import leases
from flink_gpu.storage.block_store import check_name, new_generation
from flink_gpu.storage.blocks import Block
from flink_gpu.storage.changes import Change, Committer
from flink_gpu.storage.cleanup import collect_table
from flink_gpu.storage.manifests import Manifest
from flink_gpu.storage.paths import AnyPath, locate
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.storage.targets import Target, check_declaration
from flink_gpu.worker.link import Link
from flink_gpu.worker.plan import json_rows
from flink_gpu.worker.session import Session

if TYPE_CHECKING:
    from flink_gpu.distributed.collectives import Group


@dataclass(frozen=True)
class Outcome:
    """What the first rank reports."""

    figures: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, or sequences of them."""
    inputs: tuple[str, ...] = ()
    """The columns that a model reads."""
    predicts: str | None = None
    """The SQL type that it gives for them."""
    labels: Sequence[str] = ()
    """Where it gives several values, what each predicts."""


class CalledGang(Gang, Protocol):
    outputs: dict[str, str]

    def written(self) -> dict[str, tuple[list[dict[str, str]], list[Block]]]: ...


class Call:
    """Every rank must make the same calls of `join`, `keep` and `gather`."""

    gang: CalledGang

    def __init__(self, spec: Mapping[str, Any], context: Session, link: Link) -> None:
        self._spec, self._context, self._link, self._store = spec, context, link, context.store
        self.output: str = spec["output"]
        self.inputs = {key: self._opened(reference) for key, reference in spec["inputs"].items()}
        self._names: dict[str, str | None] = {}
        self._written: dict[str, Manifest] = {}

    @property
    def folder(self) -> AnyPath:
        return locate(self.output, "output")

    def request(self, settings: dict[str, Any]) -> TrainingRequest:
        """Takes what every trainer is asked for out of `settings`."""
        resume, warm_start = settings.pop("resume"), settings.pop("warm_start", None)
        return TrainingRequest.checked(self.output, resume, self._spec["restarts"], warm_start).on(self.gang)

    def schema(self, key: str = "input") -> Schema:
        return self.inputs[key].schema

    def join(self, group: Group) -> dict[str, str]:
        """Agree on the inputs' versions, and open the run's folder. Returns what `Rank` needs of that."""
        self._group = group
        first = group.all_gather_objects({key: table.generation for key, table in self.inputs.items()})[0]
        for key, generation in first.items():
            if generation != self.inputs[key].generation:
                self.inputs[key] = self._opened(self._spec["inputs"][key], generation)
        self._scratch = self._begin(None)
        return {"root": self._store.root, "generation": self._scratch}

    def run(self, gang: CalledGang, algorithm: Callable[..., Outcome]) -> None:
        self.gang = gang
        outcome = algorithm(self, **self._spec["settings"])
        if gang.rank:
            return
        figures = {name: _plain(value) for name, value in outcome.figures.items()}
        receipt: dict[str, Any] = {"figures": figures, "inputs": outcome.inputs, "predicts": outcome.predicts}
        receipt["labels"] = list(outcome.labels)
        for key, name in self._names.items():
            if name is not None:
                self._publish(name, self._written[key])
            if name == self.output:
                receipt["columns"] = schema_to_json(self._written[key].schema)
        for key, reference in self._spec["inputs"].items():
            if "staged" in reference:
                leases.end_reservation(self._store.leases, self.inputs[key].generation)
        self._link.send_batch(json_rows("receipt", [receipt]))

    def keep(self, **names: str | None) -> None:
        """Open the gang's outputs. Each that has a name replaces that table when the call has succeeded."""
        given = [check_name(name) for name in names.values() if name is not None]
        if len(set(given)) < len(given):
            raise UsageError(f"Two of the outputs are named {max(given, key=given.count)!r}. Rename one.")
        self._names |= names
        self.gang.outputs |= {
            key: self._scratch if name is None else self._begin(name) for key, name in names.items()
        }

    def gather(self) -> dict[str, int]:
        """End the writing, and return each output's number of rows."""
        parts = self._group.all_gather_objects(self.gang.written())
        for key, generation in self.gang.outputs.items():
            if own := [written[key] for written in parts if key in written]:
                blocks = [block for _, part in own for block in part]
                schema = schema_from_json(own[0][0])
                self._written[key] = Manifest(self._store.root, generation, schema, "device", blocks, 0.0)
        return {key: table.rows for key, table in self._written.items()}

    def table(self, key: str) -> pa.Table:
        """All ranks' rows of an output, after `gather`."""
        return StoredRows(self._written[key]).to_arrow()

    def _opened(self, reference: Mapping[str, Any], generation: str | None = None) -> Manifest:
        generation = generation or reference.get("generation")
        if "staged" in reference:
            generation = new_generation(None, reference["staged"])
            self._context.resources.callback(collect_table, self._store, None)
        snapshot = self._store.snapshot(generation) if generation else self._store.resolve(reference["name"])
        table = self._context.resources.enter_context(snapshot)
        if "declared" not in reference:
            return table
        check_declaration(
            reference["name"], declared := schema_from_json(reference["declared"]), table.schema
        )
        return replace(table, schema={name: table.schema[name] for name in declared})

    def _begin(self, name: str | None) -> str:
        """A generation that all ranks hold. The last to leave removes what was not published."""
        resources, is_first = self._context.resources, self._group.rank == 0
        resources.callback(collect_table, self._store, name)
        own = resources.enter_context(self._store.begin(name)).generation if is_first else ""
        generation = self._group.all_gather_objects(own)[0]
        if not is_first:
            self._store.require_open(generation)
            resources.enter_context(leases.Lease(self._store.leases, generation))
        return generation

    def _publish(self, name: str, table: Manifest) -> None:
        change, turn = Change(Target(name, "replace", table.schema), table.blocks), self._spec["change"]
        if turn is not None and name == self.output:
            change = change.numbered(turn["writer"], turn["number"])
        block_bytes = self._context.options["gpu.persist.block-size"]
        Committer(self._store, block_bytes, self._context.cache).commit(change).lease.release()


def _plain(figure: Any) -> Any:
    """JSON has no NaN."""
    if np.ndim(figure):
        return [_plain(each) for each in figure]
    return float(figure) if figure is not None and math.isfinite(figure) else None

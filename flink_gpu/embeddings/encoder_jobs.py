"""The client's steps that both of an encoder's tasks take: checks, preprocessing, the job and its display."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.compute.embeddings.checkpoints import checkpoint_partitions
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import name_columns
from flink_gpu.compute.embeddings.partitioned.preprocessing import preprocess_arrow
from flink_gpu.compute.embeddings.requests import choose_partitions
from flink_gpu.embeddings.inputs import model_path
from flink_gpu.embeddings.preprocessing import Graph, temporary_graph
from flink_gpu.embeddings.progress import TrainingDisplay
from flink_gpu.embeddings.scratch import Scratch, snapshot
from flink_gpu.errors import DataError, UsageError
from flink_gpu.runtime.options import check_device
from flink_gpu.storage import part_folders
from flink_gpu.storage.paths import AnyPath, Location
from flink_gpu.storage.table_rows import StoredRows

if TYPE_CHECKING:
    from pyflink.table import Table

# Tables up to this size are partitioned on the client, sooner than Flink's jobs could start.
_SMALL_BYTES = 64 << 20
_ONE_PARTITION_BYTES = 512 << 20
_EDGE_COLUMNS = ("head", "relation", "tail")


@dataclass(frozen=True, kw_only=True)
class Request:
    config: TrainingConfig
    output: AnyPath | None
    resume: bool
    warm_start: AnyPath | None
    device: str | None

    @classmethod
    def checked(
        cls,
        config: TrainingConfig,
        *,
        output: Location | None,
        device: str | None,
        resume: bool = False,
        warm_start: Location | None = None,
        workers: int = 1,
    ) -> Request:
        from flink_gpu.checks import check_count

        if check_count(workers, "workers") > 1:
            raise UsageError(
                f"An encoder trains on one worker, so workers={workers} cannot be used. Leave it out. "
                "A graph that exceeds the worker's memory trains from the partition buffer."
            )
        if config.device_budget and device == "cpu":
            raise UsageError(
                "device_budget limits a GPU, so it has no effect on device='cpu'. Use memory_budget."
            )
        path = None if output is None else model_path(output, "output")
        if path is not None:
            part_folders.prepare(path)
            if resume and not config.partitions:
                config = dataclasses.replace(config, partitions=checkpoint_partitions(path))
        return cls(
            config=config,
            output=path,
            resume=resume,
            warm_start=None if warm_start is None else model_path(warm_start, "warm_start"),
            device=None if device is None else check_device(device),
        )

    def train(
        self,
        body: Callable[..., None],
        graph: Graph,
        scratch: Scratch,
        display: TrainingDisplay,
        **inputs: Table,
    ) -> AnyPath:
        """Run the job, and return the model's folder."""
        from flink_gpu.operators.gang import run_gang

        output = self.output or scratch.folder()
        keywords = {
            "checkpoints": self.output is not None,
            "resume": self.resume,
            "warm_start": self.warm_start,
        }
        run_gang(
            partial(body, graph=graph.folder, output=output, **keywords),
            name="embeddings.train",
            inputs=inputs,
            t_env=graph.t_env,
            workers=1,
            device=self.device,
            clears_card=True,
            # Bad data or a diverging loss would only fail again.
            restarts=0,
            on_event=lambda _, event: display.show(event),
        )
        return output


class EncoderDisplay(TrainingDisplay):
    def show(self, event: dict[str, Any]) -> None:
        super().show(event)
        if featureless := event.get("nodes_without_features"):
            self.note(f"{featureless:,} nodes have no features, or only zeros")


def check_columns(table: Table, argument: str, value: str) -> None:
    """A table of `id` and `value`, which is "vector" or "label"."""
    from flink_gpu.operators.flow import bridge_of, schema_of_table

    bridge_of(table)
    schema = schema_of_table(table)
    if "id" not in schema or value not in schema:
        raise UsageError(
            f"{argument} needs the columns id and {value}, but it has {', '.join(schema)}. "
            "Rename them in a SELECT."
        )
    for name in ("id", value):
        type_ = schema[name]
        if name == "vector" and not type_.is_vector:
            raise UsageError(f"Column 'vector' of {argument} is {type_.text}. CAST it to ARRAY<FLOAT>.")
        if name != "vector" and not (pa.types.is_string(type_.arrow) or pa.types.is_integer(type_.arrow)):
            raise UsageError(f"Column {name!r} of {argument} is {type_.text}. CAST it to STRING.")


def has_features(edges: Table | Graph, features: Table | None) -> bool:
    from flink_gpu.operators.flow import bridge_of

    if isinstance(edges, Graph):
        if features is not None:
            raise UsageError(
                "A preprocessed graph holds its own features. Give them to preprocess, as nodes."
            )
        return edges.stored.feature_dim > 0
    if features is not None:
        check_columns(features, "features", "vector")
        if bridge_of(features) is not bridge_of(edges):
            raise UsageError("The tables belong to different environments. Make them all from one.")
    return features is not None


@contextmanager
def graph_of(
    edges: Table | Graph,
    inputs: Mapping[str, Table],
    features: Table | None,
    config: TrainingConfig,
    row_bytes: int,
    display: TrainingDisplay,
) -> Iterator[Graph]:
    """The graph of `inputs`, named as by `checked_inputs`. `row_bytes` leaves out a node's features."""
    from flink_gpu.operators.flow import bridge_of, manifest_of

    if isinstance(edges, Graph):
        yield edges
        return
    bridge = bridge_of(edges)
    with ExitStack() as stack:
        with ExitStack() as snapshots:
            tables = {**inputs, **({} if features is None else {"features": features})}
            tables = {name: snapshots.enter_context(snapshot(table)) for name, table in tables.items()}
            rows = {
                name: StoredRows(manifest)
                for name, table in tables.items()
                if (manifest := manifest_of(table))
            }
            if features is not None:
                row_bytes += 4 * _feature_dim(rows["features"])
            limit = bridge.options()["gpu.memory.limit"]
            partitions = choose_partitions(config, row_bytes, 1, limit)
            graph = None
            if sum(part.manifest.bytes for part in rows.values()) <= _SMALL_BYTES:
                path = stack.enter_context(Scratch(bridge.t_env)).folder()
                is_open = not limit and config.placement in (None, "device")
                is_open &= not any(
                    (config.partitions, config.buffer_partitions, config.memory_budget, config.device_budget)
                )
                _preprocess_here(rows, path, partitions, _ONE_PARTITION_BYTES // row_bytes if is_open else 0)
                graph = Graph(bridge.t_env, path)
            if graph is None:
                display.note("Preprocessing the edges into partitions")
                known = [table for name, table in tables.items() if name.startswith("known")]
                graph = stack.enter_context(
                    temporary_graph(
                        tables["edges"],
                        validation=tables.get("validation"),
                        test=known,
                        nodes=tables.get("features"),
                        partitions=partitions,
                    )
                )
        yield graph


def _preprocess_here(
    rows: Mapping[str, StoredRows], path: Path, partitions: Callable[[int], int], most_in_one: int
) -> None:
    def read(name: str, *columns: str) -> pa.Table:
        return rows[name].to_arrow([column for column in columns if column in rows[name].schema])

    edges = read("edges", *_EDGE_COLUMNS, "weight")
    nodes = read("features", "id", "vector") if "features" in rows else None
    known = [
        pa.table(name_columns(read(name, *_EDGE_COLUMNS)), names=_EDGE_COLUMNS)
        for name in rows
        if name.startswith("known")
    ]
    preprocess_arrow(
        edges,
        path,
        lambda count: 1 if count <= most_in_one else partitions(count),
        validation=read("validation", *_EDGE_COLUMNS) if "validation" in rows else None,
        test=pa.concat_tables(known) if known else None,
        nodes=nodes,
    )


def _feature_dim(features: StoredRows) -> int:
    for batch in features.arrow(["vector"]):
        if longest := pc.max(pc.list_value_length(batch["vector"])).as_py():
            return longest
    raise DataError("features holds no vector. Check the file or the query's filter, or leave features out.")

"""A trained network, as the client holds it."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyflink.table import Table, TableEnvironment

from flink_gpu import checks
from flink_gpu.compute import bundles
from flink_gpu.compute.recommend import scoring, serving
from flink_gpu.compute.recommend.config import TrainingConfig
from flink_gpu.compute.recommend.features import FIRST_VALUE_ROW, Features
from flink_gpu.compute.recommend.labels import Label
from flink_gpu.compute.recommend.network_files import Epoch, Recommender
from flink_gpu.compute.recommend.specs import Categorical
from flink_gpu.compute.recommend.targets import Targets
from flink_gpu.errors import UsageError
from flink_gpu.operators.flow import Placement, TableOrStream, add_stage, bridge_of
from flink_gpu.operators.gang import run_gang
from flink_gpu.operators.interchange import from_arrow
from flink_gpu.operators.mapping import output_type
from flink_gpu.operators.predicting import with_version
from flink_gpu.recommend.inputs import columns_of, gang_inputs
from flink_gpu.runtime.batches import arrow_from_dense
from flink_gpu.runtime.blobs import pack
from flink_gpu.runtime.options import seconds_of
from flink_gpu.storage.paths import AnyPath, Location, locate
from flink_gpu.worker.plan import Stage


class TrainedNetwork:
    """A trained network with its features and its embedding tables.

    Attributes:
        config: The settings, with those that were left open filled in.
        features: The fitted transforms.
        history: Each epoch's `number`, `loss` and `validation` metrics.
        version: How often its folder had been written when it was read.
        figures: For a model that was learned from a stream, its `events`, `running_auc` and more.
    """

    def __init__(
        self, bundle: bundles.Bundle, module: torch.nn.Module | None = None, folder: AnyPath | None = None
    ) -> None:
        self._folder = folder
        self._stored = Recommender(bundle).check()
        self.config: TrainingConfig = self._stored.config
        self.features: Features = self._stored.features
        self.history: tuple[Epoch, ...] = self._stored.history
        self.version = bundle.revision
        self.figures: dict[str, float] = dict((self._stored.stream or {}).get("figures", {}))
        self._module = None if module is None else self._stored.network(module)

    def __repr__(self) -> str:
        megabytes = self._stored.bundle.nbytes / 1e6
        name, columns = type(self).__name__, len(self.features.columns)
        return f"{name}({self.config.model}, {columns} columns, {megabytes:,.1f} MB)"

    @property
    def network(self) -> torch.nn.Module:
        """A copy of the trained dense layers, on the CPU."""
        return self._stored.network(self._module)

    def vectors(self, t_env: TableEnvironment, feature: str) -> Table:
        """A table of `id` and `vector`: a categorical feature's vocabulary."""
        if self._stored.stream:
            raise UsageError(
                "A model that was learned from a stream keeps only hashes of its ids, and cannot list them."
            )
        specs = self.features.specs.sparse
        names = [spec.name for spec in specs if isinstance(spec, Categorical) and spec.hash_buckets is None]
        if feature not in names:
            raise UsageError(f"{feature!r} is no categorical feature with a vocabulary. Those are {names}.")
        vectors = np.ascontiguousarray(self._stored.vectors(feature)[FIRST_VALUE_ROW:].numpy())
        columns = {"id": self.features.known[feature], "vector": arrow_from_dense(vectors)}
        return from_arrow(t_env, pa.table(columns))

    def save(self, folder: Location) -> None:
        """Write the model for `load` and `ML_PREDICT`, replacing any recommender there in one step."""
        self._stored.bundle.write(locate(folder, "folder"))

    @property
    def stays_in_its_folder(self) -> bool:
        """Whether the tables are too large for memory, so that it needs its folder while it is used."""
        return self._stored.bundle.folder is not None

    def _applied(
        self,
        table: TableOrStream,
        inputs: Sequence[str],
        outputs: Mapping[str, str],
        device: str | None,
        refresh: str | timedelta | None = None,
        version_column: str | None = None,
        **more: Any,
    ) -> TableOrStream:
        self.features.specs.check_columns(columns_of(table), inputs)
        self._require_module()
        function: Any = serving.Predictor
        shipped: dict[str, Any] = {"module": [] if self._module is None else [self._module]}
        if refresh is None and version_column is None:
            shipped["model"] = self._stored.bundle
        elif self._folder is None:
            raise UsageError("Only a folder has versions. Train with output=, or save the model and load it.")
        else:
            function, schema = serving.FollowingPredictor, pa.schema(map(columns_of(table).field, inputs))
            shipped |= {"folder": self._folder, "schema": schema, "job": uuid.uuid4().hex}
            more |= {
                "labels": getattr(self.features.objective, "names", []),
                "version_place": None if version_column is None else len(outputs),
            }
            more["refresh"] = None if refresh is None else seconds_of(refresh, "refresh")
        stage = Stage(
            name=self.config.model,
            inputs=list(inputs),
            outputs={
                checks.check_text(name, "output"): output_type(text)
                for name, text in with_version(outputs, version_column).items()
            },
            library="arrow",
            function=function,
            constants={"columns": list(inputs), **more},
            pickled=pack((None, shipped)),
            trusted=True,
        )
        return add_stage(table, stage, Placement(device))

    def _require_module(self) -> None:
        if self._module is None:
            self._stored.network(None)


class Model(TrainedNetwork):
    """What `train` and `load` return."""

    def predict(
        self,
        table: TableOrStream,
        *,
        output: str = "score",
        refresh: str | timedelta | None = None,
        version_column: str | None = None,
        device: str | None = None,
    ) -> TableOrStream:
        """The table's columns, plus the probability that each row is positive, or its number.

        Lazy. The table may be unbounded, or a DataStream. Rows with NULLs and unseen values are scored too.

        Args:
            output: The new column's name. With several labels, each has a column such as `score_clicked`.
            refresh: Such as `"30 s"`. The job then reads the model from its folder, and moves to a new
                version within that time.
            version_column: The name of one more column, which holds the version that scored each row.
        """
        targets = self.features.objective
        assert isinstance(targets, Targets)
        checks.check_text(output, "output")
        outputs = {
            f"{output}_{label.column}" if targets.width > 1 else output: "FLOAT"
            if isinstance(label, Label)
            else "DOUBLE"
            for label in targets.labels
        }
        return self._applied(table, self.features.columns, outputs, device, refresh, version_column)

    def evaluate(
        self,
        table: Table,
        *,
        positive: Any = None,
        weight: str | None = None,
        by: str | None = None,
        k: int | None = None,
        workers: int | None = None,
        device: str | None = None,
    ) -> Any:
        """`Metrics` or `RegressionMetrics` over all rows, now; for several labels, a dict of them.

        Args:
            positive: The positive value, where this table spells its two labels otherwise than training's.
            weight: A column of numbers that say how much each row counts.
            by: A column, such as the user, within whose groups the rows are ranked for `recall` and `ndcg`.
            k: How many of a group's best rows count for those. Unset, 10.
        """
        t_env = bridge_of(table).t_env
        evaluation = scoring.Evaluation.create(self.features, columns_of(table), positive, weight, by, k)
        self._require_module()
        inputs, in_place = gang_inputs({"input": table}, [*self.features.columns, *evaluation.columns])
        body = partial(
            evaluation, bundle=self._stored.bundle, table=in_place.get("input"), module=self._module
        )
        done = run_gang(
            body, name="recommend.evaluate", inputs=inputs, t_env=t_env, workers=workers, device=device
        )
        return done.values[0]

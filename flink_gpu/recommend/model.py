"""A trained network, as the client holds it."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyflink.table import Table, TableEnvironment

from flink_gpu import checks
from flink_gpu.compute import bundles
from flink_gpu.compute.recommend import scoring
from flink_gpu.compute.recommend.config import TrainingConfig
from flink_gpu.compute.recommend.features import FIRST_VALUE_ROW, Features
from flink_gpu.compute.recommend.metrics import Metrics
from flink_gpu.compute.recommend.network_files import Epoch, Recommender
from flink_gpu.compute.recommend.specs import Categorical
from flink_gpu.errors import UsageError
from flink_gpu.operators.flow import Placement, TableOrStream, add_stage, bridge_of
from flink_gpu.operators.gang import run_gang
from flink_gpu.operators.interchange import from_arrow
from flink_gpu.recommend.inputs import columns_of, gang_inputs
from flink_gpu.runtime.batches import arrow_from_dense
from flink_gpu.runtime.blobs import pack
from flink_gpu.runtime.types import parse_type
from flink_gpu.storage.paths import Location, locate
from flink_gpu.worker.plan import Stage


class Model:
    """What `train` and `load` return.

    Attributes:
        config: The settings, with those that were left open filled in.
        features: The fitted transforms.
        history: Each epoch's `number`, `loss` and `validation` metrics.
    """

    def __init__(self, bundle: bundles.Bundle, module: torch.nn.Module | None = None) -> None:
        self._stored = Recommender(bundle).check()
        self.config: TrainingConfig = self._stored.config
        self.features: Features = self._stored.features
        self.history: tuple[Epoch, ...] = self._stored.history
        self._module = None if module is None else self._stored.network(module)

    def __repr__(self) -> str:
        megabytes = self._stored.bundle.nbytes / 1e6
        return f"Model({self.config.model}, {len(self.features.columns)} columns, {megabytes:,.1f} MB)"

    @property
    def network(self) -> torch.nn.Module:
        """A copy of the trained dense layers, on the CPU."""
        return self._stored.network(self._module)

    def predict(
        self, table: TableOrStream, *, output: str = "score", device: str | None = None
    ) -> TableOrStream:
        """The table's columns, plus the probability that each row is positive.

        Lazy. The table may be unbounded, or a DataStream. Rows with NULLs and unseen values are scored too.
        """
        self.features.specs.check_columns(columns_of(table))
        self._require_module()
        shipped = {"model": self._stored.bundle, "module": [] if self._module is None else [self._module]}
        stage = Stage(
            name=self.config.model,
            inputs=self.features.columns,
            outputs={checks.check_text(output, "output"): parse_type("FLOAT")},
            library="arrow",
            function=scoring.Predictor,
            constants={"columns": self.features.columns},
            pickled=pack((None, shipped)),
            trusted=True,
        )
        return add_stage(table, stage, Placement(device))

    def evaluate(
        self, table: Table, *, positive: Any = None, workers: int | None = None, device: str | None = None
    ) -> Metrics:
        """The AUC, log loss and accuracy over all of the table's rows, now.

        Args:
            positive: The positive value, where this table spells its two labels otherwise than training's.
        """
        t_env, label = bridge_of(table).t_env, scoring.label_for(self.features, columns_of(table), positive)
        self._require_module()
        inputs, in_place = gang_inputs({"input": table}, [*self.features.columns, label.column])
        bundle, rows = self._stored.bundle, in_place.get("input")
        body = partial(scoring.evaluate, bundle=bundle, table=rows, label=label, module=self._module)
        done = run_gang(
            body, name="recommend.evaluate", inputs=inputs, t_env=t_env, workers=workers, device=device
        )
        return done.values[0]

    def vectors(self, t_env: TableEnvironment, feature: str) -> Table:
        """A table of `id` and `vector`: a categorical feature's vocabulary, most frequent first."""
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

    def _require_module(self) -> None:
        if self._module is None:
            self._stored.network(None)

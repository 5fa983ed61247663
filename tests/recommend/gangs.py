"""Recommenders trained without Flink, on ranks that are threads, and made-up rows to train them on."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute import bundles
from flink_gpu.compute.recommend import trainer
from flink_gpu.compute.recommend.config import TrainingConfig
from flink_gpu.compute.recommend.feature_fitting import fit_features
from flink_gpu.compute.recommend.learning import Learning
from flink_gpu.compute.recommend.network_files import Recommender
from flink_gpu.compute.recommend.serving import Predictor
from flink_gpu.compute.recommend.specs import Categorical, FeatureSpecs
from flink_gpu.compute.recommend.targets import Targets
from flink_gpu.distributed.collectives import Group
from flink_gpu.distributed.rendezvous import join_group
from flink_gpu.errors import GangError
from flink_gpu.runtime.devices import Device
from flink_gpu.runtime.shares import share_bounds
from tests.support.requests import take_request

FEATURES = {
    "dense": ["age"],
    "categorical": ["user", Categorical("item", hash_buckets=50), Categorical("tags", weights="shares")],
    "crosses": [("age", "tags")],
    "buckets": 4,
}


def clicks(count=200, seed=0):
    """A row is clicked if its user and item are both odd or both even, which no linear model can learn."""
    random = np.random.default_rng(seed)
    users, items = random.integers(8, size=(2, count))
    tags = [list(random.choice(["a", "b", "c"], size)) for size in random.integers(3, size=count)]
    return pa.table(
        {
            "age": pa.array(random.normal(40, 10, count), mask=random.random(count) < 0.1),
            "user": [f"u{user}" for user in users],
            "item": items + 2**62,
            "tags": pa.array(tags, pa.list_(pa.string())),
            "shares": pa.array([random.random(len(row)) + 0.1 for row in tags], pa.list_(pa.float64())),
            "clicked": (users + items) % 2 == 0,
        }
    )


class Share:
    """What a gang's rank gets of a persisted table."""

    def __init__(self, table, block_rows=64):
        self._table, self._block_rows = table, block_rows
        self.start, self.stop = 0, table.num_rows
        self.total_rows, self.generation = table.num_rows, "first"
        parts = table.to_batches(block_rows)
        self.manifest = SimpleNamespace(blocks=[SimpleNamespace(rows=len(p), bytes=p.nbytes) for p in parts])

    def slice(self, start, stop):
        other = copy.copy(self)
        other.start, other.stop = start, stop
        return other

    def share(self, share, shares):
        return self.slice(*share_bounds(self.total_rows, share, shares))

    def arrow(self, columns):
        rows = self._table.slice(self.start, self.stop - self.start)
        batches = (rows if columns is None else rows.select(columns)).to_batches(self._block_rows)
        return (batch for batch in batches if len(batch))


def run_gang(size, body, tables=None, *, device="cpu", attempt=0, run_id="", emit=lambda event: None):
    """Call `body(gang)` on each rank, over real groups on loopback, and return the results."""
    members, arrived = [None] * size, threading.Barrier(size)
    place = torch.device("cuda:0" if device == "cuda" else device)

    def run(rank):
        def exchange(mine):
            members[rank] = mine
            arrived.wait()
            return members

        options = {"host": "127.0.0.1", "timeout": 30, "default_group": False}
        with join_group(rank=rank, size=size, device=place, exchange=exchange, **options) as group:
            inputs = {name: Share(table).share(rank, size) for name, table in (tables or {}).items()}
            fields = {
                "placement": Device.parse(str(place)),
                "attempt": attempt,
                "emit": emit,
                "inputs": inputs,
            }
            fields |= {
                "run_id": run_id,
                "device_reason": "",
                "may_fall_back": False,
                "folder": None,
                "recovery": None,
            }
            return body(SimpleNamespace(rank=rank, size=size, group=group, device=place, **fields))

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    failures = [future.exception() for future in futures if future.exception()]
    if failures:
        raise min(failures, key=lambda failure: isinstance(failure, GangError))
    return [future.result() for future in futures]


def fit(table, label=None, positive=None, **features):
    specs = FeatureSpecs.create(table.schema, **features)
    return fit_features(Share(table), Group(), specs, label and Targets.create(table.schema, label, positive))


def train(
    table, workers=1, *, features=FEATURES, validation=None, request=None, gang=None, labels=None, **settings
):
    keywords = dict(request or {})
    request = take_request(keywords)
    learning = Learning(
        config=TrainingConfig.create(**{"dim": 4, "batch_size": 24, "epochs": 1} | settings),
        specs=FeatureSpecs.create(table.schema, **features),
        label=Targets.create(table.schema, **labels or {"label": "clicked"}),
        **keywords,
    )
    return learn(learning, request, table, workers, validation, gang)


def learn(learning, request, table, workers=1, validation=None, gang=None):
    tables = {"table": table} | ({} if validation is None else {"validation": validation})
    parts = run_gang(workers, lambda rank: trainer.train(rank, request, learning), tables, **gang or {})
    if request.output is not None:
        return Recommender(bundles.Bundle.read(request.output)).check()
    files = {name: content for _, own in parts for name, content in own.items()}
    return Recommender(bundles.Bundle(bundles.NETWORK_FORMAT, parts[0][0], files)).check()


def scores(model, table, module=(), device="cpu"):
    columns = model.features.columns
    predictor = Predictor(columns, torch.device(device), model.bundle, module)
    return predictor(*(table[name].combine_chunks() for name in columns))

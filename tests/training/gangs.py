"""Gangs without Flink, whose input a test can script to the row."""

import copy
import time
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from flink_gpu.compute.training.context import INPUT
from flink_gpu.compute.training.running import load_result, run_loop
from flink_gpu.distributed.collectives import Group


def samples(count, start=0):
    """Rows whose features and target follow from their id."""
    ids = np.arange(start, start + count)
    features = np.sin(ids[:, None] * np.arange(1, 5)).astype(np.float32)
    vectors = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * 4, features.ravel())
    return pa.table({"id": ids, "x": vectors, "y": np.cos(ids).astype(np.float32)})


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch["x"])[:, 0], batch["y"])


def train_alone(steps, rate=0.1):
    """The weights after plain SGD in one process, given the ids of each step's rows."""
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for ids in map(np.array, steps):
        x, y = np.sin(ids[:, None] * np.arange(1, 5)), np.cos(ids)
        optimizer.zero_grad()
        loss_of(model, {"x": torch.tensor(x).float(), "y": torch.tensor(y).float()}).backward()
        optimizer.step()
    return model.state_dict()


def sgd(ctx, size, wrap=None, **options):
    """The same training as a loop. Returns each step's ids and the weights."""
    model = (wrap or ctx.data_parallel)(network().to(ctx.device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    steps = []
    for batch in ctx.batches(size, **options):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        steps.append(batch["id"].tolist())
    return steps, ctx.state_dict(model)


def global_steps(steps_by_rank):
    return [[row for ids in step for row in ids] for step in zip(*steps_by_rank, strict=True)]


class Stream:
    """Hands out what `source` yields. None means not yet."""

    def __init__(self, source):
        self._source = iter(source)

    def poll(self, timeout):
        batch = next(self._source)
        if batch is None:
            time.sleep(timeout)
        return batch


class Share:
    def __init__(self, table, generation="first"):
        self._table = self._range = table
        self.total_rows = table.num_rows
        self.generation = generation
        blocks = [SimpleNamespace(rows=part.num_rows, bytes=part.nbytes) for part in table.to_batches(37)]
        self.manifest = SimpleNamespace(blocks=blocks)

    def slice(self, start, stop):
        share = copy.copy(self)
        share._range = self._table.slice(start, stop - start)
        return share

    def arrow(self, columns):
        return (self._range if columns is None else self._range.select(columns)).to_batches(37)


def run_rank(
    group, loop, *, stream=None, stored=None, folder=None, device="cpu", seed=0, events=None, recovery=None
):
    """Run `loop` as one rank. `stream` is a table or an iterable of batches, `stored` a table or a Share."""
    if isinstance(stream, pa.Table):
        stream = stream.to_batches(37)
    gang = SimpleNamespace(
        rank=group.rank,
        size=group.size,
        group=group,
        device=torch.device("cuda:0" if device == "cuda" else device),
        placement=device,
        attempt=0,
        recovery=recovery,
        folder=folder,
        emit=([] if events is None else events).append,
        stream=None if stream is None else Stream(stream),
        inputs={} if stored is None else {INPUT: stored if isinstance(stored, Share) else Share(stored)},
    )
    return load_result(run_loop(gang, loop, seed=seed))


def alone(loop, **options):
    """Run `loop` as the only rank, in this process and without a process group."""
    return run_rank(Group(), loop, **options)


def together(processes, size, loop, *, streams=None, device="cpu", timeout=30.0, raising=True, **options):
    """Run `loop` on `size` ranks. `streams(rank)` gives a rank's streamed input."""

    def body(group):
        return run_rank(group, loop, stream=streams and streams(group.rank), device=device, **options)

    return (processes.run if raising else processes.outcomes)(size, body, device=device, timeout=timeout)

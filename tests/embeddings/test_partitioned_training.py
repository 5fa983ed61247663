"""Training from a partition buffer, on one rank and on several."""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.arrow_graphs import preprocess_arrow
from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings import trainer as whole_trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.judging import evaluate
from flink_gpu.compute.embeddings.partitioned import trainer
from flink_gpu.compute.embeddings.partitioned.buffer import PartitionBuffer, buffer_rows
from flink_gpu.compute.embeddings.partitioned.feed import EdgeFeed
from flink_gpu.compute.embeddings.partitioned.handover import Handover, Replicas
from flink_gpu.compute.embeddings.partitioned.hubs import Hubs
from flink_gpu.compute.embeddings.partitioned.ordering import schedule
from flink_gpu.compute.embeddings.partitioned.placement import Budget, Footprint, choose, partitions_for
from flink_gpu.compute.embeddings.partitioned.swapping import MemoryStore
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.errors import DataError, NumericalError, OutOfMemoryError, StorageError, UsageError
from tests.embeddings.reference import beta_swaps, edge_table, families
from tests.support.ranks import run_ranks
from tests.support.requests import take_request

CPU = torch.device("cpu")
TRAIN, TEST = families()
SETTINGS = {"dim": 16, "epochs": 3, "buffer_partitions": 3}


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    weighted = TRAIN.append_column("weight", pa.array(1.0 + np.arange(len(TRAIN)) % 2))
    return preprocess_arrow(weighted, tmp_path_factory.mktemp("graph"), 6, validation=TEST)


def train(graph, output, workers=1, device="cpu", keywords=None, **settings):
    config, keywords = TrainingConfig.create(**SETTINGS | settings), {"output": output} | (keywords or {})
    request = take_request(keywords)
    run_ranks(
        workers,
        lambda group: trainer.train(graph, config, torch.device(device), request, group=group, **keywords),
    )
    return model_files.load(output, keywords.get("module"))


def assert_same(model, other):
    assert [(e.loss, e.mrr) for e in model.history] == [(e.loss, e.mrr) for e in other.history]
    assert torch.equal(model.entities_ED, other.entities_ED) and torch.equal(
        model.relations_RD, other.relations_RD
    )


@given(st.integers(2, 6), st.integers(1, 3), st.integers(0, 9), st.sampled_from([3, 40, 999]), st.booleans())
def test_every_edge_is_fed_exactly_once_an_epoch(graph, tmp_path, capacity, ranks, hub_count, at_once, keep):
    hubs = Hubs(graph, hub_count, {"vectors": torch.empty(hub_count, 1)})
    hub_ids = np.concatenate([graph.starts[p] + hubs.of(p)[0].numpy() for p in range(6)])
    names, fed = pa.concat_arrays([graph.names(p) for p in range(6)]).to_pylist(), Counter()
    feed = EdgeFeed(graph, at_once, keep=keep, device=torch.device("cpu"))
    with feed.with_hubs(hubs, tmp_path):
        for visit in (
            visit for visits in feed.deal(schedule(6, capacity, ranks, at_once)) for visit in visits
        ):
            ids = [row for p in visit.partitions for row in range(graph.starts[p], graph.starts[p + 1])]
            ids += [hub for hub in hub_ids if hub not in ids]
            for triples, weights in feed.pieces([visit], 0):
                for (head, relation, tail), weight in zip(triples.tolist(), weights.tolist(), strict=True):
                    edge = names[ids[head]], ("home", "kin")[relation], names[ids[tail]]
                    fed[*edge, round(1.5 * weight)] += 1
    assert fed == Counter((*row.values(), 1 + at % 2) for at, row in enumerate(TRAIN.to_pylist()))


@pytest.mark.parametrize("ranks", [2, 3])
def test_no_update_is_lost_between_ranks(ranks):
    sizes, capacity = [3, 0, 5, 1, 4, 2, 5, 1, 2, 2, 3, 1, 4], 4

    def body(group):
        table = torch.empty(buffer_rows(sizes, capacity, ranks), 2)
        fill = lambda partition, rows: rows["count"].fill_(100 * partition)  # noqa: E731
        with PartitionBuffer(
            sizes, capacity, {"count": table}, MemoryStore(CPU), fill, ranks=ranks
        ) as buffer:
            exchange = Handover(buffer, group)
            for epoch in range(2):
                rounds = schedule(len(sizes), capacity, ranks, epoch)
                for at in exchange.visit(rounds):
                    for head, _ in rounds[at][group.rank].buckets:
                        table[buffer.row_numbers([head])] += 1
                found = {p: buffer.latest(p)["count"].tolist() for p in exchange.own}
            return found

    found = {p: rows for own in run_ranks(ranks, body) for p, rows in own.items()}
    assert found == {p: [[100 * p + 26] * 2] * size for p, size in enumerate(sizes)}


def test_replicas_sum_their_changes_up_to_a_multiple_of_the_mean():
    def body(group):
        tensors = {"rows": torch.ones(3, 1), "means": torch.ones(()), "steps": torch.tensor(0)}
        replicas = Replicas(tensors, {"rows": 2}, group)
        tensors["rows"] += torch.tensor([[2.0, 4, 0], [6, 1, 0], [1, 0, 0]])[group.rank, :, None]
        tensors["means"] += 1 + group.rank
        tensors["steps"] += 5 + group.rank
        replicas.merge()
        return [value.flatten().tolist() for value in tensors.values()]

    assert run_ranks(3, body) == [[[7, 6, 1], [3], [7]]] * 3


@pytest.mark.parametrize(("workers", "placement"), [(1, "disk"), (2, "device")])
def test_it_learns_and_keeps_the_best_epoch(tmp_path, device, workers, placement):
    events, (edges, held_out) = [], families(10, 8)
    graph = preprocess_arrow(edges, tmp_path / "graph", 8, validation=held_out)
    settings = {"placement": placement, "epochs": 5, "buffer_partitions": 4}
    model = train(graph, tmp_path, workers, device, {"emit": events.append}, **settings)
    assert events[0]["message"].startswith(f"Placement: {placement}") and model.run["workers"] == workers
    best = max(epoch.mrr for epoch in model.history)
    assert best > 0.5 and evaluate(model, held_out, [edges]).mrr == pytest.approx(best)
    assert workers > 1 or all(0 < epoch.swaps <= beta_swaps(8, 4) for epoch in model.history)


def test_the_placement_does_not_change_the_model(graph, tmp_path):
    first, *others = (train(graph, tmp_path / where, placement=where) for where in ("device", "host", "disk"))
    for other in others:
        assert_same(first, other)


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(16))

    def forward(self, head, relation):
        return head * relation * self.scale


@pytest.mark.parametrize(
    "settings",
    [
        {"negatives": 8, "optimizer": "adam", "model": "transe", "loss": "margin"},
        {"negatives": 8, "optimizer": "sgd", "model": "dot", "sampler": "batch"},
        {"optimizer": "rowwise_adagrad", "model": "custom", "relation_loss": 0.1, "workers": 2},
        {"buffer_partitions": None},
    ],
    ids=["adam", "sgd", "module on two workers", "all in the buffer"],
)
def test_a_resumed_run_equals_an_uninterrupted_one(graph, tmp_path, settings):
    keywords = {"resume": True, "module": Scale() if settings.get("model") == "custom" else None}
    train(graph, tmp_path / "resumed", keywords=keywords, **settings | {"epochs": 1})
    assert_same(
        *(train(graph, tmp_path / name, keywords=keywords, **settings) for name in ("resumed", "whole"))
    )


@pytest.mark.parametrize("workers", [1, 3])
def test_a_checkpoint_of_two_workers_resumes_on_another_number(graph, tmp_path, workers):
    before = train(graph, tmp_path, 2, epochs=4).history
    model = train(graph, tmp_path, workers, keywords={"resume": True}, epochs=5, placement="disk")
    assert model.history[:4] == before and model.run["workers"] == workers
    assert model.history[4].loss < before[3].loss < before[0].loss


def test_a_kill_during_write_back_resumes_from_the_last_checkpoint(graph, tmp_path):
    program = f"""
import os, signal, sys, torch
from pathlib import Path
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.partitioned import graph, swapping, trainer
from flink_gpu.compute.fitting.request import TrainingRequest

def tear(store, partition, rows):
    write(store, partition, {{"vectors": rows["vectors"]}})
    os.kill(os.getpid(), signal.SIGKILL)

def emit(event):
    if event.get("epoch") == 2:
        swapping.DiskStore.write = tear

write = swapping.DiskStore.write
config = TrainingConfig(checkpoint_every=1, **{SETTINGS})
source, output = map(Path, sys.argv[1:])
request = TrainingRequest(output=output, emit=emit)
trainer.train(graph.PartitionedGraph(source), config, torch.device("cpu"), request)
"""
    killed = tmp_path / "killed"
    assert subprocess.run([sys.executable, "-c", program, graph.path, killed]).returncode == -signal.SIGKILL
    with pytest.raises(UsageError, match="unfinished run, at epoch 2"):
        train(graph, killed)
    (killed / "checkpoint" / f".partial-{'0' * 32}").touch()
    assert_same(train(graph, killed, keywords={"resume": True}), train(graph, tmp_path / "whole"))
    for part in ("", "checkpoint"):
        assert sorted(os.listdir(killed / part)) == sorted(os.listdir(tmp_path / "whole" / part))


def test_resuming_refuses_other_edges_and_a_run_without_partitions(graph, tmp_path):
    output, resume = tmp_path / "model", {"resume": True}
    train(graph, output, epochs=1)
    with pytest.raises(DataError, match="edges have changed"):
        train(preprocess_arrow(TRAIN[1:], tmp_path / "other", 6), output, keywords=resume)
    with pytest.raises(UsageError, match="partitions was 6 and is now None"):
        whole_trainer.train(TRAIN, TrainingConfig(dim=16), CPU, TrainingRequest(output=output, resume=True))


def test_a_warm_start_matches_names(graph, tmp_path):
    old = whole_trainer.train(
        TRAIN, TrainingConfig(dim=16, epochs=1), CPU, TrainingRequest(output=tmp_path / "old")
    )
    new = train(
        graph, tmp_path / "new", keywords={"warm_start": tmp_path / "old"}, learning_rate=1e-9, epochs=1
    )
    torch.testing.assert_close(new.vectors(old.entity_names.names.to_pylist()), old.entities_ED)
    torch.testing.assert_close(new.relations_RD, old.relations_RD)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("loss", ["softmax", "logistic"])
def test_five_edges_in_eight_partitions_with_a_buffer_of_two(tmp_path, workers, loss):
    edges = pa.table({"head": [101, 101, 7, 8, 9], "tail": [124836179, 7, 8, 101, 9]})
    graph = preprocess_arrow(edges, tmp_path / "graph", 8, nodes=pa.table({"id": ["alone", "x" * 500_000]}))
    model = train(graph, tmp_path / "model", workers, buffer_partitions=2, loss=loss)
    assert 0 in graph.sizes and model.entity_count == 7 and model.relation_names.names.to_pylist() == ["edge"]
    assert model.vectors(["alone", "x" * 500_000, 124836179]).isfinite().all()
    assert model.vectors([101, 124836179]).abs().max(1).values.min() > 0.05


def test_a_diverging_run_stops_with_advice(graph, tmp_path):
    with pytest.raises(NumericalError, match="Lower learning_rate"):
        train(graph, tmp_path, optimizer="sgd", learning_rate=1e9)


def test_a_full_disk_is_said_before_training(graph, tmp_path, small_disk):
    events, large = [], {"dim": 4000, "keywords": {"emit": lambda event: events.append(event)}}
    with pytest.raises(StorageError, match=r"checkpoints need .* MiB in .* free"):
        train(graph, small_disk("1m"), swap_dir=tmp_path, **large)
    with pytest.raises(StorageError, match=r"No space left .* swap_dir"):
        train(graph, tmp_path, swap_dir=small_disk("1m"), **large)
    assert not events


@pytest.mark.parametrize(
    ("host", "device", "ranks", "settings", "expected"),
    [
        (2000, None, 1, {}, ("device", 16)),
        (500, None, 1, {}, ("disk", 5)),
        (2000, 2000, 1, {}, ("device", 16)),
        (2000, 400, 1, {}, ("host", 4)),
        (500, 400, 1, {}, ("disk", 4)),
        (2000, 2000, 1, {"buffer_partitions": 4}, ("host", 4)),
        (2000, None, 1, {"placement": "disk"}, ("disk", 8)),
        (2000, 900, 2, {}, ("device", 4)),
        (100, 400, 1, {"placement": "host"}, "host memory, and the budget is 100.0 MiB.*leave out placement"),
        (200, None, 1, {}, r"2 of 16 partitions .* needs 2\d\d.\d MiB .* memory_budget, use more partitions"),
        (2000, 100, 1, {}, "of device memory.* Raise device_budget"),
    ],
)
def test_the_placement_follows_from_the_budget(host, device, ranks, settings, expected):
    # Sixteen partitions of 64 MiB.
    arguments = [1 << 16] * 16, Footprint(learned_row_bytes=1024), Budget(host << 20, device and device << 20)
    with pytest.raises(OutOfMemoryError, match=expected) if isinstance(expected, str) else nullcontext():
        plan = choose(TrainingConfig(**settings), *arguments, ranks)
        assert (plan.placement, plan.capacity) == expected


@given(st.integers(2, 10**8), st.integers(20, 36), st.integers(1, 4))
def test_the_chosen_partitions_fit_the_budget(entities, power, workers):
    count = partitions_for(entities, 800, 1 << power, workers)
    if count < 1024:
        sizes = [entities // count + 1] * count
        plan = choose(TrainingConfig(), sizes, Footprint(learned_row_bytes=800), Budget(1 << power), workers)
        assert plan.capacity >= 4


def test_too_few_partitions_for_the_workers(tmp_path):
    graph = preprocess_arrow(edge_table([("a", "r", "b")]), tmp_path / "graph", 3)
    with pytest.raises(UsageError, match="2 workers need 4"):
        train(graph, tmp_path / "model", 2)

"""Orderings and the partition buffer."""

import itertools
import threading
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flink_gpu.compute.embeddings.partitioned.buffer import PartitionBuffer, buffer_rows
from flink_gpu.compute.embeddings.partitioned.ordering import furthest_ahead, schedule
from flink_gpu.compute.embeddings.partitioned.swapping import DiskStore, MemoryStore
from flink_gpu.errors import StorageError
from tests.embeddings.reference import beta_swaps

CPU = torch.device("cpu")


def counting_buffer(sizes, capacity, store, device=CPU):
    """Each row's `count` starts at 0, and its read-only `label` is its partition."""
    rows = buffer_rows(sizes, capacity)
    tables = {"count": torch.empty(rows, 3, device=device), "label": torch.empty(rows, device=device)}

    def fill(partition, views):
        for name, view in views.items():
            view.fill_(partition if name == "label" else 0)

    return PartitionBuffer(sizes, capacity, tables, store, fill, read_only=["label"])


@settings(max_examples=150)
@given(st.integers(1, 20), st.integers(2, 9), st.integers(1, 4), st.integers(0, 99))
def test_every_bucket_is_trained_exactly_once_an_epoch(partitions, capacity, ranks, seed):
    rounds = schedule(partitions, capacity, ranks, seed)
    trained = Counter(bucket for visits in rounds for visit in visits for bucket in visit.buckets)
    assert trained == Counter(itertools.product(range(partitions), repeat=2))
    for visits in rounds:
        held = [partition for visit in visits for partition in visit.partitions]
        assert len(visits) == ranks and len(held) == len(set(held))
        for visit in visits:
            assert len(visit.partitions) <= capacity
            assert set(itertools.chain(*visit.buckets)) <= set(visit.partitions)
    if ranks == 1:
        assert len(rounds) - 1 <= beta_swaps(partitions, capacity)


@pytest.mark.parametrize(
    ("partitions", "capacity", "bound", "beta"), [(6, 3, 6, 7), (16, 4, 38, 42), (32, 8, 67, 78)]
)
def test_real_swaps_are_no_more_than_betas(partitions, capacity, bound, beta):
    states = [visit.partitions for (visit,) in schedule(partitions, capacity, 1, 0)]
    with counting_buffer([2] * partitions, capacity, MemoryStore(CPU)) as buffer:
        list(buffer.visit(states))
    assert bound <= len(states) - 1 <= beta == beta_swaps(partitions, capacity)
    # A partition that still lies in the spare slot is not loaded again.
    assert partitions - capacity <= buffer.traffic.swaps <= len(states) - 1


def test_the_partition_needed_furthest_ahead_is_evicted():
    # The least recently used would be 0.
    states = furthest_ahead([(0, 1), (1, 2), (3, 3), (0, 3), (2, 2), (1, 1)], 3)
    assert states[:2] == [{0, 1, 2}, {0, 2, 3}]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("capacity", [2, 3, 7])
def test_no_update_is_lost(device, tmp_path, on_disk, capacity):
    sizes = [3, 0, 5, 1, 4, 2, 5]
    store = (
        DiskStore(tmp_path, {p: 12 * size for p, size in enumerate(sizes)}) if on_disk else MemoryStore(CPU)
    )
    with counting_buffer(sizes, capacity, store, torch.device(device)) as buffer:
        for epoch in range(2):
            visits = [visit for (visit,) in schedule(len(sizes), capacity, 1, epoch)]
            for at in buffer.visit([visit.partitions for visit in visits]):
                for head, _ in visits[at].buckets:
                    buffer.tables["count"][buffer.row_numbers([head])] += 1
            for partition, size in enumerate(sizes):
                rows = buffer.latest(partition)
                assert rows["count"].tolist() == [[7 * (epoch + 1)] * 3] * size
                assert rows["label"].tolist() == [partition] * size
    assert not list(tmp_path.iterdir())


def test_swaps_happen_while_the_caller_works():
    moved = threading.Event()

    class Watched(MemoryStore):
        def write(self, partition, rows):
            super().write(partition, rows)
            moved.set()

    with counting_buffer([1] * 4, 2, Watched(CPU)) as buffer:
        for at in buffer.visit([(0, 1), (0, 2), (0, 3)]):
            assert at == 0 or moved.wait(20)


def test_a_swap_file_that_cannot_fit_is_refused_at_once(small_disk):
    with pytest.raises(StorageError, match=r"2\.0 MiB of partitions .* No space left .* swap_dir"):
        DiskStore(small_disk("1m"), {0: 1 << 20, 1: 1 << 20})

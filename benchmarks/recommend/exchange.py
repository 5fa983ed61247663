"""The bytes that two ranks exchange for the tables in one step on Criteo-shaped ids, 8,192 rows each."""

from __future__ import annotations

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

import flink_gpu as gpu
from benchmarks.figures import Report
from benchmarks.recommend.support import DIM, id_batches, sizes
from flink_gpu.distributed.collectives import Group


def run(report: Report, device: str, quick: bool) -> None:
    counts = sizes(26, 10_000 if quick else 1_000_000)
    store = dist.HashStore()

    def one_rank(rank: int) -> list[int]:
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        group = Group(dist.ProcessGroupGloo(store, rank, 2, options))
        tables = {f"C{at}": gpu.recommend.EmbeddingTable(size, DIM) for at, size in enumerate(counts)}
        [ids] = id_batches(counts, 1, device, seed=rank)
        sent = []
        for deduplicate in (True, False):
            layer = gpu.recommend.EmbeddingLayer(tables, group, device, deduplicate=deduplicate)
            layer({"ids": ids}).concat().sum().backward()
            layer.step()
            sent.append(sum(dataclasses.astuple(layer.traffic)))
        return sent

    with ThreadPoolExecutor(2) as pool:
        distinct, every = map(sum, zip(*pool.map(one_rank, range(2)), strict=True))
    report.add(
        "Bytes exchanged for the tables in a step, 2 workers",
        f"{distinct / 1e6:.2f} MB",
        f"{every / 1e6:.2f} MB, without deduplication",
    )

"""Runs an algorithm on several ranks inside one process, over real Gloo groups on loopback."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from flink_gpu.distributed.collectives import Group


def run_ranks(size, body):
    """Call `body(group)` on `size` threads and return the results in rank order."""
    if size == 1:
        return [body(Group())]
    store = dist.HashStore()

    def run(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=30)
        return body(Group(dist.ProcessGroupGloo(store, rank, size, options)))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))

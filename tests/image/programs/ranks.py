"""Trains a gang with a rank in each of the cluster's four slots, and prints where they ran."""

import json
import os
import socket

import numpy as np

import flink_gpu as gpu


def loop(ctx):
    import torch

    rows = torch.tensor(sum(len(batch["id"]) for batch in ctx.batches(16)))
    torch.distributed.all_reduce(rows)
    shm = os.statvfs("/dev/shm")
    return [socket.gethostname(), os.getuid(), shm.f_blocks * shm.f_frsize, int(rows)]


t_env = gpu.environment(4, cluster="jobmanager:8081")
print(json.dumps(gpu.train(gpu.from_numpy(t_env, np.ones((128, 2))), loop, workers=4)))

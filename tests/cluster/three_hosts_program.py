"""The client program of test_three_hosts.py, which reads its reports: one JSON line each."""

import json
import os
import sys
import time
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from pyflink.table.expressions import col

import flink_gpu as gpu

STEP_ROWS, EPOCHS, RATE, MOMENTUM = 96, 2, 0.002, 0.9
FIRST_CHECKPOINT = 10


def samples():
    random = np.random.default_rng(0)
    x = random.standard_normal((60 * STEP_ROWS, 8))
    return x, x @ np.arange(8.0) + random.standard_normal(len(x))


def edges():
    return np.random.default_rng(1).integers(0, 300, (2, 3000))


def report(**facts):
    print("report", json.dumps(facts), flush=True)


def loop(ctx, pause):
    linear = torch.nn.Linear(8, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(linear.weight)
    model = ctx.data_parallel(linear)
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
    ctx.resume(model=model, optimizer=optimizer)
    first_step = ctx.step
    for _ in ctx.epochs(EPOCHS):
        for batch in ctx.batches(STEP_ROWS // ctx.world_size):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch["x"])[:, 0], batch["y"]).backward()
            optimizer.step()
            if ctx.step % 50 == FIRST_CHECKPOINT:
                ctx.checkpoint(model=model, optimizer=optimizer, host=os.uname().nodename)
            if ctx.step > FIRST_CHECKPOINT:
                ctx.log(first_step=first_step)
                time.sleep(pause)
    ctx.checkpoint(model=model, optimizer=optimizer, host=os.uname().nodename)
    return {"host": os.uname().nodename, "first_step": first_step, "weights": linear.weight[0].tolist()}


def main(cluster, output):
    t_env = gpu.environment(3, cluster=cluster)

    def located(head):
        return [os.uname().nodename] * len(head)

    head, tail = edges()
    links = gpu.from_arrow(t_env, pa.table({"head": head, "tail": tail})).filter(col("head") != col("tail"))
    links = gpu.map_batches(links, located, inputs=["head"], outputs={"host": "STRING"}, parallelism=3)
    gpu.persist(links, "links")
    report(links=gpu.to_arrow(gpu.persisted(t_env, "links")).to_pydict())

    def rank_pages():
        return gpu.to_arrow(gpu.graph.pagerank(gpu.persisted(t_env, "links"), workers=3)).to_pydict()

    report(scores=rank_pages())

    x, y = samples()
    table = gpu.from_arrow(t_env, pa.table({"x": list(x), "y": y}))
    placed = []

    def on_log(record):
        if not placed:
            placed.extend(gpu.load_checkpoint(output, rank)["host"] for rank in range(3))
            report(training_on=placed)

    try:
        gpu.train(table, partial(loop, pause=1), workers=3, output=output, on_log=on_log)
        report(error=None)
    except gpu.FlinkGpuError as error:
        report(error=[type(error).__name__, str(error)])

    ranks = gpu.train(table, partial(loop, pause=0), workers=2, output=output)
    report(resumed=ranks, saved=gpu.load_checkpoint(output)["model"]["weight"][0].tolist())

    input()  # The host is back.
    report(scores_afterwards=rank_pages())


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Gangs on GPUs, through real Flink."""

import numpy as np
import pytest
import torch

import flink_gpu as gpu
from flink_gpu.operators.gang import run_gang

pytestmark = [pytest.mark.gpu, pytest.mark.pretend_gpu, pytest.mark.flink]
MIB = 1 << 20


def test_a_gang_has_a_rank_for_each_gpu_by_default(make_env):
    points = gpu.from_numpy(make_env(4), np.ones((8, 2)))
    assert sorted(gpu.train(points, lambda ctx: ctx.device_name)) == ["cuda:0", "cuda:1"]
    assert gpu.train(points, lambda ctx: ctx.device_name, device="cuda:1") == ["cuda:1"]


def test_a_gang_that_finds_the_card_crowded_runs_again_on_a_cleared_one(make_env):
    t_env = make_env(
        1, config={"gpu.memory.limit": "64 mb", "gpu.device": "cuda:0", "gpu.persist.block-size": "1 mb"}
    )
    points = gpu.persist(gpu.from_numpy(t_env, np.ones((24 * 1024, 256))))

    def body(gang):
        total = sum(float(block.sum()) for (block,) in gang.inputs["points"].tensors(["vector"]))
        return total, len(torch.empty(50 * MIB, dtype=torch.uint8, device=gang.device))

    assert run_gang(body, name="crowded", inputs={"points": points}, restarts=0).values == [
        (6 * MIB, 50 * MIB)
    ]


def test_a_failed_capture_costs_the_process_and_the_gang_runs_again_without_graphs(make_env, tmp_path):
    def body(gang):
        import os

        from flink_gpu.kernels import replay

        with (tmp_path / "pids").open("a") as pids:
            print(os.getpid(), file=pids)
        if replay.refusal() is None:
            step = replay.Replay(gang.device)
            for _ in range(replay.EAGER_STEPS + 1):
                step(lambda ones: ones.sum().item(), [torch.ones(2, device=gang.device)])
        return replay.refusal()

    [reason] = run_gang(body, name="waits", t_env=make_env(1), device="cuda", restarts=0).values
    assert reason.startswith("a CUDA graph could not be recorded")
    assert len(set((tmp_path / "pids").read_text().split())) == 2

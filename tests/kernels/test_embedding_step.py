import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flink_gpu.compute.embeddings import stepping
from flink_gpu.kernels.precision import float32_products
from tests.embeddings.reference import CASES, assert_gradients, problem

triton = pytest.importorskip("triton")


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    output = tmp_path_factory.mktemp("triton") / "results.pt"
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.kernels.interpreted", str(output)]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
    return torch.load(output)


@pytest.mark.parametrize("case", CASES)
def test_interpreted_kernels_match_autograd(interpreted, case):
    assert_gradients(interpreted[case], *problem(CASES[case]))


def test_the_trial_keeps_sound_kernels_and_drops_faulty_ones(interpreted):
    # Without a GPU there is no CUDA graph, so the first choice fails in both.
    assert interpreted["sound path"].startswith("fused kernels (cannot run fused kernels in a CUDA graph")
    assert interpreted["faulty path"].startswith("torch (")


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_kernels_match_autograd_on_a_gpu(case):
    config, *arguments = problem(CASES[case], "cuda")
    with float32_products(torch.device("cuda"), "fp32"):
        assert_gradients(stepping._triton_gradients(config)(*arguments), config, *arguments)


@pytest.mark.gpu
def test_bf16_products_are_close_on_a_gpu():
    config, *arguments = problem({"model": "complex", "gpu_precision": "bf16"}, "cuda")
    assert_gradients(stepping._triton_gradients(config)(*arguments), config, *arguments, tolerance=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"relation_loss": 1.0}, {"optimizer": "adam", "model": "rotate"}])
def test_a_gpu_needs_no_fallback_and_no_synchronisation(settings):
    config, entities, relations, batch = problem(settings, "cuda")
    path = stepping.choose_path(config, len(entities), len(relations) // 2, entities.device)
    assert path == stepping.StepPath(fused=True, graphed=True)
    for fused in (True, False):
        eager = stepping.StepPath(fused=fused)
        decoder = stepping.BUILT_IN[config.model]
        stepper = stepping.Stepper(
            dataclasses.replace(config, fused=fused), decoder, entities, relations, eager
        )
        stepper(batch)
        torch.cuda.set_sync_debug_mode("error")
        try:
            stepper(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

"""Runs the fused embedding step in Triton's interpreter, which must be chosen before Triton is imported."""

import sys

import torch

from flink_gpu.compute.embeddings import stepping
from flink_gpu.kernels import embedding_step
from tests.embeddings.reference import CASES, problem


def main(output):
    results = {}
    for name, settings in CASES.items():
        config, *arguments = problem(settings)
        results[name] = tuple(stepping._triton_gradients(config)(*arguments))

    # The trial is given CPU tensors, and must still try Triton's kernels.
    stepping._host_gradients = stepping._triton_gradients
    config, cpu = problem({"model": "complex"})[0], torch.device("cpu")
    results["sound path"] = str(stepping.fastest_correct_path.__wrapped__(config, 9, 3, cpu))
    product = embedding_step._product
    embedding_step._product = lambda left, right, out: product(left, right, out).mul_(1.2)
    results["faulty path"] = str(stepping.fastest_correct_path.__wrapped__(config, 9, 3, cpu))
    torch.save(results, output)


if __name__ == "__main__":
    main(sys.argv[1])

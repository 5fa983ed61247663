"""Compiles the Triton kernels for one kind of card, with no card, as their callers would launch them.

    python -m tests.kernels.compiled 90

It prints, as JSON, what each caller compiled first, and what it compiled again for other counts.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from flink_gpu.kernels import embedding_step, kmeans_triton, knn_bounds, knn_triton, selftest_triton
from flink_gpu.kernels.score_terms import Scoring, Terms

compiled = {}


class Driver:
    """Triton's own binder runs, so it specialises on the arguments as it would on a card."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(function, *args, grid, warmup, _run=JITFunction.run, **kwargs):
    kernel = _run(function, *args, grid=grid, warmup=True, **kwargs)
    compiled[kernel.hash] = {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "cubin_bytes": len(kernel.asm["cubin"]),
    }


def search(metric, queries, width):
    def launch(count):
        # A range of rows starts anywhere in its run, and its bounds anywhere among the segment's.
        rows = torch.empty(2 * count, width)[count:]
        norms, scales, biases = (torch.empty(count) for _ in range(3))
        terms = {
            "cosine": Terms(norms, scales, None, None, False),
            "l2": Terms(norms, None, biases, torch.empty(width), True),
        }[metric]
        asked = queries + count % 17
        bounds = torch.empty(asked, count + knn_bounds.group_count(count))[:, count:]
        knn_triton.write_bounds(torch.empty(asked, width), torch.empty(asked), rows, terms, bounds)

    return launch


def cluster(count):
    rows, centers = torch.empty(count, 128), torch.ones(1 + count % 64, 128, dtype=torch.float64)
    labels = kmeans_triton.labels(rows, centers, Scoring.of(centers, torch.float32))
    kmeans_triton.sums_and_sizes(rows, centers.float(), labels)


def step(model, loss, dtype):
    fused = embedding_step.FusedStep(
        model=model, loss=loss, margin=1.0, temperature=1.0, n3=0.1, product_dtype=dtype
    )
    relations = torch.empty(4, {"dot": 0, "rotate": 100}.get(model, 200))

    def launch(count):
        chunks, queries, negatives = 3, 2 * count, 1000
        ids = torch.zeros((chunks, queries), dtype=torch.int64)
        fused(
            *(torch.empty(9, 200), relations, ids.new_zeros(chunks * (queries + negatives)), ids),
            *(torch.empty(chunks, queries), torch.empty(chunks, negatives), ids),
        )

    return launch


CALLERS = {
    "doctor": lambda _: selftest_triton.square[(1,)](torch.empty(64), COUNT=64),
    "a few queries": search("cosine", 1, 768),
    "many queries": search("l2", 100, 100),
    "k-means": cluster,
    "complex": step("complex", "softmax", torch.bfloat16),
    "rotate": step("rotate", "self_adversarial", torch.float32),
    "transe": step("transe", "margin", torch.float32),
    "distmult": step("distmult", "softmax", torch.bfloat16),
    "dot": step("dot", "softmax", torch.bfloat16),
}


def launched(launch, counts):
    before = set(compiled)
    for count in counts:
        launch(count)
    return [kernel for key, kernel in compiled.items() if key not in before]


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    JITFunction.run = compile_only
    embedding_step._product = lambda left, right, out: out
    first = {name: launched(launch, [272]) for name, launch in CALLERS.items()}
    again = {name: launched(launch, [1, 7, 100, 1025]) for name, launch in CALLERS.items()}
    print(json.dumps({"first": first, "again": again}))

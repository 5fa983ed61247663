"""Link-prediction quality with default settings, through the public API and real Flink jobs.

    python -m benchmarks.embeddings

ComplEx of dim 200 trains on FB15k-237 and on UMLS. The figure is the test split's filtered MRR. The preset
`best` runs whole on UMLS. On FB15k-237 a CPU would need most of a day for it, so there it is cut down.
"""

from __future__ import annotations

from typing import Any

from pyflink.table import TableEnvironment

import flink_gpu as gpu
from benchmarks.embeddings_support import split_files
from benchmarks.figures import Report, parser

SMALLER = {"dim": 500, "negatives": 1000, "epochs": 12}


def run(t_env: TableEnvironment, name: str, device: str, **settings: Any) -> tuple[float, str]:
    edges, valid, test = (gpu.read_edges(t_env, path) for path in split_files(name))
    edges = gpu.persist(edges)
    if "preset" in settings:
        settings |= {"validation": valid, "known": [test]}
    model = gpu.embeddings.train(edges, device=device, **settings)
    return model.evaluate(test, known=[edges, valid], device=device).mrr, f"{len(model.history)} epochs"


def main() -> None:
    options = parser(__doc__).parse_args()
    t_env = gpu.environment(1)
    with Report("embeddings", options) as report:
        mrr, cost = run(t_env, "umls", options.device)
        report.add(f"Test MRR, UMLS ({cost})", f"{mrr:.3f}")
        if not options.quick:
            mrr, cost = run(t_env, "umls", options.device, preset="best")
            report.add(f"Test MRR, UMLS, preset `best` ({cost})", f"{mrr:.3f}")
            mrr, cost = run(t_env, "fb15k-237", options.device)
            report.add(f"Test MRR, FB15k-237 ({cost})", f"{mrr:.3f}", target="0.32", met=mrr >= 0.32)
            mrr, cost = run(t_env, "fb15k-237", options.device, preset="best", **SMALLER)
            report.add(
                f"Test MRR, FB15k-237, preset `best` at dim 500 with 1,000 negatives ({cost})", f"{mrr:.3f}"
            )


if __name__ == "__main__":
    main()

"""Link-prediction quality with default settings, through the public API and real Flink jobs.

    python -m benchmarks.embeddings

ComplEx of dim 200 trains on FB15k-237 and on UMLS. The figure is the test split's filtered MRR. UMLS also
trains with the N3 weight that suits FB15k-237, to show what choosing it from the graph is worth.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pyflink.table import TableEnvironment

import flink_gpu as gpu
from benchmarks.embeddings_support import parser, show, split_files


def run(t_env: TableEnvironment, data: Path, name: str, device: str, **settings: Any) -> tuple[float, str]:
    edges, valid, test = (gpu.read_edges(t_env, path) for path in split_files(data, name))
    edges = gpu.persist(edges)
    model = gpu.embeddings.train(edges, device=device, **settings)
    metrics = model.evaluate(test, known=[edges, valid], device=device)
    seconds = sum(epoch.seconds for epoch in model.history)
    rate = gpu.to_arrow(edges).num_rows * len(model.history) / seconds
    return metrics.mrr, f"{len(model.history)} epochs, {seconds:.1f} s, {rate:,.0f} edges/s"


def main() -> None:
    options = parser(__doc__, "cpu").parse_args()
    t_env = gpu.environment(1)
    mrr, cost = run(t_env, options.data, "umls", options.device)
    fixed, _ = run(t_env, options.data, "umls", options.device, n3=0.05)
    rows = [(f"UMLS ({cost})", f"{mrr:.3f}", f"{fixed:.3f} (n3=0.05)", f"{mrr / fixed:.2f}", "")]
    if not options.quick:
        mrr, cost = run(t_env, options.data, "fb15k-237", options.device)
        rows.append((f"FB15k-237 ({cost})", f"{mrr:.3f}", "", "", "0.32 in 5 epochs"))
    show(f"Filtered test MRR on {options.device}", rows)


if __name__ == "__main__":
    main()

"""A trained encoder on another graph, whose nodes it may never have seen."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch import Tensor

from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.epochs import within_budget
from flink_gpu.compute.embeddings.gnn.encoder_files import StoredEncoder
from flink_gpu.compute.embeddings.gnn.layerwise import Layerwise
from flink_gpu.compute.embeddings.gnn.planning import lay_out
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.placement import Budget, swap_folder_of
from flink_gpu.compute.embeddings.partitioned.snapshots import describe_shards, entity_shard
from flink_gpu.errors import NumericalError
from flink_gpu.kernels.precision import float32_products
from flink_gpu.storage.paths import AnyPath


def apply(
    source: AnyPath, graph: PartitionedGraph, device: torch.device, output: AnyPath, budget: Budget
) -> None:
    """Write the model in `source` to `output`, with the nodes of `graph`. A new node's learned input is 0."""
    old = StoredEncoder(source)
    old.check_features(graph)
    encoder, contents = old.encoder.to(device), old.contents

    def inputs_of(partition: int) -> Tensor:
        features_NF = graph.features(partition).to(device) if graph.feature_dim else None
        learned_ND = None
        if old.config.embedding_dim:
            learned_ND = torch.zeros((graph.sizes[partition], old.config.embedding_dim), device=device)
            old.fill_inputs(graph, partition, learned_ND)
        return encoder.inputs(features_NF, learned_ND)

    (folder := model_files.MODEL.at(output)).prepare()
    with within_budget(device), ExitStack() as stack, float32_products(device, "fp32"):
        sizes = {"outputs": len(encoder.layers[-1].bias), "seeds": 0, "task_bytes": 0}
        config = TrainingConfig(optimizer="sgd")
        layout = lay_out(
            graph,
            config,
            old.config,
            **sizes,
            budget=budget,
            device=device,
            swap_folder=swap_folder_of(config, output),
        )
        outputs_of = Layerwise(graph, encoder, layout, stack).run(inputs_of)
        kept = {name: entry for name, entry in contents.files.items() if not name.startswith("entities-")}
        files = {}
        with folder.locked():
            for partition in range(graph.partitions):
                name, outputs_ND = f"entities-{partition:05}", outputs_of(partition)
                if not outputs_ND.isfinite().all():
                    raise NumericalError(
                        "Some outputs are not finite. Scale the features as they were in training."
                    )
                files[name] = folder.add(name, entity_shard(graph, partition, outputs_ND))
            folder.link(source, kept.values())
            nodes = describe_shards(config, graph, {}, ())
            description = contents.manifest | {
                key: nodes[key] for key in ("entities", "entity_shards", "entity_keys")
            }
            folder.commit(description, kept | files)

"""Link prediction: the plain trainer's step, on vectors that an encoder computes."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.epochs import describe_edges, epoch_seed, in_training, trainable_copy
from flink_gpu.compute.embeddings.gnn.config import EncoderConfig
from flink_gpu.compute.embeddings.gnn.network import Network, OutputsOf
from flink_gpu.compute.embeddings.history import Epoch
from flink_gpu.compute.embeddings.model_files import copy_into
from flink_gpu.compute.embeddings.module_decoders import make_decoder
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.ordering import schedule
from flink_gpu.compute.embeddings.partitioned.placement import Budget, Footprint
from flink_gpu.compute.embeddings.partitioned.validation import Validator
from flink_gpu.compute.embeddings.sampling import EdgeBatch, Sampler
from flink_gpu.compute.embeddings.stepping import Stepper, choose_path
from flink_gpu.compute.embeddings.warm_start import WarmStart
from flink_gpu.compute.fitting.modules import restore_module
from flink_gpu.compute.fitting.settings import Settings
from flink_gpu.distributed.collectives import Group
from flink_gpu.kernels.sparse_update import SparseOptimizer
from flink_gpu.storage.part_folders import Contents, Parts
from flink_gpu.storage.paths import AnyPath


class LinkObjective:
    is_classifier = False

    def __init__(
        self,
        graph: PartitionedGraph,
        config: TrainingConfig,
        encoder: EncoderConfig,
        module: torch.nn.Module | None = None,
    ) -> None:
        edges = graph.edge_counts["train"]
        config = config.for_graph(graph.entities, edges, len(graph.relations))
        config = dataclasses.replace(config, partitions=graph.partitions, smoothing=None)
        assert config.batch_size and config.chunks
        self.graph, self.config, self._module = graph, config, module
        self.encoder = encoder.for_links(config.dim, has_features=graph.feature_dim > 0)
        self.settings: Sequence[Settings] = config, self.encoder
        self.fingerprint, self.validates = graph.fingerprint, graph.validates
        self.outputs, self.examples, self._step_config = config.dim, edges, config.for_steps(edges)
        ends = 2 * ((self._step_config.batch_size or 0) + config.chunks)
        self.seeds = min(ends + config.chunks * (config.negatives or graph.entities), graph.entities)

    def reserve(self, budget: Budget) -> int:
        graph, config = self.graph, self.config
        step = Footprint.of(config, graph.entities, len(graph.relations), graph.edge_counts["train"])
        if not self.validates:
            return step.fixed_bytes
        self._validator = Validator(graph, config, budget, Group())
        return step.fixed_bytes + self._validator.bytes

    def open(self, network: Network) -> None:
        graph, config, device = self.graph, self.config, network.device
        assert config.init_scale
        self._network, self._module = network, trainable_copy(self._module, device)
        self._decoder = make_decoder(config.model, self._module)
        generator = torch.Generator(device).manual_seed(epoch_seed(config, 0, graph.partitions + 1))
        shape = config.relation_rows(len(graph.relations)), self._decoder.relation_dim(config.dim)
        self._relations_RD = torch.empty(shape, device=device).normal_(
            0, config.init_scale, generator=generator
        )
        rows = min(self.seeds, network.capacity * max(graph.sizes))
        self._encoded_UD = torch.zeros((rows, config.dim), device=device)
        # A sample's size changes from step to step, which a CUDA graph cannot replay.
        path = dataclasses.replace(
            choose_path(self._step_config, max(rows, 2), len(graph.relations), device), graphed=False
        )
        self._stepper = Stepper(config, self._decoder, self._encoded_UD, self._relations_RD, path)
        self._gradients = _GradientCatcher()
        self._stepper.optimizers["entities"] = cast(SparseOptimizer, self._gradients)
        self.loss = self._stepper.loss

    def steps(self, seed: int) -> Generator[float, None, None]:
        """A bucket trains once, among negatives and neighbours from all that the buffer then holds."""
        graph, network, sizes = self.graph, self._network, self.graph.bucket_sizes["train"]
        visits = [visit for (visit,) in schedule(graph.partitions, network.capacity, 1, seed)]
        visits = [visit for visit in visits if any(sizes[bucket] for bucket in visit.buckets)]
        generator = torch.Generator(network.device).manual_seed(seed)
        with in_training(self._module, network.device, seed + 1):
            for region, visit in zip(
                network.visit([visit.partitions for visit in visits]), visits, strict=True
            ):
                triples_T3, weights_T = region.edges(visit.buckets)
                sampler = Sampler(
                    self._step_config, triples_T3, weights_T, region.nodes, len(graph.relations)
                )
                for batch in sampler.epoch(generator):
                    self._step(batch, generator)
                    yield len(weights_T) / sampler.steps

    def _step(self, batch: EdgeBatch, generator: torch.Generator) -> None:
        chunks, queries = batch.relation_ids_CQ.shape
        seeds_U, places = batch.entity_ids.unique(return_inverse=True)
        # An edge that is to be predicted must not be read off the neighbourhood, as a test edge cannot be.
        hidden_T2 = batch.entity_ids[: chunks * queries].view(chunks, 2, -1).mT.flatten(0, 1)
        outputs_UD = self._network.encode(seeds_U, generator, hidden_T2)
        self._encoded_UD[: len(seeds_U)] = outputs_UD.detach()
        self._gradients.total_UD = torch.zeros_like(outputs_UD)
        self._stepper(batch._replace(entity_ids=places))
        self._network.backward(outputs_UD, self._gradients.total_UD)
        self._network.step(chunks * queries)

    def record(self, measured: Mapping[str, Any], outputs_of: OutputsOf | None) -> Epoch:
        if outputs_of is None:
            return Epoch(**measured)
        return self._validator.judged(Epoch(**measured), self._decoder, outputs_of, self._relations_RD)

    def work(self) -> str:
        graph = self.graph
        return describe_edges(self.facts()["step_path"], self.examples, graph.entities, len(graph.relations))

    def facts(self) -> dict[str, Any]:
        return dataclasses.asdict(self.encoder) | {
            "step_path": f"a {self.encoder.encoder} encoder and {self._stepper.path}",
            "has_loops": self.graph.has_loops,
            "unseen_validation_edges": self.graph.unseen["validation"],
        }

    def description(self) -> dict[str, Any]:
        return {}

    def parts(self) -> Parts:
        return model_files.small_parts(self.graph.relations, self._relations_RD, self._module)

    def optimizer_state(self) -> dict[str, Tensor]:
        return self._stepper.state()

    def restore(self, checkpoint: Contents) -> tuple[Epoch, ...]:
        if self._module is not None:
            restore_module(self._module, checkpoint.part("decoder"))
        with checkpoint.interpreting():
            copy_into({"vectors": self._relations_RD}, checkpoint.part("relations"))
            return model_files.read_history(checkpoint.manifest, Epoch)

    def adopt(self, path: AnyPath) -> None:
        old = WarmStart(path, self.config, self._module)
        old.fill_relations(self.graph.relations, self._relations_RD, self._module)


class _GradientCatcher:
    """Takes the place of the entities' optimizer, and sums their gradients for the encoder."""

    total_UD: Tensor

    def __init__(self) -> None:
        self.state: dict[str, Tensor] = {}

    def step(self, ids_M: Tensor, gradients_MD: Tensor) -> None:
        self.total_UD.index_add_(0, ids_M, gradients_MD)

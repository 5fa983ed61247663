"""Where the entities' rows live, and how many partitions the buffer holds, given the memory there is."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from flink_gpu.checks import describe_size
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.partitioned.buffer import buffer_rows
from flink_gpu.compute.embeddings.partitioned.graph import MOST_PARTITIONS
from flink_gpu.compute.embeddings.partitioned.swapping import DiskStore, MemoryStore, PartitionStore
from flink_gpu.errors import OutOfMemoryError, UsageError
from flink_gpu.runtime.discovery import free_host_memory, host_memory
from flink_gpu.storage.paths import AnyPath

_FREE_MEMORY_SHARE = 0.8
# The sampler's and the optimizer's bookkeeping, for a row in the buffer and for an edge in training.
_ROW_OVERHEAD, _EDGE_OVERHEAD = 48, 96
_STORED_EDGE_BYTES = 16
_LARGEST_PARTITION_BYTES = 512 << 20
_PARTITIONS_IN_A_BUDGET = 12


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What training needs, in bytes."""

    learned_row_bytes: int
    constant_row_bytes: int = 0
    """Read-only rows, which are in the buffer but never in a store."""
    fixed_bytes: int = 0
    """Whatever else is on the device: relations, a step's work, validation."""
    name_bytes: int = 0
    """Of all entities. One partition's names are in memory while it is saved."""
    edges: int = 0

    @classmethod
    def of(
        cls, config: TrainingConfig, entities: int, relations: int, edges: int, name_bytes: int = 0
    ) -> Footprint:
        """For plain embeddings, after `config.for_graph`."""
        assert config.batch_size and config.chunks
        queries, negatives = 2 * min(config.batch_size, edges), config.negatives or entities
        step = 2 * queries * negatives + 6 * (queries + config.chunks * negatives) * config.dim
        return cls(
            learned_row_bytes=config.row_bytes,
            fixed_bytes=4 * step + 4 * relations * config.row_bytes,
            name_bytes=name_bytes,
            edges=edges,
        )


@dataclass(frozen=True)
class Budget:
    """The bytes that one rank may take. Without an accelerator, `device` is None."""

    host: int
    device: int | None = None

    @classmethod
    def of(
        cls,
        config: TrainingConfig,
        device: torch.device,
        ranks_here: int = 1,
        device_limit: int | None = None,
        ranks_on_device: int = 1,
    ) -> Budget:
        """The configured budgets, or else this rank's share of most of what is free."""
        free = free_host_memory()
        if device.type == "cuda":
            unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            share = torch.cuda.mem_get_info(device)[0] // ranks_on_device + unused
            device_limit = min(share, device_limit or share)
        host = min(config.memory_budget or int(_FREE_MEMORY_SHARE * free / ranks_here), host_memory())
        if device_limit is None:
            return cls(host)
        return cls(host, min(config.device_budget or int(_FREE_MEMORY_SHARE * device_limit), device_limit))


@dataclass(frozen=True, kw_only=True)
class BufferPlan:
    placement: str
    capacity: int
    sizes: Sequence[int]
    footprint: Footprint
    budget: Budget
    ranks: int
    edges_at_once: int
    keeps_edges: bool
    """Whether the training edges stay in host memory once they are read."""

    def describe(self) -> str:
        state = describe_size(sum(self.sizes) * self.footprint.learned_row_bytes)
        budgets = f"{describe_size(self.budget.host)} of host memory"
        if self.budget.device is not None:
            budgets = f"{describe_size(self.budget.device)} of device memory and {budgets}"
        each = "" if self.ranks == 1 else f" on each of {self.ranks} workers"
        return (
            f"{self.placement}, with {self.capacity} of {len(self.sizes)} partitions in the buffer{each}. "
            f"Vectors and optimizer state take {state}; the budget is {budgets}"
        )

    def make_store(self, device: torch.device, swap_folder: Path, rank: int = 0) -> PartitionStore:
        """The store of the partitions whose home is `rank`."""
        if self.placement != "disk":
            return MemoryStore(device if self.placement == "device" else torch.device("cpu"))
        own = range(rank, len(self.sizes), self.ranks)
        extents = {p: self.sizes[p] * self.footprint.learned_row_bytes for p in own}
        # A gang's ranks swap in step, so there the operating system reads ahead and writes behind.
        return DiskStore(swap_folder, extents, uncached=self.ranks == 1)


def swap_folder_of(config: TrainingConfig, output: AnyPath) -> Path:
    """Where a run keeps its working files, which have no names. They need a disk."""
    return Path(config.swap_dir or (output if isinstance(output, Path) else tempfile.gettempdir()))


def partitions_for(entities: int, row_bytes: int, budget: int | None = None, workers: int = 1) -> int:
    """Enough partitions for several to fit `budget`, and for each worker to have two pairs."""
    largest = min((budget or host_memory()) / _PARTITIONS_IN_A_BUDGET, _LARGEST_PARTITION_BYTES)
    wanted = max(entities * (row_bytes + _ROW_OVERHEAD) / largest, 8, 4 * workers)
    return min(math.ceil(wanted / (2 * workers)) * 2 * workers, MOST_PARTITIONS)


def choose(
    config: TrainingConfig, sizes: Sequence[int], footprint: Footprint, budget: Budget, ranks: int = 1
) -> BufferPlan:
    """The fastest placement that fits, with the largest buffer, unless `config` fixes them."""
    partitions = len(sizes)
    if ranks > 1 and partitions < 2 * ranks:
        raise UsageError(
            f"Each worker trains on two partitions of its own, so {ranks} workers need {2 * ranks}, and "
            f"there are {partitions}. Use more partitions, or fewer workers."
        )
    most = partitions if ranks == 1 else partitions // (2 * ranks) * 2
    if (config.buffer_partitions or 0) > partitions:
        raise UsageError(f"buffer_partitions={config.buffer_partitions} exceeds the {partitions} partitions.")
    room = (budget.device or budget.host) // 16
    edges_at_once = min(max(room // _EDGE_OVERHEAD, config.batch_size or 1, 4096), 1 << 24)
    placements = ["device", "disk"] if budget.device is None else ["device", "host", "disk"]

    def needs(placement: str, capacity: int) -> tuple[int, int]:
        """The bytes on the device and on the host."""
        row = footprint.learned_row_bytes + footprint.constant_row_bytes
        device = buffer_rows(sizes, capacity, ranks) * (row + _ROW_OVERHEAD) + footprint.fixed_bytes
        device += min(edges_at_once, footprint.edges) * _EDGE_OVERHEAD
        host = max(sizes) * row + 2 * footprint.name_bytes // partitions
        if capacity < partitions and placement != "disk":
            share = max(sum(sizes[rank::ranks]) for rank in range(ranks)) * footprint.learned_row_bytes
            device, host = (device + share, host) if placement == "device" else (device, host + share)
        return (0, device + host) if budget.device is None else (device, host)

    def capacities(placement: str) -> list[int]:
        is_whole = placement == "device" and ranks == 1
        if config.buffer_partitions:
            capacity = min(config.buffer_partitions, most)
            # A buffer that was asked for is there to spare the device.
            return [] if is_whole and capacity < most and not config.placement else [capacity]
        largest = most if ranks > 1 else max(most // 2, min(2, most))
        return [most] if is_whole else list(range(largest, min(2, most) - 1, -1))

    options = [
        (p, c) for p in ([config.placement] if config.placement else placements) for c in capacities(p)
    ]
    for placement, capacity in options:
        device, host = needs(placement, capacity)
        if device <= (budget.device or 0) and host <= budget.host:
            return BufferPlan(
                placement=placement if capacity < partitions else "device",
                capacity=capacity,
                sizes=sizes,
                footprint=footprint,
                budget=budget,
                ranks=ranks,
                edges_at_once=edges_at_once,
                keeps_edges=host + footprint.edges * _STORED_EDGE_BYTES <= budget.host,
            )
    placement, capacity = options[-1]
    device, host = needs(placement, capacity)
    is_device = device > (budget.device or 0)
    setting, need, have = ("device", device, budget.device) if is_device else ("memory", host, budget.host)
    remedies = [
        (config.placement in ("device", "host"), "leave out placement"),
        (bool(config.buffer_partitions) and capacity > 2, "lower buffer_partitions"),
        (partitions < MOST_PARTITIONS, "use more partitions"),
        (True, "or lower dim, batch_size or negatives"),
    ]
    raise OutOfMemoryError(
        f"Training with placement={placement!r} and {capacity} of {partitions} partitions in the buffer "
        f"needs {describe_size(need)} of {'device' if is_device else 'host'} memory, and the budget is "
        f"{describe_size(have or 0)}. Raise {setting}_budget, "
        f"{', '.join(text for applies, text in remedies if applies)}."
    )

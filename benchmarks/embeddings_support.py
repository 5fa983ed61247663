"""What the embedding benchmarks share: data and timing."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import torch

from benchmarks.figures import data_folder
from flink_gpu.compute.embeddings.judging import evaluate
from flink_gpu.compute.embeddings.model import Embeddings
from flink_gpu.formats.edges import scan_edges


@dataclass(frozen=True)
class Splits:
    train: pa.Table
    valid: pa.Table
    test: pa.Table

    def test_mrr(self, model: Embeddings, device: torch.device) -> float:
        return evaluate(model.to(device), self.test, [self.train, self.valid]).mrr

    def validation_mrr(self, model: Embeddings) -> float:
        """On every fourth validation edge, filtered against all splits."""
        sample = self.valid.take(list(range(0, len(self.valid), 4)))
        return evaluate(model, sample, [self.train, self.valid, self.test]).mrr


def split_files(name: str) -> list[Path]:
    return [next(data_folder(name).glob(f"{split}.tsv*")) for split in ("train", "valid", "test")]


def read_splits(name: str) -> Splits:
    return Splits(*(scan_edges(path).to_arrow() for path in split_files(name)))

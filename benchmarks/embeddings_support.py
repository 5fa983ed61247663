"""What the embedding benchmarks share: arguments, data, timing and the table of results."""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import torch
from rich.console import Console
from rich.table import Table

from flink_gpu.compute.embeddings.model import Embeddings
from flink_gpu.formats.edges import scan_edges


@dataclass(frozen=True)
class Splits:
    train: pa.Table
    valid: pa.Table
    test: pa.Table

    def test_mrr(self, model: Embeddings, device: torch.device) -> float:
        return model.to(device).evaluate(self.test, [self.train, self.valid]).mrr

    def validation_mrr(self, model: Embeddings) -> float:
        """On every fourth validation edge, filtered against all splits."""
        sample = self.valid.take(list(range(0, len(self.valid), 4)))
        return model.evaluate(sample, [self.train, self.valid, self.test]).mrr


def parser(description: str | None, device: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    data = os.environ.get("FLINK_GPU_DATA", Path(__file__).parents[2] / "shared" / "data")
    arguments.add_argument("--data", type=Path, default=data, help="folder of fb15k/, fb15k-237/ and umls/")
    arguments.add_argument("--device", default=device)
    arguments.add_argument("--quick", action="store_true", help="a smoke run on UMLS")
    return arguments


def split_files(data: Path, name: str) -> list[Path]:
    found = [next((data / name).glob(f"{split}.tsv*"), None) for split in ("train", "valid", "test")]
    if None in found:
        raise SystemExit(f"{data / name} lacks train, valid or test .tsv files. Pass --data.")
    return [path for path in found if path]


def read_splits(data: Path, name: str) -> Splits:
    return Splits(*(scan_edges(path).to_arrow() for path in split_files(data, name)))


def training_seconds(model: Embeddings) -> float:
    return sum(epoch.seconds for epoch in model.history)


def show(title: str, rows: list[tuple[str, str, str, str, str]]) -> None:
    table = Table("figure", "ours", "baseline", "ratio", "target", title=title)
    for row in rows:
        table.add_row(*row)
    Console(width=130).print(table)

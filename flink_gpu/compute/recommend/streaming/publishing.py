"""Publishing a stream's model: now and then whole, and otherwise as the rows that have changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from flink_gpu.compute import bundles
from flink_gpu.compute.recommend import network_files
from flink_gpu.compute.recommend.layer import EmbeddingLayer
from flink_gpu.compute.recommend.stream_vocabulary import StreamVocabulary
from flink_gpu.distributed.collectives import Group
from flink_gpu.storage.part_folders import Entry
from flink_gpu.storage.paths import AnyPath

_MOST_CHANGES = 50


class Publisher:
    """A version's manifest lists the last whole tables, and then the changes since, in their order."""

    def __init__(
        self, output: AnyPath, layer: EmbeddingLayer, vocabulary: StreamVocabulary, group: Group
    ) -> None:
        self._folder, self._layer, self._vocabulary, self._group = (
            bundles.RECOMMENDERS.at(output),
            layer,
            vocabulary,
            group,
        )
        self._listed: dict[str, Entry] = {}
        self._changes = self._listed_rows = 0
        self._step: int | None = None

    def publish(self, step: int, description: Mapping[str, Any], small_files: Mapping[str, bytes]) -> None:
        """Every rank must call this. The first version of an attempt is whole, whatever the folder holds."""
        vocabulary, rank = self._vocabulary, self._group.rank
        expired, every = vocabulary.take_expired(), vocabulary.used_rows()
        rows = every if self._step is None else vocabulary.used_rows(after=self._step)
        if self._step is not None and step == self._step and not len(expired):
            return
        # A job that starts to score reads all files, which should not be much more than the model.
        if (
            self._step is None
            or self._changes >= _MOST_CHANGES
            or self._listed_rows + len(rows) > 3 * len(every)
        ):
            rows, expired, self._listed, self._changes, self._listed_rows = every, expired[:0], {}, 0, 0
        pieces = self._layer.pieces_at(torch.from_numpy(rows), state=False)
        files = dict(network_files.table_files(pieces, list(self._layer.tables), f"{self._changes}-{rank}"))
        if rank == 0:
            changed = np.union1d(rows, expired)
            keys = {"rows": changed.astype(np.int32), "keys": vocabulary.keys[changed].view(np.int64)}
            files |= {
                f"{network_files.KEY_FILES}{self._changes}": safetensors.numpy.save(keys),
                **small_files,
            }
        for own in self._group.all_gather_objects(
            {name: self._folder.add(name, each) for name, each in files.items()}
        ):
            self._listed |= own
        if rank == 0:
            with self._folder.locked():
                self._folder.commit(description, self._listed)
        self._group.barrier()
        self._step, self._changes, self._listed_rows = step, self._changes + 1, self._listed_rows + len(rows)

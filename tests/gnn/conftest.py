import itertools

import pytest
import torch

from benchmarks.arrow_graphs import preprocess_arrow
from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gnn import trainer
from flink_gpu.compute.embeddings.gnn.classes import ClassObjective
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig, EncoderConfig
from flink_gpu.compute.embeddings.gnn.links import LinkObjective
from flink_gpu.embeddings import Model, load
from tests.support.requests import take_request

_RUN_ARGUMENTS = ("resume", "warm_start", "emit", "budget")


class Lab:
    """Trains in this process, without Flink."""

    def __init__(self, folder):
        self._folder, self._numbers = folder, itertools.count()

    def folder(self):
        return self._folder / str(next(self._numbers))

    def graph(self, edges, partitions=1, **tables):
        return preprocess_arrow(edges, self.folder(), partitions, **tables)

    def classify(self, graph, labels, validation=None, output=None, device="cpu", **settings):
        run = {name: settings.pop(name) for name in _RUN_ARGUMENTS if name in settings}
        held_out = None if validation is None else [validation]
        task = ClassObjective(graph, ClassifierConfig.create(**settings), [labels], held_out)
        return load(self._train(task, device, output, run))

    def link(self, graph, output=None, device="cpu", module=None, **settings):
        run = {name: settings.pop(name) for name in _RUN_ARGUMENTS if name in settings}
        encoder = EncoderConfig.create(**{name: settings.pop(name, None) for name in EncoderConfig.names()})
        task = LinkObjective(graph, TrainingConfig.create(**{"dim": 16} | settings), encoder, module)
        return Model(model_files.load(self._train(task, device, output, run), module))

    def _train(self, task, device, output, run):
        folder = output or self.folder()
        place = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        run |= {"output": output, "scratch": folder}
        trainer.train(task, place, take_request(run), **run)
        return folder


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)

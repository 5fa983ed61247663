import dataclasses

from flink_gpu.compute.fitting.request import TrainingRequest


def take_request(keywords):
    """The request among a test's keywords, which loses them."""
    names = {field.name for field in dataclasses.fields(TrainingRequest)} & keywords.keys()
    return TrainingRequest(**{name: keywords.pop(name) for name in names})

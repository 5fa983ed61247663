"""The Kafka test's model, which workers import by name."""

import os

import numpy as np


def score(features):
    return features @ np.array([1, 10], features.dtype), np.full(len(features), os.getpid())

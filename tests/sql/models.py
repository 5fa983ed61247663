"""Python models, which workers import by name."""

import os
import time

import numpy as np


def describe(vectors, names, *, factor=1):
    sizes = np.full(len(vectors), len(vectors))
    return vectors * factor, [name.upper() for name in names], sizes


def dtypes(*columns):
    return [" ".join(str(column.dtype) for column in columns)] * len(columns[0]), sum(
        column.reshape(len(column), -1).sum(axis=1) for column in columns
    )


class Counting:
    """Numbers the instances that a process has built."""

    built = 0

    def __init__(self, start):
        Counting.built += 1
        self.value = start + Counting.built

    def __call__(self, ids):
        return np.full(len(ids), self.value), np.full(len(ids), os.getpid())


def process_id(ids):
    return np.full(len(ids), os.getpid())


def batch_rows(ids):
    return np.full(len(ids), len(ids))


def failing(ids):
    raise KeyError("no such weight")


def exiting(ids):
    os._exit(3)


def parse(texts, *, base=10):
    return [int(text, base) for text in texts]


def negated(rows):
    return [-row["batch_rows"] for row in rows]


def stalling(ids):
    time.sleep(60)

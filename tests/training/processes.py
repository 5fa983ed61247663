"""Runs the ranks of a gang in warm processes, without Flink."""

import gc
import multiprocessing
import os
from multiprocessing.connection import wait

import cloudpickle
import torch

from flink_gpu.distributed.rendezvous import join_group, outlives_its_gang


def _serve(pipe):
    torch.set_num_threads(1)
    gc.freeze()

    def exchange(mine):
        pipe.send(("exchange", mine))
        return pipe.recv()

    while True:
        body, options = cloudpickle.loads(pipe.recv())
        try:
            with join_group(host="127.0.0.1", exchange=exchange, **options) as group:
                outcome = body(group)
        except Exception as error:
            outcome = error
        pickled = cloudpickle.dumps(outcome)
        body = outcome = group = None
        pipe.send(("retired" if outlives_its_gang() else "outcome", pickled))


class Processes:
    """A pool whose processes join one gang after another, as device workers do."""

    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(
            [
                "torch._dynamo",
                "torch.distributed.fsdp",
                "pytest",
                "pandas",
                "flink_gpu.compute.training.running",
            ]
        )
        self._members = {}

    def outcomes(self, size, body, *, timeout=30.0, default_group=True, device="cpu", abandon=()):
        """Each rank's result or exception, or None where its process ended or it is in `abandon`."""
        pipes = [self._pipe(rank) for rank in range(size)]
        device = torch.device("cuda:0" if device == "cuda" else device)
        for rank, pipe in enumerate(pipes):
            options = {"rank": rank, "size": size, "timeout": timeout, "default_group": default_group}
            pipe.send(cloudpickle.dumps((body, options | {"device": device})))
        if size > 1:
            members = [pipe.recv()[1] for pipe in pipes]
            for pipe in pipes:
                pipe.send(members)
        outcomes = [None] * size
        pending = {pipe: rank for rank, pipe in enumerate(pipes) if rank not in abandon}
        while pending:
            for pipe in wait(list(pending)):
                rank = pending.pop(pipe)
                try:
                    kind, pickled = pipe.recv()
                    outcomes[rank] = cloudpickle.loads(pickled)
                    if kind == "retired":
                        self._end(rank)
                except (EOFError, ConnectionError):
                    self._end(rank)
        for rank in abandon:
            self._end(rank)
        return outcomes

    def run(self, size, body, **options):
        outcomes = self.outcomes(size, body, **options)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def kept(self, size):
        """The ranks below `size` whose process would serve the next gang."""
        return [rank for rank in range(size) if rank in self._members]

    def swap(self, first, second):
        """Give two warm processes each other's rank in the next gang."""
        self._members[first], self._members[second] = self._members[second], self._members[first]

    def close(self):
        for rank in list(self._members):
            self._end(rank)

    def _pipe(self, rank):
        if rank not in self._members:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._members[rank] = (process, ours)
        return self._members[rank][1]

    def _end(self, rank):
        process, pipe = self._members.pop(rank)
        process.kill()
        process.join()
        pipe.close()


def die():
    os._exit(1)

"""The `ctx` that a training loop is given."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset, get_worker_info

from flink_gpu.compute.fitting.reports import Progress, Reporter
from flink_gpu.compute.training import checkpoints, state
from flink_gpu.compute.training.batching import Batch, RowRun, Transform
from flink_gpu.compute.training.lockstep import Lockstep
from flink_gpu.compute.training.offload import Offload
from flink_gpu.compute.training.parallel import GradientWeights
from flink_gpu.compute.training.persisted_input import StoredInput
from flink_gpu.compute.training.position import Mark, Position
from flink_gpu.compute.training.recovering import Recovering
from flink_gpu.compute.training.steps import BatchOptions, StepRows
from flink_gpu.compute.training.streamed_input import Checkpointing, StreamedInput
from flink_gpu.distributed.collectives import Group
from flink_gpu.distributed.gang import Gang
from flink_gpu.distributed.torch_internals import is_sharded, unwrap
from flink_gpu.errors import UsageError
from flink_gpu.storage.paths import AnyPath

# The name of the persisted table among a gang's inputs.
INPUT = "table"
OTHER_TABLE = "table:"
"""Begins the names of the further tables."""


class Batches(IterableDataset):
    """What `ctx.batches` returns. Each iteration over it is one pass."""

    def __init__(self, context: Context, options: BatchOptions, table: StoredInput | None = None) -> None:
        self._context, self._table = context, table
        self._options = options

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            raise UsageError(
                "ctx.batches already prefetches. Iterate over it directly, or set num_workers=0."
            )
        if self._table is not None:
            return self._context._side_pass(self._table, self._options)
        return self._context._begin_pass(self._options)

    def __len__(self) -> int:
        """The number of batches in a whole pass over a persisted table."""
        source = self._table or self._context._input
        if isinstance(source, StreamedInput):
            raise TypeError(
                "Streamed input has no length until it ends. Train on gpu.persist(table) for one."
            )
        return source.count_steps(self._options)


class Context:
    """One rank of a training run.

    Attributes:
        rank, world_size: This rank's number, and how many there are. The ranks form torch.distributed's
            default process group, so its collectives and DistributedDataParallel work as usual.
        device: Where the batches are, and where the model belongs.
        device_name: The device as flink-gpu names it, such as `cuda:1` or `simulated:1`.
        group: The same ranks, with shorthands such as `all_reduce` and `all_gather_objects`.
        seed: The run's seed. Python's, NumPy's and torch's generators start from it on every rank.
        attempt: How many times the run has been restarted.
        total_rows: The size of a persisted table, or None for streamed input.
        trial: The parameters of this trial of a sweep; otherwise empty.
    """

    def __init__(
        self,
        gang: Gang,
        *,
        seed: int = 0,
        folder: AnyPath | None = None,
        trial: Mapping[str, Any] | None = None,
        resumes_after: int = 0,
        announces_resume: bool = False,
        batches_on_host: bool = False,
    ) -> None:
        """Only checkpoints with a number above `resumes_after` are resumed."""
        self.rank = gang.rank
        self.world_size = gang.size
        self.device = gang.device
        self.device_name = str(gang.placement)
        self.group = gang.group
        self.seed = seed
        self.attempt = gang.attempt
        self.trial = dict(trial or {})
        self.total_rows: int | None = None

        self._gang = gang
        self._folder = folder
        self._resumes_after, self._announces_resume = resumes_after, announces_resume
        self._resumed: tuple[AnyPath, int] | None = None
        # The last checkpoint and its mark, if no pass was under way then or has begun since.
        self._resting: tuple[AnyPath, Mark] | None = None
        self._position = Position()
        self._weights = GradientWeights()
        self._offloads: list[Offload] = []
        self._open_pass: weakref.ref[Generator[Batch, None, None]] | None = None
        self.reporter = Reporter(
            self.rank, gang.emit, self._progress, gang.recovery.gauges if gang.recovery else None
        )
        self._lockstep = Lockstep(self.group, self.reporter.warn)
        self._batch_device = torch.device("cpu") if batches_on_host else self.device
        # All ranks know these tables' steps, so they need no votes, and may read them within a pass.
        self._tables = {
            name.removeprefix(OTHER_TABLE): StoredInput(
                share, self.rank, self.world_size, self.device, Lockstep(Group(), self.reporter.warn)
            )
            for name, share in gang.inputs.items()
            if name.startswith(OTHER_TABLE)
        }
        self._recovering: Recovering | None = None
        self._input: StoredInput | StreamedInput
        if INPUT in gang.inputs:
            self._input = StoredInput(
                gang.inputs[INPUT], self.rank, self.world_size, self.device, self._lockstep
            )
            self.total_rows = self._input.total_rows
        else:
            assert gang.stream is not None
            checkpointing = None
            if gang.recovery is not None:
                self._recovering = Recovering(
                    gang.recovery, self.group, lambda: self._place(self._position.mark())
                )
                checkpointing = Checkpointing(gang.recovery, self._recovering.save)
            self._input = StreamedInput(
                gang.stream, self.rank, self._batch_device, self._lockstep, checkpointing
            )
        state.seed_generators(seed)

    @property
    def folder(self) -> AnyPath:
        """The run's folder, which all ranks share: the `output` if there is one, else a temporary one.

        Behind a URI it is a `RemotePath`, which has `/`, `exists`, `read_bytes` and `write_bytes`.
        """
        return self._folder or self._gang.folder

    @property
    def step(self) -> int:
        """How many batches this rank has been given, the current one and those before a resume included."""
        return self._position.step

    def batches(
        self,
        size: int,
        *,
        shuffle_buffer: int = 0,
        columns: Sequence[str] | None = None,
        ragged: Sequence[str] = (),
        drop_last: bool = False,
        prefetch: int = 4,
        synchronized: bool = True,
        transform: Transform | None = None,
        table: str | None = None,
    ) -> Batches:
        """The input as batches of at most `size` rows a rank: dicts from column name to tensor.

        All ranks get the same number of batches, however unevenly the rows arrive, so a step may use any
        collective. Iterating again makes a new pass over a persisted table, and continues streamed input.

        Args:
            shuffle_buffer: How many rows this rank holds back to draw from at random. For a persisted
                table it is a minimum: at least 256 MB are mixed at a time, anew in each pass.
            columns: The columns to deliver. The default is all.
            ragged: Array columns whose length varies. They arrive as `Ragged(values, offsets)`.
            drop_last: Leave out the last rows if they do not fill a batch on every rank.
            prefetch: How many batches to keep ready on the device, at least.
            synchronized: False gives this rank its own rows at its own pace, for a loop without collectives.
            transform: Makes what batches hold from a `pyarrow.RecordBatch`, on the prefetching thread: a
                dict with a NumPy array, or the values and offsets of lists, for each name.
            table: One of the run's `tables`, to read instead. Its batches are no steps, and a pass over it
                may lie within another.
        """
        options = BatchOptions(
            size=size,
            shuffle_buffer=shuffle_buffer,
            columns=None if columns is None else _names(columns),
            ragged=_names(ragged),
            drop_last=drop_last,
            prefetch=prefetch,
            synchronized=synchronized,
            transform=transform,
        )
        if table is not None and table not in self._tables:
            raise UsageError(
                f"The run has no table {table!r}. Pass it as tables={{{table!r}: ...}}. It has "
                f"{list(self._tables)}."
            )
        return Batches(self, options, None if table is None else self._tables[table])

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but without the epochs that were complete at the resumed checkpoint."""
        return self._position.epochs(count)

    def data_parallel(self, model: nn.Module, **options: Any) -> nn.Module:
        """Move `model` to the device and wrap it in DistributedDataParallel, which is given `options`.

        In a step where the ranks' batches differ in size, each rank's gradients are weighted by its rows.
        So for a loss that is a mean over rows, they equal those of one worker given all the step's rows.
        A model whose parameters `offload` has sharded is data parallel already, and is returned as it is.
        """
        if any(map(is_sharded, model.parameters())):
            if options:
                raise UsageError(
                    f"A model with sharded parameters takes no options, but got {sorted(options)}."
                )
            return model
        wrapped = DistributedDataParallel(model.to(self.device), **options)
        self._weights.watch([wrapped])
        return wrapped

    def offload(
        self, model: nn.Module, budget: int | str | None = None, *, parameters: bool | None = None
    ) -> Offload:
        """Keep what `model` holds on the device within `budget`, by swapping to host memory.

        Pass the model while it is still on the CPU, and make the optimizer afterwards. The model is changed
        in place; the result reports `bytes_swapped`.

        Args:
            budget: Bytes, or a size such as "4gb", for parameters, gradients, optimizer state and saved
                activations together. The default is half of the device's free memory.
            parameters: Whether parameters and optimizer state also go to the host, sharded over the ranks.
                By default they do if they alone exceed the budget.
        """
        offload = Offload(model, self.device, self.group, budget, parameters)
        self._weights.watch(offload.units)
        self._offloads.append(offload)
        return offload

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of the model's weights on the CPU, under the names that the unwrapped model uses.

        If its parameters are sharded, every rank must call this.
        """
        items = unwrap(model).state_dict().items()
        return {name: state.whole(item) if isinstance(item, torch.Tensor) else item for name, item in items}

    def checkpoint(self, **values: Any) -> AnyPath:
        """Save `values` with the input position and the random generators, and return the folder.

        A value is an object with a `state_dict`, or plain data, and may differ between ranks. Every rank
        must call this at the same step. The current batch counts as done. Inside `ctx.epochs`, a call
        after a whole pass marks the epoch as done, so it belongs last in the epoch. A pass that the loop has
        left early is continued by a resumed run.
        """
        mark = min(self._lockstep.gather(self._position.mark()))
        values = {**values, checkpoints.POSITION: self._place(mark)}
        folder = checkpoints.save(self.folder, self.rank, values, self._lockstep.gather)
        self._resting = None if self._position.is_in_pass else (folder, mark)
        return folder

    def resume(self, **values: Any) -> dict[str, Any]:
        """Continue from the run's last checkpoint, if there is one.

        Objects among `values` are loaded in place. Other values are defaults. The result holds every saved
        value that was not loaded into an object, or else its default. Where the number of ranks has changed,
        an object with `load_shards` is given every rank's state through that.

        On an unbounded table it continues from Flink's checkpoint, and each later one saves the objects and
        what the result then holds.
        """
        result = {name: value for name, value in values.items() if not state.has_state(value)}
        if self._recovering is not None:
            self._recovering.track({name: values[name] for name in values if name not in result}, result)
        if (checkpoint := self.resumable()) is None:
            return result
        rank = self.rank % len(checkpoint.ranks)
        names = checkpoint.names(rank)
        if missing := [name for name in values if name not in result and name not in names]:
            raise UsageError(
                f"The checkpoint in {checkpoint.folder} has no {missing[0]!r}. It holds {names}."
            )
        resized = len(checkpoint.ranks) != self.world_size
        sharded = [name for name in values if resized and hasattr(values[name], "load_shards")]
        for name in sharded:
            values[name].load_shards(checkpoint.read(each, name) for each in range(len(checkpoint.ranks)))
        saved = {name: checkpoint.read(rank, name) for name in names if name not in sharded}
        position = checkpoint.read(rank, checkpoints.POSITION)
        for name, value in saved.items():
            if state.has_state(values.get(name)):
                state.restore(values[name], value)
            else:
                result[name] = value
        if resized and (not sharded or any(map(checkpoint.differs, saved))):
            self.reporter.warn(
                f"{self.world_size} workers resume a checkpoint of {len(checkpoint.ranks)}. "
                "Values that differed between ranks are repeated or left out."
            )
        if self.total_rows is None and self.attempt and self._recovering is None:
            self.reporter.warn(
                "Streamed input has no position, so after the restart the pipeline runs again."
            )
        self._position.resume(
            position["input"],
            is_rewindable=self.total_rows is not None,
            has_epoch_ended=checkpoint.has_epoch_ended,
        )
        self._resumed = None if self._recovering else (checkpoint.folder, self.step)
        if self.rank == 0 and self._announces_resume:
            origin = "Flink's checkpoint" if self._recovering else checkpoint.folder
            self.reporter.warn(f"Resumed from {origin}, at step {self.step:,}.")
        state.restore_generators(position["generators"], self.device)
        return result

    def resumable(self) -> checkpoints.Checkpoint | None:
        """The checkpoint that `resume` would take."""
        return (
            self._recovering.restored
            if self._recovering
            else checkpoints.latest(self.folder, self._resumes_after)
        )

    def on_checkpoint(self, listener: Callable[[], object]) -> None:
        """Have all ranks call `listener` at each of Flink's checkpoints, and at the stream's end."""
        if self._recovering is None:
            raise UsageError(
                "Flink takes checkpoints only of a run on an unbounded table. Call ctx.checkpoint."
            )
        self._recovering.listeners.append(listener)

    def log(
        self, values: Mapping[str, Any] | None = None, /, *, step: int | None = None, **more: Any
    ) -> None:
        """Record numbers for the progress display and TensorBoard, at `step` or else at `ctx.step`.

        A tensor on a GPU is read in the background, so logging it does not stall the loop.
        """
        if values is not None and not isinstance(values, Mapping):
            raise UsageError("ctx.log takes named numbers, as in ctx.log(loss=loss).")
        self.reporter.log({**(values or {}), **more}, self.step if step is None else int(step))

    def report_idleness(self) -> None:
        """Tell the client if the loop has resumed a checkpoint and then taken no batch."""
        if self.rank == 0 and self._resumed is not None and self.step == self._resumed[1]:
            self.reporter.warn(
                f"Nothing was left to train: the run in {self._resumed[0].parent.parent} had finished. "
                "Train for more epochs, or pass resume=False or a new output to start anew."
            )

    def close(self) -> None:
        """Stop the background threads and take the hooks off the user's models."""
        self._end_pass()
        if isinstance(self._input, StreamedInput):
            self._input.close()
        if self._recovering is not None:
            self._recovering.close()
        self.reporter.close()
        self._weights.close()
        for offload in self._offloads:
            offload.close()

    def _place(self, mark: Mark) -> dict[str, Any]:
        return {"input": self._position.save(mark), "generators": state.generator_states(self.device)}

    def _side_pass(self, table: StoredInput, options: BatchOptions) -> Iterator[Batch]:
        with closing(table.steps(options, (self.seed, self.step), 0)) as steps:
            for rows, sizes in steps:
                if rows.count or options.synchronized:
                    yield _batch_of(rows, sizes, options, self.device)

    def _begin_pass(self, options: BatchOptions) -> Iterator[Batch]:
        self._end_pass()
        batches = self._pass(options)
        self._open_pass = token = weakref.ref(batches)
        yield from batches
        if self._open_pass is not token:
            raise UsageError("Another pass over ctx.batches began during this one. Passes cannot be nested.")

    def _end_pass(self) -> None:
        if self._open_pass is not None and (batches := self._open_pass()) is not None:
            batches.close()

    def _pass(self, options: BatchOptions) -> Generator[Batch, None, None]:
        steps = self._steps(options)
        if options.synchronized:
            self._lockstep.begin()
        if steps is None:
            self._lockstep.end(early=True)  # Another rank may have left this pass before its end.
            return
        self._note_ended_epoch()
        early = True
        try:
            with closing(steps):
                for rows, sizes in steps:
                    total = sum(sizes)
                    self._position.advance(rows.count, total)
                    if not rows.count and not options.synchronized:
                        continue
                    batch = _batch_of(rows, sizes, options, self._batch_device)
                    self._weights.set(batch.weight)
                    self._position.step += 1
                    yield batch
            early = False
        finally:
            self._weights.set(1.0)
            source, done = self._input, self._position.rows_in_pass
            self._position.end_pass(
                is_complete=isinstance(source, StreamedInput) or source.ends_at(options, done)
            )
            self._lockstep.end(early)

    def _note_ended_epoch(self) -> None:
        """A checkpoint cannot tell a `break` that stops training from one that shortens each epoch."""
        resting, self._resting = self._resting, None
        has_moved_on = resting is not None and self._position.done == (resting[1][0], resting[1][1] + 1)
        if resting and has_moved_on and self.rank == 0:
            checkpoints.note_epoch_ended(resting[0])

    def _steps(self, options: BatchOptions) -> Generator[StepRows, None, None] | None:
        position = self._position
        if isinstance(self._input, StreamedInput):
            if self._recovering is not None:
                self._recovering.begin(self.reporter.warn)
                self.reporter.announce_start()
            position.begin_pass({}, self.reporter.warn)
            return self._input.steps(options, (self.seed, self.rank, position.step))
        if not position.begin_pass(self._input.order(options, self.seed), self.reporter.warn):
            return None
        return self._input.steps(options, (self.seed, position.passes), position.rows_in_pass)

    def _progress(self) -> Progress:
        at = self._position
        fraction = at.rows_in_pass / self.total_rows if self.total_rows else None
        swapped = sum(offload.bytes_swapped for offload in self._offloads)
        return Progress(self.attempt, self.device_name, at.step, at.rows, at.passes, fraction, swapped)


def _batch_of(rows: RowRun, sizes: Sequence[int], options: BatchOptions, device: torch.device) -> Batch:
    batch = rows.to_batch(device)
    if options.synchronized and rows.count * len(sizes) != sum(sizes):
        batch.weight = rows.count * len(sizes) / sum(sizes)
    return batch


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)

import io
import json
import math

import numpy as np
import pytest
import torch
from rich.console import Console

from flink_gpu.errors import UsageError
from flink_gpu.operators.event_files import EventFile
from flink_gpu.operators.progress import ProgressDisplay
from tests.training.gangs import alone, samples


def events_of(loop, **options):
    events = []
    alone(loop, stored=samples(30), events=events, **options)
    return json.loads(json.dumps(events, allow_nan=False))


def logging_loop(ctx):
    total = torch.zeros(1, device=ctx.device)
    for batch in ctx.batches(10):
        total += batch.rows
        ctx.log({"[bold]train/rows": total}, half=np.float32(0.5))
    ctx.log(loss=float("nan"), step=99)


def test_logged_values_reach_the_callback_as_they_were_when_logged(device):
    records = []
    with ProgressDisplay(False, records.append) as progress, progress.run(None) as handle:
        for event in events_of(logging_loop, device=device):
            handle(event)
    expected = [(step, {"[bold]train/rows": 10.0 * step, "half": 0.5}) for step in (1, 2, 3)]
    assert [(record.step, record.values) for record in records[:3]] == expected
    assert records[3].step == 99 and math.isnan(records[3].values["loss"])


@pytest.mark.parametrize(
    ("show", "terminal", "shown"),
    [(None, True, True), (None, False, False), (True, False, True), (False, True, False)],
)
def test_the_display_shows_the_position_and_the_latest_values(show, terminal, shown):
    console = Console(file=io.StringIO(), force_terminal=terminal, width=200)
    with ProgressDisplay(show, None, console) as progress, progress.run(None) as handle:
        for event in events_of(logging_loop):
            handle(event)
    text = console.file.getvalue()
    assert ("1 (100%)" in text and "[bold]train/rows=30 half=0.5 loss=nan" in text) if shown else text == ""


def test_only_single_numbers_are_logged():
    with pytest.raises(UsageError, match=r"'loss' is a tensor of shape \(2,\)"):
        events_of(lambda ctx: ctx.log(loss=torch.ones(2)))


def test_an_event_has_the_bytes_that_tensorboard_writes(tmp_path):
    events = EventFile(tmp_path)
    events.add(300, 1700000000.5, {"loss": 0.25, "größe": -2.0})
    events.close()
    [path] = tmp_path.glob("events.out.tfevents.*")
    # From tensorboard.summary.writer.record_writer.RecordWriter, given the same Event.
    expected = (
        "2b00000000000000861bc34b0900002040fc54d94110ac022a1d0a0b0a04"
        "6c6f7373150000803e0a0e0a076772c3b6c39f6515000000c02e3be278"
    )
    assert path.read_bytes().endswith(bytes.fromhex(expected))
    assert b"brain.Event:2" in path.read_bytes()[:40]

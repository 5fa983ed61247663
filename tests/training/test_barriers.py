"""Ranks that meet the barriers of Flink's checkpoints at different times, or not at all."""

from pathlib import Path

import pytest
import torch

from flink_gpu.distributed.gang import BarrierError
from flink_gpu.errors import UsageError
from tests.recommend.gangs import run_gang
from tests.training.gangs import run_rank, samples

SAMPLE = Path(__file__).parents[1] / "samples" / "stream-state-v1"


class Script:
    """A rank's stream and its `Recovery`. A range is rows, a number a barrier, a negative an abort."""

    def __init__(self, steps, state):
        self._steps, self.state, self.aborted, self.gauges = iter(steps), state, (), {}
        self._waits_at, self.stored = None, {}
        state.touch()

    def __iter__(self):
        return self

    def __next__(self):
        if self._waits_at is not None:
            return None
        step = next(self._steps)
        if isinstance(step, range):
            return samples(len(step), step.start).to_batches()[0]
        if isinstance(step, int) and step > 0:
            self._waits_at = step
            raise BarrierError(step)
        self.aborted += (-step,) if step else ()
        return None

    def release(self):
        self.stored[self._waits_at], self._waits_at = self.state.read_bytes(), None


def counting(ctx):
    state = ctx.resume(counts=torch.zeros(300, dtype=torch.int64), own=[ctx.rank])
    for batch in ctx.batches(8, shuffle_buffer=20):
        state["counts"] += ctx.group.all_reduce(torch.bincount(batch["id"], minlength=300))
    return torch.arange(300).repeat_interleave(state["counts"]).tolist(), state["own"]


def run(folder, *steps, states=()):
    scripts = [Script(own, folder / f"state-{rank}") for rank, own in enumerate(steps)]
    for rank, script in enumerate(scripts):
        script.state.write_bytes(states[rank] if states else b"")
    results = run_gang(
        len(steps),
        lambda gang: run_rank(gang.group, counting, stream=scripts[gang.rank], recovery=scripts[gang.rank]),
    )
    return results, scripts


def test_a_checkpoint_holds_exactly_the_rows_before_its_barriers(tmp_path):
    first = [range(100), 1, range(103, 104), 2, 3, range(200, 250)]
    second = [None, None, range(100, 103), 1, 2, None, 3, range(104, 200)]
    results, scripts = run(tmp_path, first, second)
    assert results[0][0] == list(range(250))
    for number, rows in [(1, 103), (2, 104), (3, 104)]:
        one, other = (script.stored[number] for script in scripts)
        for states in ([one, other], [other, one], [one + other], [b"", other, one]):
            restored, _ = run(tmp_path, *[[]] * len(states), states=states)
            assert restored == [(list(range(rows)), [rank % 2]) for rank in range(len(states))]


@pytest.mark.parametrize(
    "skipping", [[-1, range(30, 90), None, 2], [range(30, 90), 2]], ids=["aborted", "overtaken"]
)
def test_a_barrier_that_one_rank_skips_stops_nobody(tmp_path, skipping):
    results, scripts = run(tmp_path, [range(20), 1, range(20, 30), 2], skipping)
    assert results[0][0] == list(range(90)) and scripts[0].stored[1] == b""
    assert run(tmp_path, [], [], states=[script.stored[2] for script in scripts])[0][1][0] == list(range(90))
    with pytest.raises(UsageError, match="lacks the state of some workers"):
        run(tmp_path, [], states=[scripts[0].stored[2]])


def test_the_state_of_format_1(tmp_path):
    results, _ = run(
        tmp_path, [range(5, 7)], [], states=[path.read_bytes() for path in sorted(SAMPLE.iterdir())]
    )
    assert results == [(list(range(7)), [0]), (list(range(7)), [1])]

import json
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from flink_gpu.compute.training.checkpoints import load_checkpoint
from flink_gpu.errors import StorageError, UsageError
from tests.training.gangs import Share, alone, loss_of, network, samples, together


def training(fail_at=None, size=8, shuffle_buffer=0):
    """A loop with dropout, Adam and a schedule. It checkpoints every third step and after each epoch."""

    def loop(ctx):
        model = nn.Sequential(nn.Dropout(0.2), network()).to(ctx.device)
        model = ctx.data_parallel(model) if ctx.world_size > 1 else model
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
        parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
        seen = ctx.resume(**parts, seen=[])["seen"]
        for _ in ctx.epochs(3):
            for batch in ctx.batches(size, shuffle_buffer=shuffle_buffer):
                if ctx.step == fail_at:
                    return None
                optimizer.zero_grad()
                loss_of(model, batch).backward()
                optimizer.step()
                seen += batch["id"].tolist()
                if ctx.step % 3 == 0:
                    ctx.checkpoint(**parts, seen=seen)
            schedule.step()
            ctx.checkpoint(**parts, seen=seen)
        return seen, ctx.state_dict(model), ctx.step

    return loop


@pytest.mark.parametrize(("shuffle_buffer", "window_bytes"), [(0, 1), (20, 1), (20, 1 << 30)])
@pytest.mark.parametrize("fail_at", [2, 5, 8, 11, 21])
def test_a_resumed_run_equals_an_uninterrupted_one(
    monkeypatch, tmp_path, device, shuffle_buffer, window_bytes, fail_at
):
    monkeypatch.setattr("flink_gpu.compute.training.persisted_input._WINDOW_BYTES", window_bytes)

    def run(folder, fail_at=None):
        loop = training(fail_at, shuffle_buffer=shuffle_buffer)
        return alone(loop, stored=samples(50), folder=tmp_path / folder, device=device)

    expected = run("whole")
    assert Counter(expected[0]) == dict.fromkeys(range(50), 3)
    assert run("parts", fail_at) is None
    torch.testing.assert_close(run("parts"), expected, rtol=0, atol=0)
    torch.testing.assert_close(run("parts"), expected, rtol=0, atol=0)


def test_two_ranks_resume_and_write_shared_state_once(processes, tmp_path):
    def run(folder, fail_at=None):
        loop = training(fail_at, shuffle_buffer=20)
        return together(processes, 2, loop, stored=samples(97), folder=tmp_path / folder)

    expected = run("whole")
    run("parts", 14)
    torch.testing.assert_close(run("parts"), expected, rtol=0, atol=0)
    _, last = sorted((tmp_path / "parts" / "checkpoints").iterdir())
    first, second = json.loads((last / "manifest.json").read_text())["ranks"]
    assert first["model"] == second["model"] and first["seen"] != second["seen"]
    assert load_checkpoint(tmp_path / "parts", rank=1)["seen"] == expected[1][0]
    nn.Sequential(nn.Dropout(), network()).load_state_dict(load_checkpoint(last)["model"])


def counting(size, stop_at=None, **options):
    def loop(ctx):
        ctx.resume()
        seen = []
        for _ in range(2):
            for batch in ctx.batches(size, **options):
                seen += batch["id"].tolist()
                if ctx.step == stop_at:
                    ctx.checkpoint()
                    return seen
        return seen

    return loop


@pytest.mark.parametrize("shuffle_buffer", [0, 20])
def test_a_pass_resumes_with_other_workers_and_sizes(processes, tmp_path, shuffle_buffer):
    options = {"stored": samples(43), "folder": tmp_path}
    before = together(processes, 2, counting(5, stop_at=7, shuffle_buffer=shuffle_buffer), **options)
    after = together(processes, 3, counting(4, shuffle_buffer=shuffle_buffer), **options)
    assert Counter(row for ids in before + after for row in ids) == dict.fromkeys(range(43), 2)


@pytest.mark.parametrize(("size", "generation", "named"), [(4, "first", "size"), (5, "second", "table")])
def test_a_position_that_no_longer_applies_restarts_the_pass_and_says_so(
    monkeypatch, tmp_path, size, generation, named
):
    monkeypatch.setattr("flink_gpu.compute.training.persisted_input._WINDOW_BYTES", 1)
    alone(counting(5, stop_at=6, shuffle_buffer=8), stored=samples(20), folder=tmp_path)
    events, table = [], Share(samples(20), generation)
    seen = alone(counting(size, shuffle_buffer=8), stored=table, folder=tmp_path, events=events)
    assert sorted(seen) == list(range(20))
    assert any(f"differ from the checkpoint: ['{named}']" in event.get("message", "") for event in events)


def test_streamed_input_resumes_the_state_and_reads_all_it_is_given(tmp_path):
    def loop(ctx):
        rows = ctx.resume(rows=0)["rows"] + sum(batch.rows for batch in ctx.batches(4))
        ctx.checkpoint(rows=rows)
        return rows, ctx.step

    assert [alone(loop, stream=samples(10), folder=tmp_path) for _ in range(2)] == [(10, 3), (20, 6)]


def test_plain_values_keep_their_types(tmp_path):
    plain = {(1, "a"): [None, True, 2**70, float("inf"), "ü", b"\0\xff", {3}, Counter("aab")], "tensor": {}}
    tensor = torch.arange(6, dtype=torch.bfloat16).view(2, 3).T
    values = {"plain": plain, "twice": [tensor, tensor], "array": np.eye(2, dtype=np.uint32)[::-1]}
    alone(lambda ctx: ctx.checkpoint(**values), stream=[], folder=tmp_path)
    loaded = load_checkpoint(tmp_path)
    assert loaded["plain"] == plain and isinstance(loaded["plain"][1, "a"][-1], Counter)
    torch.testing.assert_close(loaded["twice"], values["twice"])
    np.testing.assert_array_equal(loaded["array"], values["array"], strict=True)


@pytest.mark.parametrize("pattern", ["*.safetensors", "manifest.json"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-90] + b"0" + data[-89:][::-1]]
)
def test_a_damaged_file_is_named(tmp_path, pattern, damage):
    folder = alone(lambda ctx: ctx.checkpoint(weights=torch.rand(99)), stream=[], folder=tmp_path)
    path = next(folder.glob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StorageError, match=f"{path} is missing or damaged"):
        alone(lambda ctx: ctx.resume(), stream=[], folder=tmp_path)


def test_an_unfinished_checkpoint_is_passed_over(tmp_path):
    folders = alone(lambda ctx: [ctx.checkpoint(n=n) for n in range(2)], stream=[], folder=tmp_path)
    (folders[1] / "manifest.json").unlink()
    assert load_checkpoint(tmp_path) == {"n": 0}
    alone(lambda ctx: ctx.checkpoint(n=2), stream=[], folder=tmp_path)
    assert load_checkpoint(tmp_path) == {"n": 2} and not folders[1].exists()


def test_misuse_is_named(tmp_path):
    with pytest.raises(StorageError, match="no checkpoint in"):
        load_checkpoint(tmp_path)
    with pytest.raises(UsageError, match=r"cannot hold extra\['f'\], which is a builtin"):
        alone(lambda ctx: ctx.checkpoint(extra={"f": print}), stream=[], folder=tmp_path)
    with pytest.raises(UsageError, match=r"has no 'model'. It holds \['n'\]"):
        alone(lambda ctx: [ctx.checkpoint(n=1), ctx.resume(model=network())], stream=[], folder=tmp_path)


def test_a_checkpoint_on_one_rank_only_is_an_error_not_a_hang(processes, tmp_path):
    def loop(ctx):
        for _ in ctx.batches(4):
            if ctx.rank == 0:
                ctx.checkpoint()

    for error in together(processes, 2, loop, stored=samples(40), folder=tmp_path, raising=False):
        assert "Every rank must call ctx.checkpoint at the same step" in str(error)

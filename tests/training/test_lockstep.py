import itertools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from flink_gpu.errors import GangError
from tests.training.gangs import global_steps, loss_of, network, run_rank, samples, sgd, together, train_alone

pytestmark = pytest.mark.torch_internals


def skewed(*counts):
    return lambda rank: samples(counts[rank], sum(counts[:rank]))


@pytest.mark.parametrize("counts", [(0, 1, 1000), (1000, 0, 1), (0, 0, 97), (0, 1, 0), (0, 0, 0)])
def test_uneven_ranks_lose_no_row_and_get_exact_gradients(processes, device, counts):
    results = together(processes, 3, lambda ctx: sgd(ctx, 16), streams=skewed(*counts), device=device)
    steps = global_steps(ids for ids, _ in results)
    assert sorted(itertools.chain(*steps)) == list(range(sum(counts)))
    assert sum(counts) < 3 or all(0 < len(batch) <= 16 for ids, _ in results for batch in ids)
    for _, weights in results:
        torch.testing.assert_close(weights, train_alone(steps))


def test_the_vote_covers_plain_ddp_and_the_loops_own_collectives(processes):
    def loop(ctx):
        model = DistributedDataParallel(network())
        seen = 0
        for batch in ctx.batches(32, shuffle_buffer=50):
            loss_of(model, batch).backward()
            rows = torch.tensor(batch.rows)
            dist.all_reduce(rows)
            seen += int(rows)
        return seen

    assert together(processes, 3, loop, streams=skewed(0, 1, 1000)) == [1001] * 3


@pytest.mark.parametrize("kind", ["stored", "streamed"])
def test_two_workers_take_the_same_steps_as_one(processes, kind):
    table = samples(203)
    dealt = {"streams": lambda rank: table.take(list(range(rank, 203, 2)))}
    results = together(
        processes, 2, lambda ctx: sgd(ctx, 8), **({"stored": table} if kind == "stored" else dealt)
    )
    steps = [list(range(start, min(start + 16, 203))) for start in range(0, 203, 16)]
    assert list(map(sorted, global_steps(ids for ids, _ in results))) == steps
    torch.testing.assert_close(results[1][1], train_alone(steps))


def test_shuffled_steps_of_a_small_table_do_not_depend_on_the_workers(processes):
    def steps(workers):
        def loop(ctx):
            batches = ctx.batches(12 // workers, shuffle_buffer=10)
            return [batch["id"].tolist() for batch in batches], len(batches)

        results = together(processes, workers, loop, stored=samples(103))
        assert all(len(ids) == length for ids, length in results)
        return global_steps(ids for ids, _ in results)

    assert steps(1) == steps(2) == steps(3)


@pytest.mark.parametrize("count", [1, 97, 500])
@pytest.mark.parametrize("window_bytes", [1, 1 << 30])
def test_a_shuffled_stored_table_is_shared_out_exactly(processes, count, window_bytes):
    def loop(ctx):
        with mock.patch("flink_gpu.compute.training.persisted_input._WINDOW_BYTES", window_bytes):
            return sgd(ctx, 16, shuffle_buffer=40)

    results = together(processes, 3, loop, stored=samples(count))
    steps = global_steps(ids for ids, _ in results)
    assert sorted(itertools.chain(*steps)) == list(range(count))
    torch.testing.assert_close(results[2][1], train_alone(steps))


def test_weights_hold_when_gradients_accumulate(processes):
    def loop(ctx):
        model = ctx.data_parallel(network())
        for batch in ctx.batches(2):
            loss_of(model, batch).backward()
        return model.module[0].weight.grad

    def reference(ctx):
        model = network()
        for batch in ctx.batches(4):
            loss_of(model, batch).backward()
        return model[0].weight.grad

    [expected] = together(processes, 1, reference, stored=samples(7))
    torch.testing.assert_close(together(processes, 2, loop, stored=samples(7)), [expected] * 2)


def test_a_rank_that_starves_until_another_reads_on_does_not_deadlock(processes, tmp_path):
    def streams(rank):
        if rank == 0:
            yield from samples(2000).to_batches(10)
            (tmp_path / "read").touch()
        while not (tmp_path / "read").exists():
            yield None

    results = together(processes, 2, lambda ctx: sum(batch.rows for batch in ctx.batches(8)), streams=streams)
    assert results == [1000, 1000]


def test_slow_input_is_not_a_stall(processes):
    def streams(rank):
        yield from [None] * 100 * rank
        yield from samples(3).to_batches()

    results = together(processes, 2, lambda ctx: len(list(ctx.batches(4))), streams=streams, timeout=1.5)
    assert results == [1, 1]


@pytest.mark.parametrize("how", ["break", "return"])
def test_one_rank_leaving_ends_the_pass_for_ranks_that_depend_on_it(processes, how):
    def loop(ctx):
        model = ctx.data_parallel(network())
        for batch in ctx.batches(4):
            loss_of(model, batch).backward()
            if ctx.rank == 1 and ctx.step == 3:
                if how == "return":
                    return 3
                break
        if how == "break":
            dist.barrier()
        return ctx.step

    def body(group):
        events = []
        return run_rank(group, loop, stream=samples(400), events=events), events

    (first, events), (second, _), (third, _) = processes.run(3, body)
    assert (first, second, third) == (3, 3, 3)
    assert any("Rank 1 left ctx.batches early" in event.get("message", "") for event in events)


def test_independent_ranks_go_on_and_the_one_that_left_stops_blocking_the_producer(processes, tmp_path):
    def streams(rank):
        yield from samples(200).to_batches(10)
        (tmp_path / str(rank)).touch()
        while not (tmp_path / "0").exists():
            yield None

    def loop(ctx):
        rows = sum(batch.rows for batch in itertools.islice(ctx.batches(4), None if ctx.rank else 1))
        return ctx.group.all_gather_objects(rows)

    assert together(processes, 2, loop, streams=streams) == [[4, 200]] * 2


def test_ranks_that_break_together_continue_the_stream(processes):
    def loop(ctx):
        return [[int(batch["id"][0]) for batch in itertools.islice(ctx.batches(2), 3)] for _ in range(3)]

    assert together(processes, 2, loop, streams=skewed(16, 16))[0] == [[0, 2, 4], [6, 8, 10], [12, 14]]


def test_one_rank_may_make_a_pass_of_its_own(processes):
    def loop(ctx):
        own = sum(batch.rows for batch in ctx.batches(4, synchronized=False)) if ctx.rank == 0 else 0
        return own, sum(batch.rows for batch in ctx.batches(4))

    assert together(processes, 2, loop, stored=samples(41)) == [(21, 21), (0, 20)]


def test_a_rank_that_stalls_between_batches_is_named(processes):
    def loop(ctx):
        for _ in ctx.batches(4):
            time.sleep(60 * (ctx.rank == 1))

    def body(group):
        return run_rank(group, loop, stored=samples(100))

    error, _ = processes.outcomes(2, body, timeout=1.5, abandon=[1])
    assert isinstance(error, GangError)
    assert str(error).startswith("Rank 1 on 127.0.0.1 stalled in loop")


def test_an_error_in_one_rank_is_not_held_up_by_the_others_collective(processes):
    def loop(ctx):
        model = ctx.data_parallel(network())
        for batch in ctx.batches(4):
            (loss_of(model, batch) * (1 / ctx.rank)).backward()

    own, other = together(processes, 2, loop, stored=samples(100), timeout=3, raising=False)
    assert isinstance(own, ZeroDivisionError)
    assert str(other).startswith("Rank 0 on 127.0.0.1 failed: ZeroDivisionError")

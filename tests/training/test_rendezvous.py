import os
import signal
import socket
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from flink_gpu.distributed.peers import Peers, listen
from flink_gpu.distributed.rendezvous import choose_backend, interface_of, join_group
from flink_gpu.errors import GangError
from tests.support.hosts import hosts
from tests.training.processes import die

pytestmark = pytest.mark.torch_internals
both_kinds = pytest.mark.parametrize("default_group", [True, False])


def listening():
    return [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]


@pytest.mark.parametrize(
    ("gpus", "nccl", "expected"),
    [
        (["a"], True, "nccl"),
        (["a", "b", "c", "d"], True, "nccl"),
        (["a", "b", "a"], True, "gloo"),
        (["a", None], True, "gloo"),
        ([None], True, "gloo"),
        (["a", "b"], False, "gloo"),
    ],
)
def test_nccl_needs_a_gpu_for_each_rank(gpus, nccl, expected):
    assert choose_backend([{"gpu": gpu, "nccl": nccl} for gpu in gpus]) == expected


def test_loopback_addresses_map_to_the_loopback_interface():
    assert interface_of("127.0.0.1") == interface_of("127.0.1.1") == "lo"


@both_kinds
def test_a_gang_listens_on_loopback_only_and_leaves_at_most_its_private_group(processes, default_group):
    def body(group):
        total = group.all_reduce(torch.tensor([group.rank + 1])).item()
        return total, group.all_gather_objects(group.rank), dist.is_initialized(), listening(), os.getpid()

    for _ in range(2):
        outcomes = processes.run(3, body, default_group=default_group)
        for total, ranks, initialized, addresses, pid in outcomes:
            assert (total, ranks, initialized) == (6, [0, 1, 2], default_group)
            assert set(addresses) == {"127.0.0.1"}
            left = [each for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]
            assert len(left) <= (0 if default_group else 2)


def test_a_private_group_serves_the_next_gang_only_if_all_is_as_it_was(processes):
    def body(group):
        made = group.count_collectives()
        assert group.all_gather_objects(group.rank) == list(range(group.size))
        return made

    def is_kept(size=2, **options):
        return all(made > 1 for made in processes.run(size, body, default_group=False, **options))

    def is_kept_at_last():
        """A rank that is slow to end makes the others give their group up."""
        return any(is_kept() for _ in range(5))

    assert is_kept_at_last() and not is_kept(timeout=29)
    assert is_kept_at_last() and not is_kept(3)
    assert is_kept_at_last()
    processes.swap(0, 1)
    assert not is_kept() and is_kept_at_last()
    processes.outcomes(2, lambda group: 1 / group.rank, default_group=False)
    assert not is_kept()


@pytest.mark.real_card
def test_one_rank_has_a_default_group(processes, device):
    def body(group):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device))
        model(torch.ones(3, 2, device=device)).sum().backward()
        return model.module.bias.grad.item(), str(dist.get_backend())

    [(gradient, backend)] = processes.run(1, body, device=device)
    assert gradient == 3
    assert ("nccl" in backend) == (device == "cuda")


@both_kinds
@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_is_named(processes, default_group, victim):
    def body(group):
        group.barrier()
        time.sleep(0.05)
        if group.rank == victim:
            die()
        group.barrier()

    outcomes = processes.outcomes(3, body, default_group=default_group, timeout=3)
    del outcomes[victim]
    for error in outcomes:
        assert isinstance(error, GangError)
        assert str(error).startswith(f"Rank {victim} on 127.0.0.1 died")


@both_kinds
def test_a_stalled_rank_is_named_with_its_place(processes, default_group):
    def dawdle():
        time.sleep(60)

    def body(group):
        if group.rank == 1:
            dawdle()
        time.sleep(0.3 * group.rank)
        group.barrier()

    first, _, last = processes.outcomes(3, body, default_group=default_group, timeout=1.5, abandon=[1])
    for error in (first, last):
        assert isinstance(error, GangError)
        assert str(error).startswith("Rank 1 on 127.0.0.1 stalled in dawdle")
        assert str(error).count("Rank") == 1


def test_a_frozen_rank_is_named_though_it_holds_the_store(processes):
    def body(group):
        if group.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        group.barrier()

    _, error = processes.outcomes(2, body, timeout=1.5, abandon=[0])
    assert str(error).startswith("Rank 0 on 127.0.0.1 stalled and does not answer")


def test_a_rank_that_raises_keeps_its_error_and_is_named(processes):
    def body(group):
        if group.rank == 1:
            raise KeyError("label")
        group.barrier()

    other, own = processes.outcomes(2, body, timeout=5)
    assert isinstance(own, KeyError)
    assert str(other) == "Rank 1 on 127.0.0.1 failed: KeyError: 'label'."


@both_kinds
def test_a_rank_that_skips_a_collective_is_named(processes, default_group):
    options = {"timeout": 600, "default_group": default_group}
    processes.run(2, lambda group: group.barrier(), **options)
    error, _ = processes.outcomes(2, lambda group: group.rank or group.barrier(), **options)
    assert str(error).startswith("Rank 1 on 127.0.0.1 returned while the others were in a collective")


def test_a_rank_whose_host_is_cut_off_is_not_said_to_be_slow(tmp_path):
    with hosts(tmp_path, "near", "far") as (near, far), near.call(listen, near.address) as listener:
        first, second = (Peers(rank, [near.address, far.address], 0.5) for rank in range(2))
        arguments = (listener, [listener.getsockname()[1], 0], b"key", 5)
        far.call(second.connect, *arguments)
        near.call(first.connect, *arguments)
        with pytest.raises(GangError, match=f"Rank 1 on {far.address} stalled"):
            first.receive(1)

        far.cut_off()
        with pytest.raises(GangError) as raised:
            first.receive(1)
        far.reconnect()
        first.leave("returned")
        second.leave("returned")
    verdict, advice = str(raised.value).splitlines()
    assert verdict == f"Rank 1 on {far.address} cannot be reached from rank 0 on {near.address}."
    assert "resumes from its last checkpoint" in advice and "timeout" not in advice


def test_a_caller_without_the_key_is_not_taken_for_a_rank():
    first, second = (Peers(rank, ["127.0.0.1"] * 2, 5) for rank in range(2))
    with listen("127.0.0.1") as listener, socket.create_connection(listener.getsockname()) as stray:
        stray.sendall(b"bad" + (1).to_bytes(8))
        arguments = (listener, [listener.getsockname()[1], 0], b"key", 5)
        caller = threading.Thread(target=second.connect, args=arguments)
        caller.start()
        first.connect(*arguments)
        caller.join()
    second.send([0], "greeting", 7)
    second.leave("returned")
    assert [first.receive(1), first.receive(1)] == [("greeting", 7), None]


def test_one_rank_of_a_built_in_algorithm_opens_nothing():
    before = listening()
    options = {"host": "127.0.0.1", "device": torch.device("cpu"), "timeout": 1, "exchange": None}
    with join_group(rank=0, size=1, default_group=False, **options) as group:
        assert (group.size, listening(), dist.is_initialized()) == (1, before, False)

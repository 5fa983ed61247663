"""Workers are shared, leased, replaced and stopped as they should be."""

import gc
import os
import signal
import stat
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow as pa
import pytest

import flink_gpu as gpu
from benchmarks import worker_client, worker_pool
from flink_gpu.runtime.types import parse_type
from flink_gpu.worker import plan
from flink_gpu.worker.ring import reserve_ring
from tests.support.sessions import apply, eventually, is_running, open_session, stage

ONE = pa.record_batch({"n": [1]})
SAME = stage(lambda n: n, ["n"], {"n": "BIGINT"})


def session(step=SAME, options=None, **needs):
    return open_session(ONE.schema, [step], options, **needs)


def pid_of(opened):
    return opened.metrics["workerPid"]


def test_sessions_share_a_worker_and_a_later_one_finds_it_warm():
    with session() as first, session() as second:
        assert pid_of(first) == pid_of(second)
    with session() as later:
        assert (pid_of(later), later.grant["cold"]) == (pid_of(first), False)


def test_an_exclusive_session_gets_a_process_of_its_own_rather_than_wait():
    with session() as shared, session(exclusive=True) as first, session(exclusive=True) as second:
        assert len({pid_of(shared), pid_of(first), pid_of(second)}) == 3


def test_subtasks_and_leases_spread_over_four_gpus():
    four = {"gpu.testing.simulated-gpus": "4", "gpu.worker.idle-timeout": "1 s"}
    with ExitStack() as stack:
        leases = [stack.enter_context(session(options=four, device="auto", exclusive=True)) for _ in range(4)]
        assert sorted(lease.grant["device"] for lease in leases) == [f"simulated:{i}" for i in range(4)]
    with session(options=four, device="auto", subtask=6) as shared:
        assert shared.grant["device"] == "simulated:2"


def test_a_cpu_worker_cannot_see_a_gpu():
    visible = stage(lambda n: [os.environ["CUDA_VISIBLE_DEVICES"]], ["n"], {"out": "STRING"})
    assert apply({"n": [1]}, visible)["out"].to_pylist() == [""]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda n: os._exit(3), "exited with code 3"),
        (lambda n: os.kill(os.getpid(), signal.SIGKILL), r"was killed \(SIGKILL\)"),
    ],
)
def test_a_worker_that_dies_is_explained_and_replaced(fn, message):
    with pytest.raises(gpu.WorkerError, match=message):
        apply({"n": [1]}, stage(fn, ["n"], {"n": "BIGINT"}), paths=["/doomed"])
    assert apply({"n": [1]}, SAME)["n"].to_pylist() == [1]


def test_a_suspended_worker_does_not_hang_its_session():
    def freeze(n):
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)  # The signal stops this thread a little later.

    frozen = stage(freeze, ["n"], {"n": "BIGINT"})
    with pytest.raises(gpu.WorkerError, match=r"was suspended \(SIGSTOP\) for 0.3 s"):
        apply({"n": [1]}, frozen, options={"gpu.worker.suspend-timeout": "300 ms"}, paths=["/doomed"])


def test_a_failed_session_gives_its_ring_back(tmp_path):
    def fail_in_a_cycle(n):
        gc.collect()  # Now none is due.
        error = ValueError("this frame refers to me")
        raise error

    with session(
        stage(fail_in_a_cycle, ["n"], {"n": "BIGINT"}), options={"gpu.ring.dir": str(tmp_path)}
    ) as opened:
        mappings = Path(f"/proc/{pid_of(opened)}/maps")
        assert str(tmp_path) in mappings.read_text()
        with pytest.raises(gpu.FunctionError):
            opened.call(ONE)
    assert str(tmp_path) not in mappings.read_text()


def test_sys_exit_is_only_the_functions_error():
    quitting = stage(lambda n: sys.exit(4), ["n"], {"n": "BIGINT"})
    with session(quitting) as opened, pytest.raises(gpu.FunctionError, match="SystemExit: 4"):
        opened.call(ONE)
    assert is_running(pid_of(opened))


def abandon_mid_batch(marker, **needs):
    def stuck(n):
        marker.touch()
        time.sleep(600)

    def call():
        with suppress(Exception):
            opened.call(ONE)

    opened = session(stage(stuck, ["n"], {"n": "BIGINT"}), **needs)
    threading.Thread(target=call, daemon=True).start()
    eventually(marker.exists)
    opened.close()
    return pid_of(opened)


def test_cancelling_kills_a_leased_worker(tmp_path):
    pid = abandon_mid_batch(tmp_path / "began", exclusive=True)
    eventually(lambda: not is_running(pid))


def test_a_shared_worker_with_a_stuck_session_drains_and_dies(tmp_path):
    with session(paths=["/stuck"]) as neighbour:
        pid = abandon_mid_batch(tmp_path / "began", paths=["/stuck"])
        with session(paths=["/stuck"]) as newcomer:
            assert pid_of(newcomer) != pid == pid_of(neighbour)
        assert neighbour.call(ONE)["n"].to_pylist() == [1]
    eventually(lambda: not is_running(pid))


def test_an_idle_worker_exits():
    with session(options={"gpu.worker.idle-timeout": "100 ms"}, paths=["/idle"]) as opened:
        time.sleep(0.3)
        assert opened.call(ONE).num_rows == 1
    eventually(lambda: not is_running(pid_of(opened)))


def test_an_edited_module_is_never_stale(tmp_path):
    scale = plan.Stage(name="scale", inputs=["n"], outputs={"n": parse_type("INT")}, function="edited:scale")
    for factor in (2, 30):
        (tmp_path / "edited.py").write_text(f"def scale(n):\n    return n * {factor}\n")
        assert apply({"n": [1]}, scale, paths=[str(tmp_path)])["n"].to_pylist() == [factor]


def test_a_missing_module_is_named_with_the_way_to_ship_it():
    absent = plan.Stage(name="f", inputs=["n"], outputs={"n": parse_type("INT")}, function="absent_module:f")
    with pytest.raises(gpu.SetupError, match=r"no module 'absent_module'. Ship it with python.files"):
        apply({"n": [1]}, absent)


def test_other_versions_are_refused_by_name(monkeypatch):
    with pytest.raises(gpu.SetupError, match=r"is 3\.\d+, but the client's is 3\.4"):
        session(python="3.4")
    monkeypatch.setattr(worker_client, "__version__", "0.0.1")
    with pytest.raises(
        gpu.SetupError, match=f"has flink-gpu {gpu.__version__}, but the job was made with 0.0.1"
    ):
        session()


def test_the_pool_is_private():
    with session():
        assert stat.S_IMODE(worker_pool.pool_folder(os.getpid()).stat().st_mode) == 0o700


def test_rings_shrink_and_then_move_where_shared_memory_is_short(small_disk, tmp_path):
    shared = small_disk("64m")
    with ExitStack() as stack:
        rings = [stack.enter_context(reserve_ring([shared, tmp_path], 6 << 20, 4)) for _ in range(14)]
        places = [os.readlink(ring.path) for ring in rings]
        for ring in rings[:-1]:
            ring.memory[::4096] = 1
        assert places[0].startswith(str(shared)) and not places[-1].startswith(str(shared))
        assert rings[0].batch_bytes < 6 << 20 == rings[-1].batch_bytes
        assert not list(shared.iterdir())

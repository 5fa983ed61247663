"""Joins the ranks of a gang into a group that listens only on their TaskManagers' addresses."""

from __future__ import annotations

import gc
import importlib
import ipaddress
import os
import secrets
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, Literal

import psutil
import torch
import torch.distributed as dist

from flink_gpu.distributed import kept_group, torch_internals
from flink_gpu.distributed.collectives import Group
from flink_gpu.distributed.peers import Peers, listen
from flink_gpu.errors import GangError
from flink_gpu.runtime import streams

Backend = Literal["nccl", "gloo"]

_CONNECT_SECONDS = 30.0
_WATCH_SECONDS, _STUCK_SECONDS = 0.2, 5.0
# Gloo raises plain RuntimeErrors, and so does NCCL from torch 2.15.
_BACKEND_FAILURES = (
    *("gloo/transport", "pair closure"),
    *("NCCL operation", "NCCL communicator was aborted", "NCCL Async Error"),
)


_default_groups: weakref.WeakSet[Any] = weakref.WeakSet()


def outlives_its_gang() -> bool:
    """Whether something still holds the default group of a gang that has ended. The process must then go.

    DTensor's caches do, through a device mesh. A later gang's equal mesh would be given its stale rank.
    """
    if _default_groups:
        gc.collect()  # DistributedDataParallel holds its group in a reference cycle.
    return bool(_default_groups)


def choose_backend(members: Sequence[Mapping[str, Any]]) -> Backend:
    """NCCL when every member has it and a GPU of its own, else Gloo.

    A member gives its `gpu` (a UUID, or None on the CPU) and whether its torch has `nccl`. UUIDs are
    compared across hosts too, since containers with different addresses may share one card.
    """
    gpus = [member["gpu"] for member in members]
    exclusive = None not in gpus and len(set(gpus)) == len(gpus)
    return "nccl" if exclusive and all(member["nccl"] for member in members) else "gloo"


def interface_of(address: str) -> str:
    """The name of the network interface that holds `address`."""
    wanted = ipaddress.ip_address(address.partition("%")[0])
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                held = ipaddress.ip_address(entry.address.partition("%")[0])
                if held == wanted or (held.is_loopback and wanted.is_loopback):
                    return str(name)
    raise GangError(
        f"No network interface holds {address}. Set `taskmanager.host` to an address that one does."
    )


def is_collective_failure(error: BaseException | None) -> bool:
    """Whether `error`, or its cause, is a backend's report of a timeout or a lost connection."""
    if error is None:
        return False
    if isinstance(error, dist.DistError):
        return True
    if type(error) is RuntimeError and any(mark in str(error) for mark in _BACKEND_FAILURES):
        return True
    return is_collective_failure(error.__cause__)


@contextmanager
def join_group(
    *,
    rank: int,
    size: int,
    host: str,
    device: torch.device,
    exchange: Callable[[dict], list[dict]],
    timeout: float,
    default_group: bool,
) -> Iterator[Group]:
    """Join a gang for the length of the block. Leaving does not wait long for the other ranks.

    `exchange` publishes this rank's details and returns every rank's. With `default_group`, the gang
    is also torch.distributed's default process group. A collective that loses a rank, or waits for one
    for `timeout` seconds, leaves the block as a `GangError` that names that rank.

    A group on the CPU that is not the default one stays connected for the next gang.
    """
    if size == 1 and not default_group:
        yield Group()
        return

    with ExitStack() as cleanup:
        listener = cleanup.enter_context(_listen(host))
        address = listener.getsockname()[0]
        mine: dict[str, Any] = {
            "host": address,
            "port": listener.getsockname()[1],
            "gpu": str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None,
            "nccl": dist.is_nccl_available(),
        }
        kept = kept_group.take()
        mine["kept"] = None if default_group else kept_group.describe(kept, rank, size, timeout)
        store: Any = dist.HashStore()
        if rank == 0 and size > 1:
            for_store = cleanup.enter_context(_listen(address))
            mine |= {"store_port": for_store.getsockname()[1], "key": secrets.token_hex(16)}
        members = exchange(mine) if size > 1 else [mine]

        name = choose_backend(members)
        is_private = name == "gloo" and not default_group
        backend = kept.backend if kept and is_private and kept_group.is_whole(members) else None
        del kept

        peers = Peers(rank, [member["host"] for member in members], timeout)
        group, farewell = Group(), kept_group.Farewell(peers)
        try:
            if size > 1:
                ports = [member["port"] for member in members]
                peers.connect(listener, ports, members[0]["key"].encode(), _CONNECT_SECONDS)
            listener.close()
            is_new = backend is None
            if rank == 0 and size > 1 and is_new:
                store = _serve_store(for_store, timeout)
            elif rank > 0 and is_new:
                store = dist.TCPStore(
                    members[0]["host"], members[0]["store_port"], timeout=_patience(timeout)
                )
            if is_private:
                backend = (
                    torch_internals.gloo_group(store, rank, size, address, timeout) if is_new else backend
                )
                group = Group(backend, None, peers)
            else:
                cleanup.enter_context(_default_group(name, store, rank, size, address, device, timeout))
                group = Group(dist.group.WORLD, device if name == "nccl" else None, peers)
            peers.count_collectives = group.count_collectives
            # Rank 0 takes the store with it, so it must not leave before everyone has connected.
            if is_new:
                group.barrier()
            if name == "nccl" and size > 1:
                with aborting_when_deserted(peers, device, torch_internals.abort_default_group):
                    yield group
                    _check_nccl(device)
            else:
                yield group
        except BaseException as error:
            if size > 1 and is_collective_failure(error):
                verdict = peers.diagnose()
                peers.leave("abandoned", str(verdict))
                raise verdict from error
            if isinstance(error, GangError):
                peers.leave("abandoned", str(error))
            else:
                peers.leave("failed", f"{type(error).__name__}: {error}".splitlines()[0])
            raise
        else:
            if is_private:
                farewell.keep(kept_group.KeptGroup(members[0]["key"], backend, timeout))
            peers.leave("returned")
        finally:
            group.close()
            del store, backend


@contextmanager
def aborting_when_deserted(peers: Peers, device: torch.device, abort: Callable[[], None]) -> Iterator[None]:
    """End a collective that a rank has left without joining. Gloo sees that by itself, and NCCL does not."""
    done, deserted = threading.Event(), threading.Event()

    def watch() -> None:
        streams.copy_for(device)
        while not done.wait(_WATCH_SECONDS):
            if not peers.is_deserted():
                continue
            # Sends and receives count too, so the counts alone may differ in a sound gang.
            progress = torch.cuda.default_stream(device).record_event()
            if not done.wait(_STUCK_SECONDS) and not progress.query():
                deserted.set()
                return abort()

    watcher = threading.Thread(target=watch, name="nccl-watch", daemon=True)
    watcher.start()
    try:
        yield
    except Exception:
        if not deserted.is_set():
            raise
    finally:
        done.set()
        watcher.join()
    # An aborted collective leaves garbage, so neither a result nor an error that follows it counts.
    if deserted.is_set():
        raise dist.DistBackendError("A rank left while this one was in a collective.")


def _listen(host: str) -> socket.socket:
    if host in ("", "0.0.0.0", "::"):
        raise GangError(f"The TaskManager's address is {host!r}. Set `taskmanager.host` to one address.")
    try:
        return listen(host)
    except OSError as error:
        raise GangError(
            f"A rank cannot listen on its TaskManager's address {host!r}: {error}.\n"
            "Set `taskmanager.host` to an address of that machine."
        ) from None


def _patience(timeout: float) -> timedelta:
    return timedelta(seconds=max(timeout, _CONNECT_SECONDS))


def _serve_store(listener: socket.socket, timeout: float) -> Any:
    # Given only a port, TCPStore listens on every interface. It takes over this socket instead.
    address, port = listener.getsockname()[:2]
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=_patience(timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


@contextmanager
def _default_group(
    name: Backend, store: Any, rank: int, size: int, address: str, device: torch.device, timeout: float
) -> Iterator[None]:
    # Its default arguments would hold on to whichever group exists when it is first imported.
    importlib.import_module("torch.distributed.nn.functional")
    interface = interface_of(address)
    # Through the environment these also reach any group that the user's code makes. The operator's own
    # settings win, since a cluster may keep a separate network for collectives.
    settings = {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",
        # On a timeout, abort the communicator but keep the process, which has an error to report.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
        # torch's flight recorder complains whenever a process returns under another rank.
        "TORCH_FR_BUFFER_SIZE": "0",
    }
    added = {key: value for key, value in settings.items() if key not in os.environ}
    os.environ.update(added)
    excepthook = sys.excepthook
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if name == "nccl" else "gloo",
            store=store,
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=timeout),
            # Without it, NCCL takes the GPU whose index is the rank's.
            device_id=device if name == "nccl" else None,
        )
        _default_groups.add(dist.group.WORLD)
        yield
    except BaseException:
        if name == "nccl" and dist.is_initialized():
            # An orderly shutdown would wait for collectives that can no longer finish.
            with suppress(RuntimeError):
                torch_internals.abort_default_group()
        raise
    finally:
        sys.excepthook = excepthook
        for key in added:
            os.environ.pop(key, None)
        if dist.is_initialized():
            dist.destroy_process_group()


def _check_nccl(device: torch.device) -> None:
    """NCCL reports a failure at the next collective, so the last one needs a check of its own."""
    torch.cuda.synchronize(device)
    if (
        dist.is_initialized()
        and (error := torch_internals.backend_error(dist.group.WORLD, device)) != "SUCCESS"
    ):
        raise dist.DistBackendError(f"NCCL reported {error}")

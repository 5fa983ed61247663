"""Messages between the ranks of a gang, beside its collectives.

A failed collective cannot say whose fault it was, and a rank cannot leave one half-way. So each pair of
ranks also keeps a plain connection, which carries votes and answers "where are you?" while the rank's
own thread is stuck.
"""

from __future__ import annotations

import hmac
import pickle
import socket
import struct
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from flink_gpu.errors import GangError

State = Literal["running", "waiting", "returned", "failed", "abandoned", "died", "silent", "unreachable"]

_NUMBER = struct.Struct("!Q")
_ANSWER_SECONDS = 2.0
# Linux's tcp_info, as far as the count of times that the oldest unacknowledged data was sent again.
_RETRANSMITS = struct.Struct("2xB")
_LIBRARY_FOLDERS = ("/torch/", "/flink_gpu/", "/threading.py", "/contextlib.py")


class Message(NamedTuple):
    kind: str
    body: Any


@dataclass(frozen=True)
class Status:
    """What a rank is doing. `detail` is its place in the code, or the error that it left with."""

    state: State
    collectives: int = 0
    detail: str = ""


def blame(
    statuses: Sequence[Status], hosts: Sequence[str], timeout: float, suspect: int | None = None
) -> str:
    """Name the rank that keeps the others from going on. `suspect` is one whose message is overdue."""

    def those(*states: State) -> list[int]:
        return [rank for rank, status in enumerate(statuses) if status.state in states]

    def each(ranks: list[int], verdict: Callable[[Status], str]) -> str:
        return " ".join(f"Rank {rank} on {hosts[rank]} {verdict(statuses[rank])}." for rank in ranks)

    furthest = max(status.collectives for status in statuses)

    def behind(ranks: list[int]) -> list[int]:
        return [rank for rank in ranks if statuses[rank].collectives < furthest]

    if ranks := those("failed"):
        return each(ranks, lambda status: f"failed: {status.detail.rstrip('.')}")
    if ranks := those("abandoned"):
        return statuses[ranks[0]].detail
    if ranks := those("died"):
        return each(ranks, lambda _: "died: its process ended or its connection was lost")
    if ranks := those("unreachable"):
        verdicts = each(ranks, lambda status: f"cannot be reached {status.detail}")
        return (
            f"{verdicts}\nA host is down, or the network between them is. Mend that, or use fewer workers, "
            "and run again. A run with an output folder resumes from its last checkpoint."
        )
    if ranks := behind(those("returned")):
        verdicts = each(ranks, lambda _: "returned while the others were in a collective")
        return f"{verdicts}\nEvery rank must make the same collective calls in the same order."

    running = those("running")
    ranks = those("silent") or behind(running) or [rank for rank in running if rank == suspect]
    ranks = ranks or behind(those("waiting")) or running
    if not ranks:
        return "The ranks wait for each other in different collectives. All must make the same calls."
    verdicts = each(ranks, lambda status: f"stalled {status.detail or 'and does not answer'}")
    return f"{verdicts}\nThe others waited for {timeout:g} s. If the work needs longer, raise the timeout."


def listen(host: str) -> socket.socket:
    """A listening socket on a free port of `host`, and of no other address."""
    family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=1024)


class Peers:
    """One rank's connections to all the others. Messages from one peer arrive in the order sent."""

    def __init__(self, rank: int = 0, hosts: Sequence[str] = ("",), timeout: float = 0.0) -> None:
        self.rank = rank
        self.size = len(hosts)
        self.others = [peer for peer in range(self.size) if peer != rank]
        self.count_collectives: Callable[[], int] = lambda: 0
        self._hosts = hosts
        self._timeout = timeout
        self._owner = threading.get_ident()
        self._waiting = False
        self._sockets: dict[int, socket.socket] = {}
        self._sending = {peer: threading.Lock() for peer in self.others}
        self._changed = threading.Condition()
        self._inboxes: dict[int, deque[Message]] = {peer: deque() for peer in self.others}
        self._handlers: dict[str, Callable[[], None]] = {}
        self._answers: dict[int, Status] = {}
        self._gone: dict[int, Status] = {}

    def connect(self, listener: socket.socket, ports: Sequence[int], key: bytes, timeout: float) -> None:
        """Call each lower rank and take a call from each higher one. Callers must present `key`."""
        for peer in range(self.rank):
            try:
                connection = socket.create_connection((self._hosts[peer], ports[peer]), timeout)
                connection.sendall(key + _NUMBER.pack(self.rank))
            except OSError as error:
                raise GangError(
                    f"Rank {peer} at {self._hosts[peer]}:{ports[peer]} cannot be reached from rank "
                    f"{self.rank}: {error}.\nTaskManagers must reach each other's `taskmanager.host`."
                ) from None
            self._adopt(peer, connection)
        deadline = time.monotonic() + timeout
        while missing := [peer for peer in self.others if peer not in self._sockets]:
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                raise GangError(
                    f"Rank {missing[0]} on {self._hosts[missing[0]]} did not connect to rank {self.rank} "
                    f"within {timeout:g} s.\nTaskManagers must reach each other's `taskmanager.host`."
                ) from None
            caller = _identify(connection, key)
            if caller is not None and caller in missing:
                self._adopt(caller, connection)
            else:
                connection.close()

    def send(self, peers: Iterable[int], kind: str, body: Any = None) -> None:
        """Send without waiting for the peers to ask. A lost peer shows in the next `receive`."""
        encoded = pickle.dumps((kind, body), pickle.HIGHEST_PROTOCOL)
        frame = _NUMBER.pack(len(encoded)) + encoded
        for peer in peers:
            with self._sending[peer], suppress(OSError):
                self._sockets[peer].sendall(frame)

    def receive(self, peer: int) -> Message | None:
        """The peer's next message, or None once it has returned.

        Raises a `GangError` that names the rank at fault if nothing comes within the timeout.
        """
        inbox = self._inboxes[peer]
        with self._changed:
            self._waiting = True
            self._changed.wait_for(lambda: inbox or peer in self._gone, self._timeout)
            self._waiting = False
            if inbox:
                return inbox.popleft()
            if peer in self._gone and self._gone[peer].state == "returned":
                return None
        raise self.diagnose(suspect=peer)

    def on(self, kind: str, handler: Callable[[], None]) -> None:
        """Call `handler` from a background thread for each message of this kind, and do not queue it."""
        self._handlers[kind] = handler

    def collectives_at_return(self, peer: int) -> int:
        return self._gone[peer].collectives

    def is_deserted(self) -> bool:
        """Whether a peer has gone without joining a collective that this rank has begun."""
        with self._changed:
            gone = list(self._gone.values())
        return any(status.collectives < self.count_collectives() for status in gone)

    def diagnose(self, suspect: int | None = None) -> GangError:
        """Ask every rank what it is doing, and return an error that names the one at fault."""
        self._waiting = True
        self._answers.clear()
        self.send(self.others, "status?")
        with self._changed:
            self._changed.wait_for(lambda: len(self._answers | self._gone) == self.size - 1, _ANSWER_SECONDS)
            known = self._answers | self._gone | {self.rank: self._status()}
        statuses = [known.get(rank) or self._explain_silence(rank) for rank in range(self.size)]
        if any(status.state == "failed" for status in statuses):
            time.sleep(1)  # That rank's own error has the traceback, so let it reach Flink first.
        return GangError(blame(statuses, self._hosts, self._timeout, suspect))

    def leave(self, state: State, detail: str = "") -> None:
        """Tell the others why this rank goes, and hang up."""
        self.send(list(self._sockets), "farewell", Status(state, self.count_collectives(), detail))
        self.count_collectives = lambda: 0
        self._handlers.clear()
        for connection in self._sockets.values():
            # Closing with unread input would reset the connection and could lose the farewell. The peer
            # hangs up when it sees this end, and the reading thread then closes the socket.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

    def _explain_silence(self, peer: int) -> Status:
        """A host acknowledges the question even for a process that is stuck or suspended."""
        with suppress(KeyError, OSError):
            info = self._sockets[peer].getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RETRANSMITS.size)
            if _RETRANSMITS.unpack(info)[0]:
                return Status("unreachable", detail=f"from rank {self.rank} on {self._hosts[self.rank]}")
        return Status("silent")

    def _adopt(self, peer: int, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        send_timeout = struct.pack("ll", int(self._timeout) + 1, 0)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, send_timeout)
        self._sockets[peer] = connection
        threading.Thread(target=self._read, args=(peer,), name=f"gang-peer-{peer}", daemon=True).start()

    def _read(self, peer: int) -> None:
        connection = self._sockets[peer]
        hang_ups = (OSError, EOFError, struct.error, pickle.UnpicklingError)
        try:
            with suppress(*hang_ups), connection.makefile("rb") as stream:
                while True:
                    (length,) = _NUMBER.unpack(stream.read(_NUMBER.size))
                    self._deliver(peer, Message(*pickle.loads(stream.read(length))))
        finally:
            with self._changed:
                self._gone.setdefault(peer, Status("died"))
                self._changed.notify_all()
            with self._sending[peer]:
                connection.close()

    def _deliver(self, peer: int, message: Message) -> None:
        if message.kind == "status?":
            # This thread must keep reading, even if the answer has to queue behind a large message.
            threading.Thread(target=self.send, args=([peer], "status", self._status()), daemon=True).start()
        elif handler := self._handlers.get(message.kind):
            handler()
        else:
            with self._changed:
                if message.kind == "status":
                    self._answers[peer] = message.body
                elif message.kind == "farewell":
                    self._gone[peer] = message.body
                else:
                    self._inboxes[peer].append(message)
                self._changed.notify_all()

    def _status(self) -> Status:
        stack = traceback.extract_stack(sys._current_frames().get(self._owner))
        own = [frame for frame in stack if not any(part in frame.filename for part in _LIBRARY_FOLDERS)]
        frame = (own or stack)[-1]
        place = f"in {frame.name} ({frame.filename}, line {frame.lineno})"
        return Status("waiting" if self._waiting else "running", self.count_collectives(), place)


def _identify(connection: socket.socket, key: bytes) -> int | None:
    """The caller's rank, or None if it does not present the gang's key."""
    connection.settimeout(5)
    length = len(key) + _NUMBER.size
    greeting = b""
    with suppress(OSError):
        while len(greeting) < length and (part := connection.recv(length - len(greeting))):
            greeting += part
    if len(greeting) < length or not hmac.compare_digest(greeting[: len(key)], key):
        return None
    return int(_NUMBER.unpack(greeting[len(key) :])[0])

"""The vote that keeps ranks in step: all of them get a batch, or all wait, or all are finished."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import GangError, UsageError

_CALLS = {"vote": "ctx.batches", "stop": "ctx.batches", "checkpoint": "ctx.checkpoint"}


class Lockstep:
    """A rank's side of the votes of a whole run.

    Votes travel beside the collectives, not through them. So a rank can leave a pass without waiting,
    whatever collective the others are in, and a vote never waits for a GPU.
    """

    def __init__(self, group: Group, warn: Callable[[str], None]) -> None:
        self.peers = group.peers
        self._group = group
        self._warn = warn
        self._collectives_at_start = group.count_collectives()
        self._has_gathered = False
        self._pass = 0
        self._in_pass = False
        self._others: list[int] = []

    def begin(self) -> None:
        self._pass += 1
        self._in_pass = True
        self._others = list(self.peers.others)

    def end(self, early: bool) -> None:
        if early and self._in_pass:
            coupled = self._has_gathered or self._group.count_collectives() > self._collectives_at_start
            self.peers.send(self._others, "stop", (self._pass, coupled))
        self._in_pass = False

    def vote(self, mine: Any) -> dict[int, Any] | None:
        """The votes of the ranks still in this pass, in rank order, or None if the pass ends for all.

        When a rank leaves early, the rest go on only if it has used no collective. Otherwise their next
        step would wait for it for ever.
        """
        votes = {self.peers.rank: mine}
        if not self._others:
            return votes
        self.peers.send(self._others, "vote", (self._pass, mine))
        leavers = {}
        for peer in self._others:
            kind, body = self._receive(peer)
            if kind == "vote":
                votes[peer] = body
            elif kind == "stop":
                leavers[peer] = body
            elif kind == "returned":
                leavers[peer] = self.peers.collectives_at_return(peer) > self._collectives_at_start
            else:
                raise self._mismatch(peer, kind, "vote")
        if any(leavers.values()):
            self._warn(f"Rank {min(leavers)} left ctx.batches early, so the batches ended on every rank.")
            return None
        if leavers:
            self._warn(f"Rank {min(leavers)} left ctx.batches early. The rest of its rows are skipped.")
            self.peers.send(leavers, "carry-on")
            self._others = [peer for peer in self._others if peer not in leavers]
        return dict(sorted(votes.items()))

    def give(self, peer: int, rows: Any) -> None:
        self.peers.send([peer], "rows", (self._pass, rows))

    def accept(self, peer: int) -> Any:
        kind, rows = self._receive(peer)
        if kind != "rows":
            raise self.peers.diagnose(suspect=peer)
        return rows

    def gather(self, mine: Any) -> list[Any]:
        """Every rank's value, for a checkpoint."""
        self._has_gathered = True
        self.peers.send(self.peers.others, "checkpoint", (self._pass, mine))
        values = {self.peers.rank: mine}
        for peer in self.peers.others:
            kind, values[peer] = self._receive(peer)
            if kind == "stop":
                # It may have left by raising, and then its error is the one to report.
                kind, values[peer] = self._receive(peer)
            if kind != "checkpoint":
                raise self._mismatch(peer, kind, "checkpoint")
        return [values[rank] for rank in range(self.peers.size)]

    def _receive(self, peer: int) -> tuple[str, Any]:
        while message := self.peers.receive(peer):
            number, body = message.body
            is_over = number < self._pass or (number == self._pass and not self._in_pass)
            if message.kind == "checkpoint" or not is_over:
                return message.kind, body
        return "returned", None

    def _mismatch(self, peer: int, theirs: str, mine: str) -> Exception:
        if theirs == "returned":
            return GangError(
                f"Rank {peer} returned while rank {self.peers.rank} was in {_CALLS[mine]}.\n"
                "Every rank must call it at the same step."
            )
        return UsageError(
            f"Rank {peer} is in {_CALLS[theirs]} while rank {self.peers.rank} is in {_CALLS[mine]}.\n"
            "Every rank must call ctx.checkpoint at the same step, not only rank 0."
        )

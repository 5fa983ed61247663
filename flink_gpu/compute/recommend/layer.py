"""The embedding layer: many tables, packed by width, sharded over a gang, and trained by sparse updates."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from flink_gpu import checks
from flink_gpu.compute.recommend.lookups import Bags, Embedded, Lookup, integers
from flink_gpu.compute.recommend.packs import ExchangeCounts, Pack, Update
from flink_gpu.compute.recommend.table_memory import VECTORS, CachedStore, row_bytes
from flink_gpu.compute.recommend.table_specs import EmbeddingTable
from flink_gpu.compute.training.offload import default_budget
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError, UsageError
from flink_gpu.kernels.sparse_update import RULES, empty, take_rows

Shard = dict[str, Any]
"""Rows `start`, `start + step`, ... of `table`: their `vectors`, and any state of the optimizer.

A shard may list its `rows` instead.
"""

SHARD_ROWS = 2048
_PIECE_VALUES = 1 << 24
_DRAWN_VALUES = 1 << 20
_STATE = "_extra_state"


class _Use(NamedTuple):
    lookup: Lookup
    vectors: Tensor
    weight: float


class EmbeddingLayer(nn.Module):
    """Looks up all of a batch's ids at once, and trains the rows that they name.

    The vectors are not parameters, so torch's optimizers and DistributedDataParallel pass them by. Call
    `step` after `backward`. In a gang, every rank must make the same calls in the same order.

    Args:
        tables: By name, such as `features.tables(dim)`.
        group, device: `ctx.group` and `ctx.device`. Unset, one rank on the CPU.
        optimizer: "adagrad", "rowwise_adagrad", "adam" or "sgd". None makes a layer that only looks up.
        shard_rows: Tables of at least this many rows are sharded. Each rank has a copy of the others.
        device_budget: Bytes, or a size such as "4gb", for this rank's rows and their optimizer state. Rows
            beyond it live on the host. Unset, half of a GPU's free memory.
        check_ids: Refuse an id outside its table. On a GPU this waits for the device at each lookup.
        deduplicate: Whether an id that occurs twice in a batch is sent to its owner only once.
        seed: With its name, fixes a table's first vectors, on any number of ranks.
        in_place: Pieces of all rows, which a layer of one rank without an optimizer reads where they lie.
    """

    def __init__(
        self,
        tables: Mapping[str, EmbeddingTable],
        group: Group | None = None,
        device: torch.device | str = "cpu",
        *,
        optimizer: str | None = "adagrad",
        learning_rate: float = 0.05,
        shard_rows: int = SHARD_ROWS,
        device_budget: int | str | None = None,
        check_ids: bool = True,
        deduplicate: bool = True,
        seed: int = 0,
        in_place: Sequence[Shard] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(tables, Mapping) or not all(isinstance(t, EmbeddingTable) for t in tables.values()):
            raise UsageError("tables must be a dict from names to EmbeddingTable(rows, dim).")
        self.tables = dict(tables)
        for name, table in tables.items():
            owner = tables.get(table.shares or name)
            if owner is None or owner.shares or (owner.rows, owner.dim) != (table.rows, table.dim):
                raise UsageError(
                    f"{name!r} shares {table.shares!r}, which must be a table of the same size with its own "
                    "rows."
                )
        self.device = torch.empty(0, device=device).device
        self.traffic = ExchangeCounts()
        self._group = group or Group()
        self._rule = None if optimizer is None else checks.check_choice(optimizer, "optimizer", RULES)
        self._checks_ids, self._deduplicates = check_ids, deduplicate
        least = checks.check_count(shard_rows, "shard_rows")
        sharded = {name for name, table in tables.items() if table.rows >= least and self._group.size > 1}
        self._packs = [
            Pack({name: table for name, table in tables.items() if table.dim == width}, sharded, self._group)
            for width in dict.fromkeys(table.dim for table in tables.values())
        ]
        self._pack_of = {name: pack for pack in self._packs for name in pack.names}
        self._plan_inputs()
        if in_place is None:
            self._allocate(checks.check_number(learning_rate, "learning_rate", positive=True), device_budget)
            self._draw_vectors(checks.check_seed(seed))
        for pack in self._packs if in_place is not None else ():
            pack.read_in_place(in_place or (), self.device)
        self._prefetched: list[tuple[Mapping[str, Any], list[Lookup]]] = []
        self._uses: list[_Use] = []
        self._updates: dict[Pack, list[Update]] = {}

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether the batch's size alone fixes a step's work, as a CUDA graph needs."""
        is_plain = not self._checks_ids and not any(table.pooling for table in self.tables.values())
        return is_plain and all(pack.is_direct for pack in self._packs)

    @property
    def cache_hit_rate(self) -> float | None:
        """The share of distinct ids so far that found their row on the device. None without a cache."""
        caches = [pack.store for pack in self._packs if isinstance(pack.store, CachedStore)]
        hits, misses = sum(cache.hits for cache in caches), sum(cache.misses for cache in caches)
        return hits / max(hits + misses, 1) if caches else None

    def forward(self, batch: Mapping[str, Any]) -> Embedded:
        """The vectors of a batch.

        For each table it has a tensor of ids under the table's name, or for a pooled table the values and
        offsets of lists, with any weights under `<name>.weights`. Or `ids` is a matrix with a column for
        each table that is not pooled, in their order, as in a batch from `Features`.
        """
        ready = [lookups for known, lookups in self._prefetched if known is batch]
        self._prefetched = [entry for entry in self._prefetched if entry[0] is not batch]
        lookups = ready[0] if ready else self._begin(batch)
        fetches = [self._start_fetch(lookup) for lookup in lookups]
        vectors = [lookup.pool(*fetch()) for lookup, fetch in zip(lookups, fetches, strict=True)]
        if self.training and torch.is_grad_enabled() and self._rule is not None:
            weight = getattr(batch, "weight", 1.0)
            for lookup, each in zip(lookups, vectors, strict=True):
                self._uses.append(_Use(lookup, each.requires_grad_(), weight))
        return Embedded([pack.names for pack in self._packs], vectors)

    def prefetch(self, batch: Mapping[str, Any]) -> None:
        """Begin to exchange the ids of the next batch, so that this overlaps the current one's compute."""
        self._prefetched = [*self._prefetched[-1:], (batch, self._begin(batch))]

    def send_gradients(self, *, overwrite: bool = False) -> None:
        """Begin to exchange the gradients, so that this overlaps whatever comes before `step`.

        Args:
            overwrite: Let `step` use the gradients' memory, which saves a copy. Autograd gives the terms of
                a sum one gradient between them, so this is not safe for every network.
        """
        uses, self._uses = self._uses, []
        for lookup, vectors, weight in uses:
            pack, route = lookup.pack, lookup.route
            if vectors.grad is None and self._group.size == 1:
                continue
            gradients = lookup.unpool(torch.zeros_like(vectors) if vectors.grad is None else vectors.grad)
            updates = self._updates.setdefault(pack, [])
            if route is None:
                if not overwrite:
                    gradients = empty(len(gradients), pack.width, self.device).copy_(gradients)
                updates.append(_at_hand(lookup.keys_M, gradients))
            else:
                updates += pack.start_return(route, gradients, weight / self._group.size, self.traffic)

    @torch.no_grad()
    def step(self) -> None:
        """Update the rows looked up since the last step, by the mean of the ranks' gradients."""
        if self._rule is None:
            raise UsageError("This layer was made with optimizer=None, so it cannot be trained.")
        self.send_gradients()
        updates, self._updates = self._updates, {}
        for pack, arrivals in updates.items():
            parts = [arrival() for arrival in arrivals]
            pack.store.update(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))

    def forget_lookups(self) -> None:
        """Drop the lookups since the last step, with their gradients."""
        self._uses, self._updates = [], {}

    def vectors(self, name: str) -> Tensor:
        """A copy of one whole table on the CPU. If it is sharded, every rank must call this."""
        if name not in self.tables:
            raise UsageError(f"The layer has no table {name!r}. Its tables are {list(self.tables)}.")
        pack, name = self._pack_of[name], self.tables[name].shares or name
        held = pack.held(name)
        own = pack.store.tensors()[VECTORS][held.span].to("cpu", copy=True)
        if name not in pack.sharded:
            return own
        whole = own.new_empty(self.tables[name].rows, pack.width)
        starts = self._group.all_gather_objects(held.rows.start)
        for start, part in zip(starts, self._group.all_gather(own), strict=True):
            whole[start :: self._group.size] = part
        return whole

    def pieces(self, *, state: bool, copies: bool) -> list[Shard]:
        """Views of this rank's rows. Without `copies`, only rank 0 lists the tables that all ranks have."""
        pieces = []
        for pack in self._packs:
            tensors = {key: each for key, each in pack.store.tensors().items() if state or key == VECTORS}
            for name in pack.stored if copies or self._group.rank == 0 else sorted(pack.sharded):
                held, stride = pack.held(name), max(1, _PIECE_VALUES // pack.width)
                for at in range(0, len(held.rows), stride):
                    parts = {key: each[held.span][at : at + stride] for key, each in tensors.items()}
                    pieces.append({"table": name, "start": held.rows[at], "step": held.rows.step, **parts})
        return pieces

    def pieces_at(self, rows: Tensor, *, state: bool, copies: bool = False) -> list[Shard]:
        """Like `pieces`, for some `rows` of every table, and copied to the CPU."""
        pieces = []
        for pack in self._packs:
            tensors = {key: each for key, each in pack.store.tensors().items() if state or key == VECTORS}
            for name in pack.stored if copies or self._group.rank == 0 else sorted(pack.sharded):
                own, places = (held := pack.held(name)).find(rows)
                places = (places + held.first).to(tensors[VECTORS].device)
                parts = {key: take_rows(each, places).cpu() for key, each in tensors.items()}
                pieces.append({"table": name, "rows": rows[own], **parts})
        return pieces

    def renew(self, rows: Tensor, random: np.random.Generator) -> None:
        """Draw some `rows` of every table anew, as if they had never been trained."""
        for pack in self._packs:
            for name in pack.stored:
                # Uniform values of the same deviation are several times faster to draw than normal ones.
                drawn = random.random((len(rows), pack.width), np.float32)
                drawn -= 0.5
                drawn *= self.tables[name].init_scale * 12**0.5
                own, places = (held := pack.held(name)).find(rows)
                pack.store.renew(places + held.first, torch.from_numpy(drawn)[own])

    def load_pieces(self, pieces: Iterable[Shard], *, are_all: bool = True) -> None:
        """Take this rank's rows from pieces that ranks of any number made."""
        tensors = {pack: pack.store.tensors() for pack in self._packs}
        counts = {name: len(pack.held(name).rows) for pack in self._packs for name in pack.stored if are_all}
        unfilled = {name: torch.ones(count, dtype=torch.bool) for name, count in counts.items()}
        for piece in pieces:
            if piece["table"] not in self.tables:
                raise UsageError(f"The layer has no table {piece['table']!r}, which the stored state has.")
            places = self._write(piece, tensors[self._pack_of[piece["table"]]])
            if are_all:
                unfilled[piece["table"]][places] = False
        if lacking := [name for name, rows in unfilled.items() if rows.any()]:
            raise UsageError(
                f"The stored state lacks rows of {lacking[0]!r}. Use the tables that it was trained with. To "
                "change the number of workers, pass the layer to ctx.checkpoint and ctx.resume by itself."
            )

    def get_extra_state(self) -> dict[str, Any]:
        return self.state_with(self.pieces(state=True, copies=True))

    def state_with(self, pieces: list[Shard]) -> dict[str, Any]:
        steps = [int(pack.store.steps) for pack in self._packs if pack.store.steps is not None]
        return {"optimizer": self._rule, "steps": steps, "pieces": pieces}

    def set_extra_state(self, state: Any) -> None:
        self.load_shards([{_STATE: state}])

    def load_shards(self, states: Iterable[Mapping[str, Any]]) -> None:
        """Load the `state_dict`s of all ranks of a gang of another size. `ctx.resume` calls this."""
        self.load_states(each[_STATE] for each in states)

    def load_states(self, states: Iterable[Mapping[str, Any]], *, are_all: bool = True) -> None:
        def pieces() -> Iterable[Shard]:
            for state in states:
                if self._rule not in (None, state["optimizer"]):
                    raise UsageError(
                        f"The layer was trained with optimizer={state['optimizer']!r}. Pass that."
                    )
                for pack, steps in zip(self._packs, state["steps"], strict=False):
                    if pack.store.steps is not None:
                        pack.store.steps.fill_(steps)
                yield from state["pieces"]

        self.load_pieces(pieces(), are_all=are_all)

    def _allocate(self, rate: float, budget: int | str | None) -> None:
        def needs(pack: Pack) -> int:
            return pack.stored_rows * row_bytes(pack.width, self._rule)

        left = default_budget(self.device) if self.device.type == "cuda" else sum(map(needs, self._packs))
        left = left if budget is None else checks.check_size(budget, "device_budget", 0)
        # Each pack may take an equal share of what the smaller ones have left.
        for done, pack in enumerate(sorted(self._packs, key=needs)):
            share = min(needs(pack), left // (len(self._packs) - done))
            pack.allocate(self.device, self._rule, rate, max(1, share // row_bytes(pack.width, self._rule)))
            left -= share

    def _plan_inputs(self) -> None:
        """Work out once which columns of a batch's ids each pack reads, and their first keys."""
        self._input_of = {name: table.input or name for name, table in self.tables.items()}
        singles = [name for name, table in self.tables.items() if table.pooling is None]
        limits: dict[str, int] = {}
        for name, table in self.tables.items():
            limits[self._input_of[name]] = min(table.rows, limits.get(self._input_of[name], table.rows))
        self._limits = limits
        self._single_inputs = list(dict.fromkeys(self._input_of[name] for name in singles))
        self._list_inputs = list(
            dict.fromkeys(self._input_of[name] for name, table in self.tables.items() if table.pooling)
        )

        def tensor(values: Iterable[int]) -> Tensor:
            return torch.tensor(list(values), dtype=torch.int64, device=self.device)

        self._single_limits = tensor(limits[name] for name in self._single_inputs)
        self._columns: dict[Pack, tuple[Tensor | None, Tensor]] = {}
        for pack in self._packs:
            own = [name for name in pack.names if self.tables[name].pooling is None]
            columns = [self._single_inputs.index(self._input_of[name]) for name in own]
            chosen = None if columns == list(range(len(self._single_inputs))) else tensor(columns)
            self._columns[pack] = chosen, tensor(pack.first_keys[name] for name in own)

    def _draw_vectors(self, seed: int) -> None:
        for pack in self._packs:
            tensors = {VECTORS: pack.store.tensors()[VECTORS]}
            stride = max(1, _DRAWN_VALUES // pack.width)
            for name, table in ((name, self.tables[name]) for name in pack.stored):
                digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
                generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
                for start in range(0, table.rows if table.init_scale else 0, stride):
                    drawn = torch.empty(min(stride, table.rows - start), table.dim, dtype=torch.float32)
                    drawn.normal_(std=table.init_scale, generator=generator)
                    self._write({"table": name, "start": start, "step": 1, VECTORS: drawn}, tensors)

    def _write(self, piece: Shard, tensors: Mapping[str, Tensor]) -> Tensor:
        """Store the rows of a piece that this rank holds, and return their places among its rows."""
        name, rows = piece["table"], rows_of(piece)
        table, held = self.tables[name], self._pack_of[name].held(name)
        if piece[VECTORS].shape[1:] != (table.dim,) or bool(((rows < 0) | (rows >= table.rows)).any()):
            raise UsageError(
                f"The stored rows of {name!r} do not fit a table of {table.rows:,} by {table.dim}. Use the "
                "tables that it was trained with."
            )
        own, places = held.find(rows)
        for key in tensors.keys() & piece.keys():
            target = tensors[key][held.span]
            target.index_copy_(0, places.to(target.device), piece[key][own].to(target))
        return places

    def _begin(self, batch: Mapping[str, Any]) -> list[Lookup]:
        lists = {name: Bags.of(batch, name, self.device, self._checks_ids) for name in self._list_inputs}
        ids_BS = self._single_ids(batch, [len(bags.offsets) - 1 for bags in lists.values()])
        if self._checks_ids:
            self._refuse_strays(ids_BS, lists)
        lookups = []
        for pack in self._packs:
            chosen, first_keys = self._columns[pack]
            keys_BS = (ids_BS if chosen is None else ids_BS.index_select(1, chosen)) + first_keys
            pooled = pack.names[len(first_keys) :]
            lookup = Lookup(pack, keys_BS, [(pack.first_keys[n], lists[self._input_of[n]]) for n in pooled])
            if not pack.is_direct:
                lookup.route = pack.route(lookup.keys_M, self.traffic, self._deduplicates)
            lookups.append(lookup)
        return lookups

    def _single_ids(self, batch: Mapping[str, Any], list_rows: list[int]) -> Tensor:
        names = self._single_inputs
        if not names:
            parts = [self._single_limits.new_empty(sum(list_rows[:1]), 0)]
        elif getattr(batch.get("ids"), "ndim", 0) == 2:
            parts = [integers(batch["ids"], "ids", self.device)]
        else:
            parts = [integers(batch.get(name), name, self.device).unsqueeze(-1) for name in names]
        is_regular = all(part.dim() == 2 for part in parts) and len({*map(len, parts), *list_rows}) == 1
        if not is_regular or sum(part.shape[1] for part in parts) != len(names):
            raise DataError(
                f"The batch must have one id a row for each of {len(names)} inputs, and as many lists for "
                f"each pooled table. Its ids have the shapes {sorted({tuple(part.shape) for part in parts})}."
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _refuse_strays(self, ids_BS: Tensor, lists: Mapping[str, Bags]) -> None:
        suspects = {name: bags.ids for name, bags in lists.items()}
        if bool(((ids_BS < 0) | (ids_BS >= self._single_limits)).any()):
            suspects |= dict(zip(self._single_inputs, ids_BS.unbind(1), strict=True))
        for name, ids in suspects.items():
            if len(strays := ids[(ids < 0) | (ids.long() >= self._limits[name])]):
                raise DataError(
                    f"{name!r} holds the id {int(strays[0])}, but its table has rows 0 to "
                    f"{self._limits[name] - 1:,}. Enlarge it, or use gpu.recommend.fit_features."
                )

    def _start_fetch(self, lookup: Lookup) -> Callable[[], tuple[Tensor, Tensor]]:
        if (route := lookup.route) is None:
            return _at_hand(lookup.pack.store.table, lookup.keys_M)
        arrival = lookup.pack.start_fetch(route, self.traffic)
        return lambda: (arrival(), route.inverse_M)


def _at_hand(first: Tensor, second: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    return lambda: (first, second)


def rows_of(piece: Shard) -> Tensor:
    """The rows of its table that a piece holds."""
    if "rows" in piece:
        return piece["rows"]
    return piece["start"] + piece["step"] * torch.arange(len(piece[VECTORS]))

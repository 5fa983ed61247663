"""What a user says about features, and its check against a table's columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import pyarrow as pa

from flink_gpu import checks
from flink_gpu.compute.lists import is_list
from flink_gpu.compute.recommend.config import MOST_WIDTH
from flink_gpu.errors import UsageError

POOLINGS = ("mean", "sum", "sqrtn")
DEFAULT_BUCKETS = 64
_DEFAULT_MIN_COUNT = 2
_MOST_ROWS = 2**31 - 3


def _set(spec: Any, **values: Any) -> None:
    for name, value in values.items():
        object.__setattr__(spec, name, value)


@dataclass(frozen=True)
class Dense:
    """A column of numbers, or of vectors of one length, as input to the dense layers.

    Args:
        transform: "standard" subtracts the mean and divides by the standard deviation. "log" first takes
            sign(x) × log(1 + |x|). "none" leaves the values as they are.
        width: The vectors' length. Unset, that of the first. Only a stream needs it.
    """

    column: str
    _: KW_ONLY
    transform: str = "standard"
    width: int | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        checks.check_text(self.column, "A feature's column")
        _set(self, transform=checks.check_choice(self.transform, "transform", ("standard", "log", "none")))
        if self.width is not None:
            _set(self, width=checks.check_count(self.width, "width", 1, MOST_WIDTH))


@dataclass(frozen=True)
class Bucketed:
    """A column of numbers, cut at its quantiles into at most `buckets` ranges, each with a vector."""

    column: str
    buckets: int = DEFAULT_BUCKETS
    _: KW_ONLY
    dim: int | None = None
    name: str = ""

    def __post_init__(self) -> None:
        _set(self, buckets=checks.check_count(self.buckets, "buckets", 2, MOST_WIDTH))
        _check_table(self, checks.check_text(self.column, "A feature's column"))


@dataclass(frozen=True)
class Categorical:
    """A column of strings, integers or booleans, or of lists of them, with a vector for each value.

    Args:
        min_count: Values that occur less often share the row of unseen values, and so train it. Unset, 2.
        max_size: Keep at most this many of the most frequent values.
        hash_buckets: Hash the values into this many rows, and keep no vocabulary.
        separator: Split each string into a list here.
        weights: A column with a list of numbers, one for each value of the list.
        pooling: How a list's vectors become one: "mean" (the default), "sum" or "sqrtn".
        dim: The length of the vectors. Unset, the model's.
        name: The feature's name. Unset, the column's.
    """

    column: str
    _: KW_ONLY
    min_count: int | None = None
    max_size: int | None = None
    hash_buckets: int | None = None
    separator: str | None = None
    weights: str | None = None
    pooling: str = ""
    dim: int | None = None
    name: str = ""

    def __post_init__(self) -> None:
        _check_table(self, checks.check_text(self.column, "A feature's column"))
        _check_vocabulary(self)
        for name in ("separator", "weights"):
            if getattr(self, name) is not None:
                checks.check_text(getattr(self, name), name)


@dataclass(frozen=True)
class Cross:
    """The combinations of the values of two or more categorical or bucketed features, by their names.

    NULL is a value like any other here. With a list among the features, the cross is the list of all
    combinations. The other arguments are those of `Categorical`.
    """

    features: Sequence[str]
    _: KW_ONLY
    min_count: int | None = None
    max_size: int | None = None
    hash_buckets: int | None = None
    pooling: str = ""
    dim: int | None = None
    name: str = ""

    def __post_init__(self) -> None:
        members = self.features if isinstance(self.features, list | tuple) else ()
        members = tuple(checks.check_text(member, "A crossed feature") for member in members)
        if len(set(members)) < max(len(members), 2):
            raise UsageError(
                f"A cross needs two or more different features, such as ('a', 'b'), not {self.features!r}."
            )
        _set(self, features=members)
        _check_table(self, "*".join(members))
        _check_vocabulary(self)


@dataclass(frozen=True)
class History:
    """A list of earlier values of a categorical feature, oldest first, such as the items that a user clicked.

    It shares that feature's vectors. The model attends to those that bear on the row's own value.

    Args:
        of: The name of that feature, which has one value a row.
        length: How many of the latest values count.
        separator: Split each string into a list here.
        name: The feature's name. Unset, the column's.
    """

    column: str
    of: str
    _: KW_ONLY
    length: int = 32
    separator: str | None = None
    name: str = ""

    def __post_init__(self) -> None:
        _set(self, name=self.name or checks.check_text(self.column, "A feature's column"))
        _set(self, length=checks.check_count(self.length, "length", 1, 1024))
        for name in ("of", "name", *["separator"] * (self.separator is not None)):
            checks.check_text(getattr(self, name), name)

    @property
    def places(self) -> tuple[str, ...]:
        """The names of its embedding tables, latest value first."""
        return tuple(f"{self.name}[{place}]" for place in range(self.length))


Sparse = Bucketed | Categorical | Cross


def _check_table(spec: Sparse, default_name: str) -> None:
    _set(spec, name=default_name if spec.name == "" else checks.check_text(spec.name, "A feature's name"))
    if spec.dim is not None:
        _set(spec, dim=checks.check_count(spec.dim, "dim", 1, MOST_WIDTH))


def _check_vocabulary(spec: Categorical | Cross) -> None:
    for name in ("min_count", "max_size", "hash_buckets"):
        if getattr(spec, name) is not None:
            _set(spec, **{name: checks.check_count(getattr(spec, name), name, 1, _MOST_ROWS)})
    if spec.pooling is None:
        raise UsageError(
            f"A list's vectors must become one, so {spec.name!r} cannot have pooling=None. Leave it out, "
            f"or choose one of: {', '.join(POOLINGS)}."
        )
    if spec.pooling != "":
        _set(spec, pooling=checks.check_choice(spec.pooling, "pooling", POOLINGS))
    if spec.hash_buckets is None:
        _set(spec, min_count=spec.min_count or _DEFAULT_MIN_COUNT)
    elif spec.min_count or spec.max_size:
        raise UsageError(
            f"{spec.name!r} is hashed, so it has no vocabulary. Leave out min_count and max_size."
        )


def kind_of(type_: pa.DataType) -> str:
    """What a column holds, as far as features care: "strings", "integers", "lists of floats" and so on."""
    if pa.types.is_dictionary(type_):
        return kind_of(type_.value_type)
    if is_list(type_):
        return f"lists of {kind_of(type_.value_type)}"
    if pa.types.is_string(type_) or pa.types.is_large_string(type_):
        return "strings"
    # Flink has no unsigned types, so Parquet's uint64 is DECIMAL(20, 0).
    is_whole = pa.types.is_decimal(type_) and type_.scale == 0 and type_.precision <= 20
    if pa.types.is_integer(type_) or pa.types.is_boolean(type_) or is_whole:
        return "integers"
    return "floats" if pa.types.is_floating(type_) or pa.types.is_decimal(type_) else f"{type_} values"


NUMBERS = ("integers", "floats")
VECTORS = ("lists of integers", "lists of floats")
CATEGORIES = ("strings", "integers", "lists of strings", "lists of integers")


def column_kind(schema: pa.Schema, column: str, allowed: Sequence[str], role: str) -> str:
    checks.require_columns(schema.names, [column], advice=f"It is named as {role}.")
    kind = kind_of(schema.field(column).type)
    if kind not in allowed:
        raise UsageError(f"Column {column!r} holds {kind}, but {role} needs {' or '.join(allowed)}. Cast it.")
    return kind


@dataclass(frozen=True)
class FeatureSpecs:
    """All features of a model, and the kind of each column that they read."""

    dense: tuple[Dense, ...]
    sparse: tuple[Sparse, ...]
    kinds: dict[str, str]
    histories: tuple[History, ...] = ()

    @staticmethod
    def create(
        schema: pa.Schema, dense: Any = (), categorical: Any = (), crosses: Any = (), buckets: int = 0
    ) -> FeatureSpecs:
        """A name in `dense` is a `Dense` feature and, unless `buckets` is 0, a `Bucketed` one too."""
        numbers = _listed(dense, "dense", (str, Dense, Bucketed))
        cut = [spec for spec in numbers if isinstance(spec, Bucketed)]
        values = _listed(categorical, "categorical", (str, Categorical, History))
        histories = [spec for spec in values if isinstance(spec, History)]
        values = [
            Categorical(spec) if isinstance(spec, str) else spec for spec in values if spec not in histories
        ]
        taken = {spec.name for spec in (*cut, *values)}
        for name in numbers if checks.check_count(buckets, "buckets", 0) else ():
            is_number = name in schema.names and kind_of(schema.field(name).type) in NUMBERS
            if is_number and name not in taken:
                cut.append(Bucketed(name, buckets))
        plain = [Dense(spec) if isinstance(spec, str) else spec for spec in numbers]
        crossed = _listed(crosses, "crosses", (list, tuple, Cross))
        crossed = [spec if isinstance(spec, Cross) else Cross(spec) for spec in crossed]
        return FeatureSpecs.checked(
            schema, [spec for spec in plain if isinstance(spec, Dense)], [*cut, *values, *crossed], histories
        )

    @staticmethod
    def checked(
        schema: pa.Schema, dense: Sequence[Dense], sparse: Sequence[Sparse], histories: Sequence[History] = ()
    ) -> FeatureSpecs:
        if not dense and not sparse:
            raise UsageError(f"Name features in dense= or categorical=. The columns are {schema.names}.")
        kinds = {
            spec.column: column_kind(schema, spec.column, (*NUMBERS, *VECTORS), "a dense feature")
            for spec in dense
        }
        if wide := [spec.column for spec in dense if kinds[spec.column] in NUMBERS and (spec.width or 1) > 1]:
            raise UsageError(f"Column {wide[0]!r} holds single numbers, so it has no width. Leave that out.")
        named: dict[str, Sparse] = {}
        for spec in sparse:
            if spec.name in named:
                raise UsageError(f"Two features are named {spec.name!r}. Remove one, or give it name=.")
            if isinstance(spec, Bucketed):
                kinds[spec.column] = column_kind(schema, spec.column, NUMBERS, "a bucketed feature")
            elif isinstance(spec, Categorical):
                allowed = CATEGORIES if spec.separator is None else ("strings",)
                kinds[spec.column] = column_kind(schema, spec.column, allowed, "a categorical feature")
                if spec.weights is not None:
                    kinds[spec.weights] = column_kind(schema, spec.weights, VECTORS, "a list's weights")
            else:
                known = [name for name, other in named.items() if not isinstance(other, Cross)]
                if strays := [name for name in spec.features if name not in known]:
                    raise UsageError(
                        f"The cross {spec.name!r} names {strays[0]!r}, which is no categorical or bucketed "
                        f"feature. Those are {known}."
                    )
            named[spec.name] = spec
        specs = FeatureSpecs(tuple(dense), tuple(sparse), kinds, tuple(histories))
        singles = {
            spec.name: spec for spec in sparse if isinstance(spec, Categorical) and not specs.pooling(spec)
        }
        for history in histories:
            if history.name in (*named, *(other.name for other in histories if other is not history)):
                raise UsageError(f"Two features are named {history.name!r}. Remove one, or give it name=.")
            if history.of not in singles:
                raise UsageError(
                    f"The history {history.name!r} is of {history.of!r}, which is no categorical feature "
                    f"with one value a row. Those are {list(singles)}."
                )
            own = kinds[singles[history.of].column]
            if history.separator is not None and own != "strings":
                raise UsageError(
                    f"A separator gives strings, but {history.of!r} holds {own}. Cast that to STRING."
                )
            wanted = f"lists of {own}" if history.separator is None else own
            kinds[history.column] = column_kind(
                schema, history.column, [wanted], f"a history of {history.of!r}"
            )
        for spec in sparse:
            if not specs.pooling(spec) and (getattr(spec, "pooling", None) or getattr(spec, "weights", None)):
                raise UsageError(f"{spec.name!r} has one value a row. Only a list takes weights or pooling.")
        return specs

    def named(self, name: str) -> Sparse:
        return next(spec for spec in self.sparse if spec.name == name)

    def pooling(self, spec: Sparse) -> str | None:
        """How a list is pooled, or None for a feature with one value a row."""
        if isinstance(spec, Bucketed):
            return None
        if isinstance(spec, Cross):
            many = any(self.pooling(other) for other in self.sparse if other.name in spec.features)
        else:
            many = spec.separator is not None or self.kinds[spec.column].startswith("lists")
        return (spec.pooling or POOLINGS[0]) if many else None

    def check_columns(self, schema: pa.Schema, only: Sequence[str] = ()) -> None:
        """Refuse a table that does not hold what the features were fitted on."""
        categories = {spec.column for spec in self.sparse if isinstance(spec, Categorical)}
        categories |= {spec.column for spec in self.histories}
        for column, kind in ((name, self.kinds[name]) for name in only or self.kinds):
            alike = (kind,) if column in categories else NUMBERS if kind in NUMBERS else VECTORS
            column_kind(schema, column, alike, "one of the model's features")


def _listed(given: Any, argument: str, accepted: tuple[type, ...]) -> list[Any]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    specs = [] if given is None else [given] if is_one else list(given)
    for spec in specs:
        if not isinstance(spec, accepted):
            wanted = {"dense": "a name, Dense or Bucketed", "categorical": "a name, Categorical or History"}
            each = wanted.get(argument, "a Cross or a tuple of names, as in [('a', 'b')]")
            raise UsageError(f"{argument} holds {spec!r}, but each entry must be {each}.")
    return specs

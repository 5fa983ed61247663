"""Reading a condition that is written in SQL into the tree of `predicates.py`."""

from __future__ import annotations

import re
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

import sqlglot
from sqlglot import exp

from flink_gpu.errors import UsageError
from flink_gpu.storage.predicates import Tree

_COMPARISONS: dict[type, tuple[str, str]] = {
    exp.EQ: ("=", "="),
    exp.NEQ: ("<>", "<>"),
    exp.LT: ("<", ">"),
    exp.LTE: ("<=", ">="),
    exp.GT: (">", "<"),
    exp.GTE: (">=", "<="),
}
"""Each with the one that holds when its sides change places."""
_NUMBER = re.compile(r"[\d.]{1,400}([eE][+-]?\d{1,3})?")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_predicate(text: str) -> Tree:
    try:
        # SQLite quotes as Flink does: names in backticks, and no escapes in strings.
        [parsed] = sqlglot.parse(text, read="sqlite")
        return _tree(parsed)
    except (sqlglot.errors.SqlglotError, ValueError, RecursionError) as failure:
        reason = str(failure).splitlines()[0] if isinstance(failure, _Unsupported) else "it is not valid SQL"
        raise UsageError(
            f"The filter {text!r} cannot be used: {reason}.\nCompare columns with literals by =, <>, <, "
            "<=, >, >=, BETWEEN, IN, LIKE or IS NULL, and join these by AND, OR and NOT."
        ) from None


class _Unsupported(ValueError):
    def __init__(self, node: Any) -> None:
        super().__init__(f"{node or 'nothing'} is not supported")


def _tree(node: Any) -> Tree:
    if node is None or node.args.get("symmetric") or node.args.get("query"):
        raise _Unsupported(node)
    tree = _affirmed(node)
    return ["not", tree] if node.args.get("negate") else tree


def _affirmed(node: Any) -> Tree:
    match node:
        case exp.Paren():
            return _tree(node.this)
        case exp.And() | exp.Or():
            return [node.key, *map(_tree, node.flatten())]
        case exp.Not():
            return ["not", _tree(node.this)]
        case exp.Column():
            return ["=", _column(node), ["boolean", True]]
        case exp.Is() if isinstance(node.expression, exp.Null):
            return ["null", _column(node.this)]
        case exp.Is() if isinstance(node.expression, exp.Boolean):
            name = _column(node.this)
            return ["and", ["present", name], ["=", name, _literal(node.expression)]]
        case exp.Between():
            name = _column(node.this)
            low, high = _literal(node.args["low"]), _literal(node.args["high"])
            return ["and", [">=", name, low], ["<=", name, high]]
        case exp.In() if node.expressions:
            return ["in", _column(node.this), *map(_literal, node.expressions)]
        case exp.Like() if _literal(node.expression)[0] == "text":
            return ["like", _column(node.this), _literal(node.expression)]
    if type(node) not in _COMPARISONS:
        raise _Unsupported(node)
    as_written, mirrored = _COMPARISONS[type(node)]
    if isinstance(node.this, exp.Column):
        return [as_written, _column(node.this), _literal(node.expression)]
    column = node.expression if isinstance(node.expression, exp.Column) else node.this
    return [mirrored, _column(column), _literal(node.this)]


def _column(node: Any) -> str:
    if not isinstance(node, exp.Column) or node.table:
        raise _Unsupported(node)
    return node.name


def _literal(node: Any) -> Tree:
    match node:
        case exp.Literal() if node.is_string:
            return ["text", node.this]
        case exp.Literal() if _NUMBER.fullmatch(node.this):
            return ["number", node.this]
        case exp.Neg() if isinstance(node.this, exp.Literal) and _literal(node.this)[0] == "number":
            return ["number", f"-{node.this.this}"]
        case exp.Boolean():
            return ["boolean", node.this]
        case exp.Cast() if node.this.is_string and node.to.is_type("date"):
            return ["date", (date.fromisoformat(node.this.this) - _EPOCH.date()).days]
        case exp.Cast() if node.this.is_string and node.to.is_type("time"):
            return ["time", _nanoseconds(datetime.combine(_EPOCH, time.fromisoformat(node.this.this)), node)]
        case exp.Cast() if node.this.is_string and node.to.is_type("timestamp"):
            moment = datetime.fromisoformat(node.this.this)
            return ["instant" if moment.tzinfo else "timestamp", _nanoseconds(moment, node)]
    raise _Unsupported(node)


def _nanoseconds(moment: datetime, node: Any) -> int:
    if node.this.this.partition(".")[2][6:7].isdigit():  # Python would drop these digits.
        raise _Unsupported(f"a time finer than microseconds, as in {node},")
    return 1000 * ((moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1))

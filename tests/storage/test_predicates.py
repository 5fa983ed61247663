"""Filters, against SQLite."""

import datetime
import sqlite3
from contextlib import closing
from decimal import Decimal
from random import Random

import numpy as np
import pyarrow as pa
import pytest

import flink_gpu as gpu
from flink_gpu.runtime.types import schema_of
from flink_gpu.storage.predicate_text import parse_predicate
from flink_gpu.storage.predicates import Predicate
from flink_gpu.storage.table_rows import StoredRows
from tests.support.stores import write

NUMBERS = ["0", "1", "-1", "2.5", "-0.25", "3.0", "127", "128", "-129", "1e3", "0.125"]
TEXTS = ["''", "'a'", "'it''s'", "'é'", "'a\\'", "'a%'", "'_'", "'%\\'"]


def condition(random, depth=0):
    if depth < 2 and random.random() < 0.5:
        left, right = condition(random, depth + 1), condition(random, depth + 1)
        return random.choice([f"{left} AND {right}", f"({left} OR {right})", f"NOT ({left})"])
    name = random.choice(["tiny", "price", "real", "`the text`"])
    first, second = random.choices(TEXTS if "text" in name else NUMBERS, k=2)
    sign, negation = random.choice(["=", "<>", "<", "<=", ">", ">="]), random.choice(["", "NOT "])
    forms = [f"{name} {sign} {first}", f"{first} {sign} {name}", f"{name} IS {negation}NULL"]
    forms += [f"{name} {negation}IN ({first}, {second})", f"{name} {negation}BETWEEN {first} AND {second}"]
    return random.choice(forms + [f"{name} {negation}LIKE {first}"] * ("text" in name))


def passing(manifest, text):
    """The rows that pass, among the blocks that the statistics let through."""
    predicate = Predicate(parse_predicate(text), manifest.schema)
    runs = [run for run in StoredRows(manifest).batches() if predicate.may_hold_in(run.blocks[0].block)]
    return [run.first_row + row for run in runs for row in np.flatnonzero(predicate.passes(run.arrow))], len(
        runs
    )


def test_a_filter_keeps_the_rows_that_sqlite_does(store):
    random = Random(0)
    choices = {
        "tiny": [None, -128, -1, 0, 1, 3, 127],
        "price": [None, -0.25, 0, 0.12, 0.13, 2.5, 128],
        "real": [None, -1.0, 0.125, 2.5, float("inf")],
        "the text": [None, "", "a", "ab", "it's", "é", "a\\", "z" * 80],
    }
    columns = {name: random.choices(values, k=30) for name, values in choices.items()}
    prices = pa.array([None if v is None else Decimal(str(v)) for v in columns["price"]], pa.decimal128(5, 2))
    typed = {
        "tiny": pa.array(columns["tiny"], pa.int8()),
        "price": prices,
        "real": pa.array(columns["real"], "f4"),
    }
    manifest = write(store, columns | typed, block_bytes=100)
    with closing(sqlite3.connect(":memory:")) as reference:
        reference.execute("CREATE TABLE t (tiny, price, real, `the text`)")
        reference.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", zip(*columns.values(), strict=True))
        for text in (condition(random) for _ in range(200)):
            expected = [row for (row,) in reference.execute(f"SELECT rowid - 1 FROM t WHERE {text}")]
            assert passing(manifest, text)[0] == expected, text


@pytest.mark.parametrize(
    ("text", "expected", "blocks"),
    [
        ("day = DATE '1969-12-31'", [0], 1),
        ("moment > TIMESTAMP '1970-01-01 00:00:00.0015'", [2], 1),
        ("instant <= TIMESTAMP '1970-01-01 01:00:00+01:00'", [0], 1),
        ("clock >= TIME '00:00:02'", [1, 2], 2),
        ("flag", [0], 1),
        ("flag IS NOT TRUE", [1, 2], 3),
        ("big = 9007199254740993", [1], 1),
        ("nan <> 1", [0, 2], 3),
    ],
)
def test_times_flags_and_awkward_numbers(store, text, expected, blocks):
    columns = {
        "day": pa.array([-1, 0, 1], pa.date32()),
        "moment": pa.array([0, 1, 2], pa.timestamp("ms")),
        "instant": pa.array([0, 1, 2], pa.timestamp("us", "UTC")),
        "clock": pa.array([datetime.time(0, 0, second) for second in (1, 2, 3)], pa.time32("ms")),
        "flag": [True, False, None],
        "big": [2**53, 2**53 + 1, 2**53 + 2],
        "nan": [np.nan, 1, 2],
    }
    assert passing(write(store, columns, block_bytes=1), text) == (expected, blocks)


@pytest.mark.parametrize(
    "text",
    [
        *("", "n =", "n = 1; n = 2", "n = s", "n + 1 > 2", "1 = 1", "n = NULL", "n IN (SELECT 1)", "t.n = 1"),
        *("UPPER(s) = 'A'", "s LIKE 'a' ESCAPE '!'", "n = DATE 'soon'", "n = 'text'", "s > 1", "n LIKE 'a'"),
        *("missing = 1", "v = 1", "SELECT 1", "n = 1e999999999", "(" * 5000),
    ],
    ids=lambda text: text[:30],
)
def test_what_cannot_be_evaluated_is_refused(text):
    schema = schema_of(pa.table({"n": [1], "s": ["a"], "v": [[1]]}).schema)
    with pytest.raises(gpu.UsageError):
        Predicate(parse_predicate(text), schema)

"""The stage that `sql/calls/Plans.java` puts first where a call's arguments differ from their declaration."""

import pyarrow as pa


def unchanged(*columns: pa.Array) -> tuple[pa.Array, ...]:
    """The session converts every stage's results to the declared types, which is all that is needed."""
    return columns

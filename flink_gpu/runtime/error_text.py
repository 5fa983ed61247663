"""Quoting one error inside another."""

from __future__ import annotations


def first_line(failure: BaseException) -> str:
    """Its message's first line, or its type's name where it has no message."""
    return (str(failure).strip() or type(failure).__name__).splitlines()[0]

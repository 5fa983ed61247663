"""How a file's lines are written, and where its quoted values begin and end.

PyArrow reads quotes that stand as RFC 4180 has them, and silently changes others: `"Al"@en` loses its quotes,
and with an escape character `C:\\dir` loses its backslash. So other text has its quoted values taken out.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SPACES = " "  # as a delimiter: any run of spaces and tabs
TAKEN_OUT = "\0"  # stands for a quoted value


@dataclass(frozen=True)
class Dialect:
    delimiter: str = SPACES  # "" keeps each line whole
    quote: str = ""
    backslashes: bool = False  # a quote inside a value follows a backslash, as in Spark, and is not doubled
    comments: str | None = None  # None: # and %, on lines that are no rows
    width: int = 0  # the cells that a row uses; 0 where that varies or is not known yet
    order: tuple[int, ...] = ()  # where each of the table's columns is, if that may differ
    # Whether a line as wide as a row is a comment if it is like `# text`, or like `#text`. None: no telling.
    remarks: bool | None = None
    tags: bool | None = False
    keeps_empty_rows: bool = False
    allows_nul: bool = False

    def __str__(self) -> str:
        escape = "\\" if self.backslashes else self.quote
        return f"delimiter={self.delimiter!r}, quote={self.quote!r}, {escape=}"

    @property
    def marks(self) -> str:
        return "#%" if self.comments is None else self.comments

    def has_quotes(self, data: bytes) -> bool:
        return bool(self.quote) and self.quote.encode() in data

    def suits_arrow(self, data: bytes) -> bool:
        """Whether PyArrow's CSV reader would cut these lines rightly."""
        marks = (self.delimiter + self.quote).encode()
        if len(marks) != 1 + len(self.quote) or not self.delimiter or b"\0" in data:
            return False
        if self.delimiter == SPACES or not self.has_quotes(data):
            return self.delimiter != SPACES or not (b"\t" in data or self.has_quotes(data))
        text = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(text == marks[1])
        # The data ends with a line, so index -1 serves as the end of the one before it.
        outside = text[quotes[::2] - 1].tobytes() + text[quotes[1::2] + 1].tobytes()
        is_standard = not outside.translate(None, b"\r\n" + marks[: 2 - self.backslashes])
        return is_standard and len(quotes) % 2 == 0 and not (self.backslashes and b"\\" in data)

    def take_out(self, data: bytes) -> tuple[bytes, pa.StringArray]:
        """The text with TAKEN_OUT for each value that quotes enclose whole, and those values."""
        if not self.has_quotes(data):
            return data, pa.array([], pa.string())
        border, quote = self._border, re.escape(self.quote)
        inside = self._inside(r"\r\n" if self.delimiter == SPACES else "")
        parts = re.split(f"({border}) *+{quote}({inside}){quote} *?(?={border})", "\n" + data.decode())
        escaped = rf"\\([\\{quote}])" if self.backslashes else f"{quote}({quote})"
        values = pc.replace_substring_regex(pa.array(parts[2::3], pa.string()), escaped, r"\1")
        parts[2::3] = TAKEN_OUT * len(values)
        return "".join(parts)[1:].encode(), values

    def left_open(self, rest: bytes) -> int | None:
        """Where, after `take_out`, a quote is open at the end of its line or is escaped the other way."""
        if self.delimiter == SPACES or not self.has_quotes(rest):
            return None
        quote, inside = re.escape(self.quote), self._inside(r"\r\n")
        other_escape = quote * 2 if self.backslashes else rf"(?<=\\){quote}"
        opening = rf"(?:{self._border}) *+{quote}{inside}(?=[\r\n]|{other_escape})"
        found = re.search(opening, "\n" + rest.decode())
        return len(found.string[1 : found.end()].encode()) if found else None

    @property
    def _border(self) -> str:
        return r"[ \t\r\n]" if self.delimiter == SPACES else re.escape(self.delimiter or "\n") + r"|[\r\n]"

    def _inside(self, never: str) -> str:
        quote = re.escape(self.quote)
        never, escaped = (rf"{never}\\", r"\\.?") if self.backslashes else (never, quote * 2)
        return f"(?:[^{quote}{never}]++|{escaped})*+"

"""Text files as splits, read in blocks of whole lines."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import DataError
from flink_gpu.formats.dialect import Dialect
from flink_gpu.formats.files import File
from flink_gpu.formats.scan import Split

MAX_LINE_BYTES = 128 << 20
BLOCK_BYTES = 2 << 20


@dataclass(frozen=True)
class TextSplit(Split):
    """The lines that begin in bytes `start` to `stop`."""

    encoding: str
    dialect: Dialect = field(default_factory=Dialect)
    preamble: int = 0  # the bytes above the first row, once they are UTF-8

    def blocks(self, size: int = BLOCK_BYTES) -> Iterator[LineBlock]:
        line, rest, preamble = 0, b"", self.preamble
        try:
            for text in codecs.iterdecode(self._bytes(size), self.encoding):
                data = rest + (text if line or rest else text.removeprefix("\ufeff")).encode()
                feed = data.rfind(b"\n")
                end = max(feed, data.rfind(b"\r", feed + 1, -1)) + 1  # An LF may yet follow a last CR.
                block, rest = LineBlock(self, line, data[:end]), data[end:]
                if end > preamble:
                    yield block.after(preamble)
                line, preamble = line + count_lines(block.data), max(preamble - end, 0)
                if len(rest) > MAX_LINE_BYTES:
                    raise self.error(line, f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes.")
        except UnicodeError as error:
            line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
            problem = f"the text is not {self.encoding.removesuffix('-sig')}. Pass its encoding, such as"
            raise self.error(line, f'{problem} encoding="cp1252".') from None
        if len(rest) > preamble:
            yield LineBlock(self, line, rest + b"\n")

    def cut(self, split_bytes: int) -> list[TextSplit]:
        """This whole file in splits of about `split_bytes`, the first of which holds the preamble."""
        if self.file.compression or not self.encoding.startswith("utf-8"):
            return [self]
        first_cut = len(codecs.BOM_UTF8) + self.preamble + split_bytes
        return [
            replace(self, start=start, stop=stop, size=stop - start, preamble=0 if start else self.preamble)
            for start, stop in pairwise([0, *range(first_cut, self.size, split_bytes), self.size])
        ]

    def error(self, line: int, problem: str) -> DataError:
        """An error for `line`, counted from 0 in this split. Only a failure pays to count those before."""
        before = TextSplit(self.file, 0, self.start, self.start, self.encoding)
        earlier = sum(count_lines(block.data) for block in before.blocks()) if self.start else 0
        return DataError(f"{self.file.path}, line {earlier + int(line) + 1}: {problem}")

    def _bytes(self, size: int) -> Iterator[bytes]:
        with self.file.open(as_stored=True) as stored:
            start, stop = _line_start(stored, self.start), _line_start(stored, self.stop)
            stream = pa.input_stream(stored.get_stream(start, stop - start), self.file.compression, size)
            yield from iter(lambda: stream.read(size), b"")


@dataclass(frozen=True)
class LineBlock:
    """Whole lines in UTF-8, with their endings. Methods count them from 0."""

    split: TextSplit
    line: int  # of the first, from 0 in the split
    data: bytes

    def after(self, offset: int) -> LineBlock:
        return LineBlock(self.split, self.line + count_lines(self.data[:offset]), self.data[offset:])

    def error(self, line: int, problem: str) -> DataError:
        """`{line}` in `problem` stands for the line's text."""
        text = b"".join(self.data.splitlines()[line : line + 1]).decode()
        return self.split.error(self.line + line, problem.replace("{line}", shorten(text), 1))


def whole_file(file: File, encoding: str | None) -> TextSplit:
    with file.open() as stream:  # json has the standard library's reader of byte-order marks.
        encoding = codecs.lookup(encoding or json.detect_encoding(stream.read(4))).name
    return TextSplit(file, 0, file.size, file.size, encoding)


def split_lines(data: bytes) -> pa.StringArray:
    """The lines without their endings."""
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
    return pc.split_pattern(pa.array([data]), "\n").values[:-1].view(pa.string())


def count_lines(data: bytes) -> int:
    text = np.frombuffer(data, np.uint8)
    ends = text == ord("\n")
    if b"\r" in data:
        ends |= (text == ord("\r")) > np.append(ends[1:], False)
    return int(np.count_nonzero(ends))


def shorten(text: str | None) -> str:
    return repr(text or "") if len(text or "") <= 60 else repr(f"{text:.57}...")


def _line_start(stored: pa.NativeFile, offset: int) -> int:
    """Where the first line from `offset` on begins. Neighbouring splits both ask, and so agree."""
    while 0 < offset < stored.size():
        window = stored.read_at(min(1 << 16, stored.size() - offset + 1), offset - 1)
        if found := re.search(rb"\n|\r(?=[^\n])", window):
            return offset - 1 + found.end()
        offset += len(window) - 1
    return min(offset, stored.size())

"""Text files as splits of whole lines, read in chunks."""

from __future__ import annotations

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.files import File
from flink_gpu.formats.scan import Split

MAX_LINE_LENGTH = 32 << 20
CHUNK_LENGTH = 2 << 20


@dataclass(frozen=True)
class TextSplit(Split):
    """Bytes `start` to `stop`, which begin a line and end one."""

    encoding: str

    def error(self, line: int, problem: str) -> DataError:
        """An error for `line`, counted from 0 in this split. Only a failure pays to count those before."""
        before = TextSplit(self.file, 0, self.start, self.start, self.encoding)
        earlier = sum(len(lines) for lines in before.chunks()) if self.start else 0
        return DataError(f"{self.file.path}, line {earlier + int(line) + 1}: {problem}")

    def chunks(self, length: int = CHUNK_LENGTH) -> Iterator[pa.StringArray]:
        """Every line, without its ending, about `length` characters at a time."""
        line = 0
        with self._open() as stream:
            while True:
                try:
                    text = stream.read(length)
                    rest = stream.readline(MAX_LINE_LENGTH + 1) if not text.endswith("\n") else ""
                except UnicodeError:
                    raise self._undecodable(line) from None
                if not text:
                    return
                lines = self._split_lines((text + rest).removesuffix("\n"), line)
                yield lines
                line += len(lines)

    def _open(self) -> io.TextIOWrapper:
        raw: Any = self.file.open()
        if self.size != self.file.size:
            raw = raw.get_stream(self.start, self.size)
        return io.TextIOWrapper(raw, self.encoding, errors="surrogateescape")

    def _split_lines(self, text: str, line: int) -> pa.StringArray:
        if len(text) - text.rfind("\n") - 1 > MAX_LINE_LENGTH:
            problem = f"the line is longer than the limit of {MAX_LINE_LENGTH:,} characters."
            raise self.error(line + text.count("\n"), problem)
        if (at := text.find("\0")) >= 0:
            problem = "a NUL character. This is not text, or it needs its encoding= or compression suffix."
            raise self.error(line + text.count("\n", 0, at), problem)
        try:
            return pc.split_pattern(pa.array([text], pa.string()), "\n").flatten()
        except UnicodeEncodeError as error:
            raise self._undecodable(line + text.count("\n", 0, error.start)) from None

    def _undecodable(self, line: int) -> DataError:
        name = self.encoding.removesuffix("-sig")
        return self.error(line, f'the text is not {name}. Pass its encoding, such as encoding="cp1252".')


def whole_file(file: File, encoding: str | None) -> TextSplit:
    if encoding is None:
        with file.reading(), file.open() as stream:
            encoding = json.detect_encoding(stream.read(4))  # the standard library's reader of BOMs
    try:
        name = codecs.lookup(encoding).name
    except LookupError:
        raise UsageError(f'Unknown encoding {encoding!r}. Use a Python codec, such as "cp1252".') from None
    return TextSplit(file, 0, file.size, file.size, "utf-8-sig" if name == "utf-8" else name)


def cut(whole: TextSplit, split_bytes: int, preamble_lines: int) -> list[TextSplit]:
    """Splits of about `split_bytes`, the first of which holds the preamble."""
    file = whole.file
    if file.compression or whole.encoding != "utf-8-sig" or file.size <= split_bytes:
        return [whole]
    edges = [0]
    with file.reading(), open(file.path, "rb") as stream:
        for _ in range(preamble_lines):
            stream.readline(MAX_LINE_LENGTH)
        while stream.seek(split_bytes - 1, io.SEEK_CUR) < file.size:
            if not stream.readline(MAX_LINE_LENGTH).endswith(b"\n") or stream.tell() >= file.size:
                break
            edges.append(stream.tell())
    return [TextSplit(file, a, b, b - a, whole.encoding) for a, b in pairwise([*edges, file.size])]

"""A CSV or Parquet file that a command is given."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import flink_gpu as gpu
from flink_gpu.errors import UsageError

if TYPE_CHECKING:
    from flink_gpu.formats.scan import Scan

_SQL_TYPES = {"strings": "STRING", "floats": "DOUBLE"}


class DataFile:
    """A file, planned before a JVM starts. In a CSV, `kinds` overrules what its values look like.

    A first row is the header if it holds a name that the command looks for, in `kinds` or `wanted`.
    """

    def __init__(
        self, path: str, nulls: list[str] | None, kinds: Mapping[str, str], wanted: Sequence[str] = ()
    ) -> None:
        from flink_gpu.formats.delimited import scan_csv
        from flink_gpu.formats.listing import find_files
        from flink_gpu.formats.parquet import scan_parquet

        self._path = path
        self._options: dict[str, Any] = {}
        self._is_parquet = find_files(path)[0].suffix in (".parquet", ".pq")
        self.scan: Scan
        if self._is_parquet:
            if nulls:
                raise UsageError("--null is for CSV files. Parquet has NULLs of its own.")
            self.scan = scan_parquet(path)
            return
        present, header = scan_csv(path, nulls=nulls or None, header=True).schema.names, True
        if {*kinds, *wanted}.isdisjoint(present):
            present, header = scan_csv(path, nulls=nulls or None).schema.names, False
        types = {
            name: _SQL_TYPES[kind] for name, kind in kinds.items() if name in present and kind in _SQL_TYPES
        }
        self._options = {"nulls": nulls or None, "types": types, "header": header or None}
        self.scan = scan_csv(path, **self._options)

    def table(self, t_env: Any) -> Any:
        return (gpu.read_parquet if self._is_parquet else gpu.read_csv)(t_env, self._path, **self._options)

    def positives(self, labels: Sequence[str], text: str | None) -> Any:
        from flink_gpu.compute.recommend.labels import positives_of

        return positives_of(self.scan.schema, labels, text)

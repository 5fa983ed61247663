"""Writing one part of a Parquet data set."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from flink_gpu.errors import DataError, StorageError
from flink_gpu.storage.paths import Location, RemotePath, as_path
from flink_gpu.storage.replacing import sync

ROW_GROUP_BYTES = 32 << 20


class ParquetPartWriter:
    """Writes one Parquet file with page checksums, in row groups that a reader can spread over subtasks."""

    def __init__(self, path: Location, schema: pa.Schema) -> None:
        self.path, self.schema = as_path(path), schema
        self._batches: list[pa.RecordBatch] = []
        self._size = 0
        # Dictionaries only slow down floats and vectors.
        coded = [f.name for f in schema if not (pa.types.is_floating(f.type) or pa.types.is_nested(f.type))]
        with self._writing():
            if isinstance(self.path, RemotePath):
                self._out = self.path.system.open_output_stream(self.path.path, compression=None)
            else:
                self._out = pa.output_stream(self.path, compression=None)
            self._writer = pq.ParquetWriter(self._out, schema, use_dictionary=coded, write_page_checksum=True)

    @property
    def uploaded_bytes(self) -> int:
        return self._out.tell() if isinstance(self.path, RemotePath) else 0

    def write(self, batch: pa.RecordBatch) -> None:
        """Adds the rows. They are copied, so the caller may reuse the batch's memory."""
        columns = [pa.concat_arrays([column]) for column in batch.columns]
        self._batches.append(pa.RecordBatch.from_arrays(columns, schema=self.schema))
        self._size += self._batches[-1].get_total_buffer_size()
        if self._size >= ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        """Finishes the file and forces it to disk, or completes its upload."""
        self._flush()
        with self._writing():
            self._writer.close()
            self._out.close()
            sync(self.path)

    def _flush(self) -> None:
        table = pa.Table.from_batches(self._batches, self.schema)
        self._batches, self._size = [], 0
        if table.num_rows:
            with self._writing():
                self._writer.write_table(table)
                self._out.flush()  # Otherwise all that the network has yet to take waits in memory.

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"{self.path} cannot be written: {error}") from None
        except pa.ArrowNotImplementedError as error:
            raise DataError(f"Parquet cannot store this table: {error}") from None

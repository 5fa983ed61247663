package org.flinkgpu.operators;

import java.util.ArrayDeque;
import org.apache.flink.core.memory.MemorySegment;
import org.apache.flink.core.memory.MemorySegmentFactory;
import org.apache.flink.table.data.binary.BinaryRowData;

/**
 * Copies of rows that are released in the order they were made, in memory that is used again.
 *
 * <p>A new copy of each vector would outlive a garbage collection or two, and be copied by each.
 */
final class RowCopies {
  private static final int CHUNK_BYTES = 1 << 20;

  private final ArrayDeque<MemorySegment> inUse = new ArrayDeque<>();
  private final ArrayDeque<MemorySegment> free = new ArrayDeque<>();
  private int filled = CHUNK_BYTES;

  BinaryRowData of(BinaryRowData row) {
    int size = row.getSizeInBytes();
    if (size > CHUNK_BYTES || row.getSegments().length > 1) {
      return row.copy();
    }
    if (size > CHUNK_BYTES - filled) {
      inUse.add(free.isEmpty() ? MemorySegmentFactory.wrap(new byte[CHUNK_BYTES]) : free.pop());
      filled = 0;
    }
    row.getSegments()[0].copyTo(row.getOffset(), inUse.getLast(), filled, size);
    BinaryRowData copy = new BinaryRowData(row.getArity());
    copy.pointTo(inUse.getLast(), filled, size);
    filled += size;
    return copy;
  }

  /** Says that no copy before this one will be read again. */
  void releaseBefore(BinaryRowData copy) {
    MemorySegment chunk = copy.getSegments()[0];
    if (chunk != inUse.peekFirst() && inUse.contains(chunk)) {
      while (chunk != inUse.peekFirst()) {
        free.push(inUse.remove());
      }
    }
  }
}

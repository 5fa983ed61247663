package org.flinkgpu.arrow;

import org.apache.flink.core.memory.MemorySegment;
import org.apache.flink.core.memory.MemorySegmentFactory;
import org.flinkgpu.GpuException;

/** One growing Arrow buffer. It fills a ring slot directly when lent one, else the heap. */
final class Buffer {
  private static final int MAX_BYTES = 1 << 30;

  private MemorySegment heap = MemorySegmentFactory.wrap(new byte[64]);
  MemorySegment segment = heap;
  int size;

  /** Empties the buffer. A null {@code slot} means the heap. */
  void reset(MemorySegment slot) {
    segment = slot == null ? heap : slot;
    size = 0;
  }

  /** Makes room for {@code bytes} more and returns their offset. May replace {@link #segment}. */
  int extend(long bytes) {
    int offset = size;
    if (offset + bytes > segment.size()) {
      grow(offset + bytes);
    }
    size += (int) bytes;
    return offset;
  }

  void appendByte(byte value) {
    int offset = extend(1);
    segment.put(offset, value);
  }

  void appendShort(short value) {
    int offset = extend(2);
    segment.putShort(offset, value);
  }

  void appendInt(int value) {
    int offset = extend(4);
    segment.putInt(offset, value);
  }

  void appendLong(long value) {
    int offset = extend(8);
    segment.putLong(offset, value);
  }

  void appendBytes(byte[] bytes) {
    int offset = extend(bytes.length);
    segment.put(offset, bytes);
  }

  /** Appends a run that may span Flink's equally sized segments. */
  void appendRun(MemorySegment[] source, int start, long bytes) {
    int target = extend(bytes);
    int segmentSize = source[0].size();
    int index = source.length == 1 ? 0 : start / segmentSize;
    int offset = start - index * segmentSize;
    for (int left = (int) bytes; left > 0; index++, offset = 0) {
      int run = Math.min(left, segmentSize - offset);
      source[index].copyTo(offset, segment, target, run);
      target += run;
      left -= run;
    }
  }

  /** Sets bit {@code index}, which must be the next one. */
  void appendBit(int index, boolean value) {
    if ((index & 7) == 0) {
      appendByte((byte) 0);
    }
    if (value) {
      segment.put(index >> 3, (byte) (segment.get(index >> 3) | 1 << (index & 7)));
    }
  }

  private void grow(long needed) {
    if (needed > MAX_BYTES) {
      throw GpuException.data("A value is larger than 1 GiB. Split it over several rows.");
    }
    if (heap.size() < needed) {
      int capacity = (int) Math.min(MAX_BYTES, Math.max(needed, 2L * heap.size()));
      heap = MemorySegmentFactory.wrap(new byte[capacity]);
    }
    segment.copyTo(0, heap, 0, size);
    segment = heap;
  }
}

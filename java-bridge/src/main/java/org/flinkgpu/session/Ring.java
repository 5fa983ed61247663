package org.flinkgpu.session;

import java.io.IOException;
import java.lang.reflect.Field;
import java.nio.ByteBuffer;
import java.nio.MappedByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import org.apache.flink.core.memory.MemorySegment;
import org.apache.flink.core.memory.MemorySegmentFactory;

/** The memory shared with a worker: input slots, then as many output slots. */
final class Ring implements AutoCloseable {
  private final MappedByteBuffer mapping;
  private final MemorySegment[] segments;
  private final MemorySegment whole;

  Ring(Path path, int slots, int slotBytes) throws IOException {
    try (FileChannel file =
        FileChannel.open(path, StandardOpenOption.READ, StandardOpenOption.WRITE)) {
      mapping = file.map(FileChannel.MapMode.READ_WRITE, 0, 2L * slots * slotBytes);
    }
    segments = new MemorySegment[slots];
    for (int index = 0; index < slots; index++) {
      segments[index] =
          MemorySegmentFactory.wrapOffHeapMemory(mapping.slice(index * slotBytes, slotBytes));
    }
    whole = MemorySegmentFactory.wrapOffHeapMemory(mapping);
  }

  int slots() {
    return segments.length;
  }

  MemorySegment input(int slot) {
    return segments[slot];
  }

  /** What results count their offsets from: part of one may still lie in its input slot. */
  MemorySegment whole() {
    return whole;
  }

  /** Unmaps now: a collector with heap to spare would hold the shared memory for hours. */
  @Override
  public void close() {
    whole.free(); // A late access then throws instead of faulting.
    for (MemorySegment segment : segments) {
      segment.free();
    }
    try {
      Class<?> unsafe = Class.forName("sun.misc.Unsafe");
      Field instance = unsafe.getDeclaredField("theUnsafe");
      instance.setAccessible(true);
      unsafe.getMethod("invokeCleaner", ByteBuffer.class).invoke(instance.get(null), mapping);
    } catch (ReflectiveOperationException unavailable) {
      // The collector unmaps it instead.
    }
  }
}

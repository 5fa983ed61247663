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

  Ring(Path path, int slots, int slotBytes) throws IOException {
    try (FileChannel file =
        FileChannel.open(path, StandardOpenOption.READ, StandardOpenOption.WRITE)) {
      mapping = file.map(FileChannel.MapMode.READ_WRITE, 0, 2L * slots * slotBytes);
    }
    segments = new MemorySegment[2 * slots];
    for (int index = 0; index < segments.length; index++) {
      segments[index] =
          MemorySegmentFactory.wrapOffHeapMemory(mapping.slice(index * slotBytes, slotBytes));
    }
  }

  int slots() {
    return segments.length / 2;
  }

  MemorySegment input(int slot) {
    return segments[slot];
  }

  MemorySegment output(int slot) {
    return segments[slots() + slot];
  }

  /** Unmaps now: a collector with heap to spare would hold the shared memory for hours. */
  @Override
  public void close() {
    for (MemorySegment segment : segments) {
      segment.free(); // A late access then throws instead of faulting.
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

package org.flinkgpu.arrow;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.data.GenericArrayData;
import org.apache.flink.table.types.logical.LogicalTypeRoot;

/** Bulk copies from the Java arrays that user functions and DataStreams produce. */
final class PrimitiveArrays {
  private PrimitiveArrays() {}

  /** Appends {@code array}, or returns false where it does not wrap a numeric Java array. */
  static boolean append(ArrayData array, LogicalTypeRoot element, Buffer target) {
    if (!(array instanceof GenericArrayData generic) || !generic.isPrimitiveArray()) {
      return false;
    }
    long count = array.size();
    switch (element) {
      case FLOAT -> room(target, 4 * count).asFloatBuffer().put(array.toFloatArray());
      case DOUBLE -> room(target, 8 * count).asDoubleBuffer().put(array.toDoubleArray());
      case BIGINT -> room(target, 8 * count).asLongBuffer().put(array.toLongArray());
      case INTEGER -> room(target, 4 * count).asIntBuffer().put(array.toIntArray());
      default -> {
        return false;
      }
    }
    return true;
  }

  private static ByteBuffer room(Buffer target, long bytes) {
    int offset = target.extend(bytes);
    return target.segment.wrap(offset, (int) bytes).order(ByteOrder.nativeOrder());
  }
}

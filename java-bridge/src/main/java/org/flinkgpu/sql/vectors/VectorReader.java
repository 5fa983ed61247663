package org.flinkgpu.sql.vectors;

import java.io.Serializable;
import org.apache.flink.core.memory.MemoryUtils;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.data.binary.BinaryArrayData;
import org.apache.flink.table.types.logical.DecimalType;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.LogicalTypeRoot;
import org.flinkgpu.GpuException;

/** Reads one argument's arrays as doubles, into memory that it reuses. */
final class VectorReader implements Serializable {
  private static final long serialVersionUID = 1L;
  private static final int FLOATS_OFFSET = MemoryUtils.UNSAFE.arrayBaseOffset(float[].class);
  private static final int DOUBLES_OFFSET = MemoryUtils.UNSAFE.arrayBaseOffset(double[].class);

  private final String function;
  private final LogicalType element;
  private transient double[] values;
  private transient float[] floats;

  VectorReader(String function, LogicalType element) {
    this.function = function;
    this.element = element;
  }

  boolean readsFloats() {
    return element.is(LogicalTypeRoot.FLOAT);
  }

  /** The values, which the caller may change, and which the next call overwrites. */
  double[] read(ArrayData array) {
    int size = array.size();
    if (values == null || values.length != size) {
      values = new double[size];
    }
    double[] target = values;
    if (readsFloats()) {
      float[] source = readFloats(array);
      for (int index = 0; index < size; index++) {
        target[index] = source[index];
      }
    } else if (!element.is(LogicalTypeRoot.DOUBLE)
        || !copy(array, target, DOUBLES_OFFSET, Double.BYTES)) {
      for (int index = 0; index < size; index++) {
        target[index] = get(array, index);
      }
    }
    return target;
  }

  void requireLength(int length, int expected) {
    if (length != expected) {
      throw GpuException.data(
          String.format(
              "%s got vectors of %d and %d values. Filter on CARDINALITY, so that their lengths"
                  + " agree.",
              function, expected, length));
    }
  }

  /** The values of a column of floats, unconverted. The next call overwrites them. */
  float[] readFloats(ArrayData array) {
    int size = array.size();
    if (floats == null || floats.length != size) {
      floats = new float[size];
    }
    float[] target = floats;
    if (!copy(array, target, FLOATS_OFFSET, Float.BYTES)) {
      for (int index = 0; index < size; index++) {
        target[index] = (float) get(array, index);
      }
    }
    return target;
  }

  /** Copies an array without NULLs that lies in one segment, as nearly all do. */
  private static boolean copy(ArrayData array, Object target, int offset, int valueBytes) {
    if (!(array instanceof BinaryArrayData binary)
        || binary.getSegments().length != 1
        || binary.anyNull()) {
      return false;
    }
    int start = binary.getOffset() + BinaryArrayData.calculateHeaderInBytes(array.size());
    binary.getSegments()[0].copyToUnsafe(start, target, offset, valueBytes * array.size());
    return true;
  }

  private double get(ArrayData array, int index) {
    if (array.isNullAt(index)) {
      throw GpuException.data(
          String.format(
              "%s got a vector with a NULL inside, at position %d. Filter such rows out.",
              function, index + 1));
    }
    return switch (element.getTypeRoot()) {
      case FLOAT -> array.getFloat(index);
      case DOUBLE -> array.getDouble(index);
      case TINYINT -> array.getByte(index);
      case SMALLINT -> array.getShort(index);
      case INTEGER -> array.getInt(index);
      case BIGINT -> array.getLong(index);
      default -> {
        DecimalType decimal = (DecimalType) element;
        yield array
            .getDecimal(index, decimal.getPrecision(), decimal.getScale())
            .toBigDecimal()
            .doubleValue();
      }
    };
  }
}

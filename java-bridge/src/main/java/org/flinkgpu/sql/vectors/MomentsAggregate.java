package org.flinkgpu.sql.vectors;

import java.nio.ByteBuffer;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.catalog.DataTypeFactory;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.data.GenericArrayData;
import org.apache.flink.table.functions.AggregateFunction;
import org.apache.flink.table.functions.FunctionContext;
import org.apache.flink.table.functions.SpecializedFunction;
import org.apache.flink.table.functions.UserDefinedFunction;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.inference.TypeInference;
import org.apache.flink.table.types.inference.TypeStrategies;
import org.apache.flink.util.ExceptionUtils;
import org.flinkgpu.GpuException;
import org.flinkgpu.sql.calls.Subtask;

/**
 * {@code GPU_GRAM} and {@code GPU_COVARIANCE}. A group's rows wait in its state until they make a
 * block for the device. Fewer than would pay for the trip are multiplied in the JVM.
 */
public final class MomentsAggregate extends AggregateFunction<ArrayData, Totals>
    implements SpecializedFunction {
  private static final long serialVersionUID = 1L;

  private static final int WIDEST = 8192;
  private static final int SMALLEST_BLOCK_BYTES = 1 << 20;

  // The answer alone is a square matrix, and the round trip costs about a million products.
  private static final int FEWEST_DEVICE_ROWS = 32;
  private static final long FEWEST_DEVICE_PRODUCTS = 1 << 20;

  private final boolean covariance;
  private final VectorReader reader;
  private transient FunctionContext context;
  private transient DeviceMoments device;

  private MomentsAggregate(boolean covariance, VectorReader reader) {
    this.covariance = covariance;
    this.reader = reader;
  }

  public static MomentsAggregate gram() {
    return new MomentsAggregate(false, null);
  }

  public static MomentsAggregate covariance() {
    return new MomentsAggregate(true, null);
  }

  @Override
  public TypeInference getTypeInference(DataTypeFactory factory) {
    DataType matrix = Parameters.internal(DataTypes.ARRAY(DataTypes.ARRAY(DataTypes.DOUBLE())));
    return TypeInference.newBuilder()
        .inputTypeStrategy(new Parameters(1, 0))
        .accumulatorTypeStrategy(TypeStrategies.explicit(Totals.TYPE))
        .outputTypeStrategy(TypeStrategies.explicit(matrix))
        .build();
  }

  @Override
  public UserDefinedFunction specialize(SpecializedContext context) {
    DataType vectors = context.getCallContext().getArgumentDataTypes().get(0);
    return new MomentsAggregate(
        covariance, new VectorReader(name(), Parameters.elementOf(vectors)));
  }

  @Override
  public void open(FunctionContext context) {
    this.context = context;
  }

  @Override
  public Totals createAccumulator() {
    return new Totals();
  }

  public void accumulate(Totals totals, ArrayData vector) {
    if (vector == null) {
      return;
    }
    double[] row = reader.read(vector);
    begin(totals, row);
    if (row.length == 0) {
      totals.count++;
      return;
    }
    totals.reserve(rowBytes(totals));
    ByteBuffer pending = totals.pending;
    if (reader.readsFloats()) {
      for (double value : row) {
        pending.putFloat((float) value);
      }
    } else {
      for (double value : row) {
        pending.putDouble(value);
      }
    }
    settleIfFull(totals);
  }

  public void retract(Totals totals, ArrayData vector) {
    if (vector != null) {
      double[] row = reader.read(vector);
      begin(totals, row);
      Moments.addRow(totals, -1, row);
    }
  }

  public void merge(Totals totals, Iterable<Totals> others) {
    for (Totals other : others) {
      if (other.width >= 0) {
        begin(totals, other.origin);
        Moments.add(totals, other);
        totals.reserve(other.pending.position());
        totals.pending.put(other.pending.array(), 0, other.pending.position());
        settleIfFull(totals);
      }
    }
  }

  @Override
  public ArrayData getValue(Totals totals) {
    settle(totals);
    if (totals.count < (covariance ? 2 : 1)) {
      return null;
    }
    ArrayData[] rows = new ArrayData[totals.width];
    for (int row = 0; row < rows.length; row++) {
      rows[row] = VectorMath.toArray(Moments.matrixRow(totals, row, covariance), false);
    }
    return new GenericArrayData(rows);
  }

  @Override
  public void close() throws Exception {
    if (device != null) {
      device.close();
      device = null;
    }
  }

  /** Takes the width, and for a covariance the origin, from a group's first vector. */
  private void begin(Totals totals, double[] vector) {
    if (totals.width < 0) {
      if (vector.length > WIDEST) {
        throw GpuException.data(
            String.format(
                "%s got a vector of %d values, and its result for more than %d is too large for"
                    + " one row. Use flink_gpu.linalg.Matrix.",
                name(), vector.length, WIDEST));
      }
      totals.width = vector.length;
      totals.origin = covariance ? vector.clone() : new double[vector.length];
    }
    reader.requireLength(vector.length, totals.width);
  }

  /** A block is some times larger than its answer, within the bounds. */
  private void settleIfFull(Totals totals) {
    long wanted = 4L * Double.BYTES * totals.width * totals.width;
    long full = Math.max(SMALLEST_BLOCK_BYTES, Math.min(wanted, DeviceMoments.LARGEST_BLOCK_BYTES));
    if (totals.pending.position() + rowBytes(totals) > full) {
      settle(totals);
    }
  }

  /** Moves the pending rows into the sums. */
  private void settle(Totals totals) {
    ByteBuffer pending = totals.pending;
    if (pending.position() == 0) {
      return;
    }
    int rows = pending.position() / rowBytes(totals);
    long products = (long) rows * totals.width * totals.width;
    if (rows >= FEWEST_DEVICE_ROWS && products >= FEWEST_DEVICE_PRODUCTS) {
      Moments.add(totals, sumOnDevice(totals, rows));
    } else {
      double[] row = new double[totals.width];
      for (pending.flip(); pending.hasRemaining(); ) {
        for (int index = 0; index < row.length; index++) {
          row[index] = reader.readsFloats() ? pending.getFloat() : pending.getDouble();
        }
        Moments.addRow(totals, 1, row);
      }
    }
    pending.clear();
  }

  private Totals sumOnDevice(Totals totals, int rows) {
    try {
      if (device == null) {
        device = new DeviceMoments(Subtask.of(context), name(), reader.readsFloats(), covariance);
      }
      return device.sum(totals.pendingBytes(), rows, totals.width);
    } catch (Exception failure) {
      ExceptionUtils.checkInterrupted(failure);
      throw failure instanceof RuntimeException unchecked
          ? unchecked
          : new IllegalStateException(name() + " could not reach its worker.", failure);
    }
  }

  private int rowBytes(Totals totals) {
    return totals.width * (reader.readsFloats() ? Float.BYTES : Double.BYTES);
  }

  private String name() {
    return covariance ? "GPU_COVARIANCE" : "GPU_GRAM";
  }
}

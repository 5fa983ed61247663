package org.flinkgpu.sql.vectors;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import org.apache.flink.api.common.typeutils.SimpleTypeSerializerSnapshot;
import org.apache.flink.api.common.typeutils.TypeSerializerSnapshot;
import org.apache.flink.api.common.typeutils.base.TypeSerializerSingleton;
import org.apache.flink.core.memory.DataInputView;
import org.apache.flink.core.memory.DataOutputView;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.types.DataType;
import org.flinkgpu.GpuException;

/**
 * The state of a vector aggregate. It is linear in the rows, so retracting and merging are exact up
 * to rounding. Parts that an aggregate does not use stay empty.
 */
public final class Totals {
  /** Flink converts a structured accumulator for each row, but hands a RAW one over as it is. */
  static final DataType TYPE = DataTypes.RAW(Totals.class, new Serializer());

  private static final double[] NONE = {};

  /** The length of the vectors, or -1 before the first. */
  int width = -1;

  /** The rows added, less those retracted, without those that are pending. */
  long count;

  /** A point near the rows. They are summed relative to it, which keeps a covariance's digits. */
  double[] origin = NONE;

  double[] sum = NONE;

  /** The sum of the rows' outer products, row by row. */
  double[] products = NONE;

  /** Rows that wait until there are enough for the device, as little-endian floats or doubles. */
  ByteBuffer pending = buffer(0);

  /** Makes room for {@code bytes} more in {@link #pending}. */
  void reserve(int bytes) {
    if (pending.remaining() < bytes) {
      pending = buffer(2 * pending.position() + bytes).put(pending.flip());
    }
  }

  byte[] pendingBytes() {
    return Arrays.copyOf(pending.array(), pending.position());
  }

  private static ByteBuffer buffer(int bytes) {
    return ByteBuffer.allocate(bytes).order(ByteOrder.LITTLE_ENDIAN);
  }

  /** The form in checkpoints and savepoints. */
  public static final class Serializer extends TypeSerializerSingleton<Totals> {
    private static final long serialVersionUID = 1L;
    private static final int FORMAT = 1;

    @Override
    public boolean isImmutableType() {
      return false;
    }

    @Override
    public Totals createInstance() {
      return new Totals();
    }

    @Override
    public Totals copy(Totals from) {
      Totals copy = new Totals();
      copy.width = from.width;
      copy.count = from.count;
      copy.origin = from.origin.clone();
      copy.sum = from.sum.clone();
      copy.products = from.products.clone();
      copy.pending = buffer(from.pending.position()).put(from.pendingBytes());
      return copy;
    }

    @Override
    public Totals copy(Totals from, Totals reuse) {
      return copy(from);
    }

    @Override
    public int getLength() {
      return -1;
    }

    @Override
    public void serialize(Totals totals, DataOutputView target) throws IOException {
      target.writeByte(FORMAT);
      target.writeInt(totals.width);
      target.writeLong(totals.count);
      for (double[] values : new double[][] {totals.origin, totals.sum, totals.products}) {
        ByteBuffer bytes = buffer(Double.BYTES * values.length);
        bytes.asDoubleBuffer().put(values);
        write(bytes.position(bytes.capacity()), target);
      }
      write(totals.pending, target);
    }

    @Override
    public Totals deserialize(DataInputView source) throws IOException {
      int format = source.readByte();
      if (format != FORMAT) {
        throw new GpuException(
            "StorageError",
            "A vector aggregate's state has the unknown format " + format + ". Upgrade flink-gpu.");
      }
      Totals totals = new Totals();
      totals.width = source.readInt();
      totals.count = source.readLong();
      totals.origin = readDoubles(source);
      totals.sum = readDoubles(source);
      totals.products = readDoubles(source);
      totals.pending = read(source);
      return totals;
    }

    @Override
    public Totals deserialize(Totals reuse, DataInputView source) throws IOException {
      return deserialize(source);
    }

    @Override
    public void copy(DataInputView source, DataOutputView target) throws IOException {
      serialize(deserialize(source), target);
    }

    @Override
    public TypeSerializerSnapshot<Totals> snapshotConfiguration() {
      return new Snapshot();
    }

    private static void write(ByteBuffer filled, DataOutputView target) throws IOException {
      target.writeInt(filled.position());
      target.write(filled.array(), 0, filled.position());
    }

    private static ByteBuffer read(DataInputView source) throws IOException {
      ByteBuffer bytes = buffer(source.readInt());
      source.readFully(bytes.array());
      return bytes.position(bytes.capacity());
    }

    private static double[] readDoubles(DataInputView source) throws IOException {
      ByteBuffer bytes = read(source).flip();
      double[] values = new double[bytes.remaining() / Double.BYTES];
      bytes.asDoubleBuffer().get(values);
      return values;
    }
  }

  /** Savepoints name this class. */
  public static final class Snapshot extends SimpleTypeSerializerSnapshot<Totals> {
    public Snapshot() {
      super(Serializer::new);
    }
  }
}

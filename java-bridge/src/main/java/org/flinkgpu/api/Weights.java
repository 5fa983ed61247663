package org.flinkgpu.api;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Locale;
import org.flinkgpu.GpuException;

/** A matrix for {@link Gpu#matmul}, with a row for each value of a vector. It is copied. */
public final class Weights {
  private static final byte[] NPY_VERSION_1 = {(byte) 0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0};

  private final byte[] npy;

  private Weights(ByteBuffer npy) {
    this.npy = npy.array();
  }

  public static Weights of(float[][] rows) {
    ByteBuffer npy = begin(Arrays.stream(rows).mapToInt(row -> row.length).toArray(), Float.BYTES);
    Arrays.stream(rows).forEach(npy.asFloatBuffer()::put);
    return new Weights(npy);
  }

  public static Weights of(double[][] rows) {
    ByteBuffer npy = begin(Arrays.stream(rows).mapToInt(row -> row.length).toArray(), Double.BYTES);
    Arrays.stream(rows).forEach(npy.asDoubleBuffer()::put);
    return new Weights(npy);
  }

  /** The matrix as the contents of a .npy file. */
  byte[] npy() {
    return npy;
  }

  private static ByteBuffer begin(int[] lengths, int valueBytes) {
    if (lengths.length == 0 || lengths[0] == 0) {
      throw GpuException.usage("The weights are empty. Give a row for each value of a vector.");
    }
    for (int row = 1; row < lengths.length; row++) {
      if (lengths[row] != lengths[0]) {
        throw GpuException.usage(
            String.format(
                "Row %d of the weights has %d values, but row 0 has %d. Make them equally long.",
                row, lengths[row], lengths[0]));
      }
    }
    byte[] header =
        String.format(
                Locale.ROOT,
                "{'descr': '<f%d', 'fortran_order': False, 'shape': (%d, %d)}\n",
                valueBytes,
                lengths.length,
                lengths[0])
            .getBytes(StandardCharsets.US_ASCII);
    long values = (long) valueBytes * lengths.length * lengths[0];
    return ByteBuffer.allocate(Math.toIntExact(NPY_VERSION_1.length + 2 + header.length + values))
        .order(ByteOrder.LITTLE_ENDIAN)
        .put(NPY_VERSION_1)
        .putShort((short) header.length)
        .put(header);
  }
}

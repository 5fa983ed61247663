package org.flinkgpu.sql.vectors;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.io.IOException;
import java.util.HexFormat;
import org.apache.flink.core.memory.DataInputDeserializer;
import org.apache.flink.core.memory.DataOutputSerializer;
import org.flinkgpu.GpuException;
import org.junit.jupiter.api.Test;

class TotalsTest {
  /** Width 1, two rows, origin 1, sum 2, products 4, and the float 3 pending. */
  private static final String FORMAT_1 =
      "01"
          + "00000001"
          + "0000000000000002"
          + "00000008000000000000f03f"
          + "000000080000000000000040"
          + "000000080000000000001040"
          + "0000000400004040";

  private final Totals.Serializer serializer = new Totals.Serializer();

  @Test
  void savepointsOfFormatOneAreReadAndWrittenUnchanged() throws IOException {
    Totals totals = read(FORMAT_1);
    assertEquals(2, totals.count);
    assertArrayEquals(new double[] {2}, Moments.matrixRow(totals, 0, true));
    assertEquals(3f, totals.pending.getFloat(0));
    assertEquals(FORMAT_1, write(totals));
  }

  @Test
  void anUnknownFormatIsRefused() {
    assertThrows(GpuException.class, () -> read("02" + FORMAT_1.substring(2)));
  }

  @Test
  void aCopySharesNothing() throws IOException {
    Totals original = read(FORMAT_1);
    Totals copy = serializer.copy(original);
    Moments.addRow(original, 1, new double[] {9});
    original.pending.clear().putFloat(7);
    assertEquals(FORMAT_1, write(copy));
  }

  @Test
  void aPartialAggregateOfNoRowsStillCarriesAnUpdate() {
    Totals totals = around(100, 200);
    Moments.addRow(totals, 1, new double[] {0, 0});
    Moments.addRow(totals, 1, new double[] {9, 9});
    Totals update = around(-5, 3);
    Moments.addRow(update, -1, new double[] {9, 9});
    Moments.addRow(update, 1, new double[] {2, -4});

    Moments.add(totals, update);

    assertArrayEquals(new double[] {2, -4}, Moments.matrixRow(totals, 0, true), 1e-9);
    assertArrayEquals(new double[] {-4, 8}, Moments.matrixRow(totals, 1, true), 1e-9);
  }

  private static Totals around(double... origin) {
    Totals totals = new Totals();
    totals.width = origin.length;
    totals.origin = origin;
    return totals;
  }

  private Totals read(String hex) throws IOException {
    return serializer.deserialize(new DataInputDeserializer(HexFormat.of().parseHex(hex)));
  }

  private String write(Totals totals) throws IOException {
    DataOutputSerializer output = new DataOutputSerializer(64);
    serializer.serialize(totals, output);
    return HexFormat.of().formatHex(output.getCopyOfBuffer());
  }
}

package org.flinkgpu.arrow;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.math.BigDecimal;
import java.time.LocalDateTime;
import java.util.Arrays;
import java.util.stream.IntStream;
import org.apache.flink.core.memory.MemorySegment;
import org.apache.flink.core.memory.MemorySegmentFactory;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.data.DecimalData;
import org.apache.flink.table.data.GenericArrayData;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.StringData;
import org.apache.flink.table.data.TimestampData;
import org.apache.flink.table.data.binary.BinaryArrayData;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.utils.LogicalTypeParser;
import org.flinkgpu.GpuException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class BatchRoundTripTest {
  private static final float[] VECTOR = {1.5f, Float.NaN, -3, 4, 5, 6, 7};

  private static BatchReader roundTrip(String columns, int slotBytes, GenericRowData... rows) {
    RowType type =
        (RowType) LogicalTypeParser.parse("ROW<" + columns + ">", RowType.class.getClassLoader());
    BatchWriter writer = new BatchWriter(type, IntStream.range(0, type.getFieldCount()).toArray());
    MemorySegment slot = MemorySegmentFactory.allocateUnpooledOffHeapMemory(slotBytes);
    // Twice, since a writer is reused and must forget its last batch.
    for (int batch = 0; batch < 2; batch++) {
      writer.begin(slot);
      Arrays.stream(rows).forEach(writer::append);
    }
    MemorySegment target =
        writer.bytes() > slotBytes
            ? MemorySegmentFactory.wrap(new byte[(int) writer.bytes()])
            : slot;
    return new BatchReader(type, writer.finish(target), target);
  }

  private static BinaryArrayData acrossSegments(float[] values) {
    BinaryArrayData whole = BinaryArrayData.fromPrimitiveArray(values);
    byte[] bytes = new byte[64];
    whole.getSegments()[0].get(0, bytes, 8, whole.getSizeInBytes());
    MemorySegment[] segments = new MemorySegment[4];
    Arrays.setAll(
        segments, i -> MemorySegmentFactory.wrap(Arrays.copyOfRange(bytes, 16 * i, 16 * i + 16)));
    BinaryArrayData split = new BinaryArrayData();
    split.pointTo(segments, 8, whole.getSizeInBytes());
    return split;
  }

  @ParameterizedTest
  @ValueSource(ints = {32, 4096})
  void everyFormOfAVectorSurvivesInASlotOfAnySize(int slotBytes) {
    Float[] boxed = IntStream.range(0, 7).mapToObj(i -> VECTOR[i]).toArray(Float[]::new);
    BatchReader batch =
        roundTrip(
            "v ARRAY<FLOAT>",
            slotBytes,
            GenericRowData.of(BinaryArrayData.fromPrimitiveArray(VECTOR)),
            GenericRowData.of(acrossSegments(VECTOR)),
            GenericRowData.of(new GenericArrayData(VECTOR)),
            GenericRowData.of(new GenericArrayData(boxed)),
            new GenericRowData(1));
    for (int row = 0; row < 4; row++) {
      assertArrayEquals(VECTOR, ((ArrayData) batch.get(row, 0)).toFloatArray());
    }
    assertNull(batch.get(4, 0));
  }

  @Test
  void aVectorHasTheBytesThatFlinkGivesIt() {
    BinaryArrayData original = BinaryArrayData.fromPrimitiveArray(VECTOR);
    assertEquals(
        original, roundTrip("v ARRAY<FLOAT>", 1024, GenericRowData.of(original)).get(0, 0));
  }

  @Test
  void scalarsSurviveAroundNulls() {
    GenericRowData values =
        GenericRowData.of(
            true,
            -7L,
            StringData.fromString("Zürich"),
            DecimalData.fromBigDecimal(new BigDecimal("-12345678901234567890123.45"), 30, 2),
            TimestampData.fromEpochMillis(-1, 999_999));
    GenericRowData[] rows = new GenericRowData[20];
    Arrays.setAll(rows, row -> row == 9 || row == 19 ? new GenericRowData(5) : values);
    BatchReader batch =
        roundTrip("a BOOLEAN, b BIGINT, c STRING, d DECIMAL(30, 2), e TIMESTAMP(9)", 4096, rows);
    assertArrayEquals(rows, IntStream.range(0, batch.rows()).mapToObj(batch::row).toArray());
  }

  @Test
  void aTimestampBeyondArrowsRangeNamesItsColumn() {
    GenericRowData far =
        GenericRowData.of(TimestampData.fromLocalDateTime(LocalDateTime.of(9999, 1, 1, 0, 0)));
    GpuException error =
        assertThrows(GpuException.class, () -> roundTrip("due TIMESTAMP(9)", 1024, far));
    assertTrue(error.getMessage().contains("Column 'due' holds 9999-01-01"));
  }
}

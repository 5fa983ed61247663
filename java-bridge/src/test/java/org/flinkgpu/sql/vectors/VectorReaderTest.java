package org.flinkgpu.sql.vectors;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.util.Arrays;
import java.util.List;
import org.apache.flink.core.memory.MemorySegment;
import org.apache.flink.core.memory.MemorySegmentFactory;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.data.GenericArrayData;
import org.apache.flink.table.data.binary.BinaryArrayData;
import org.apache.flink.table.types.logical.FloatType;
import org.junit.jupiter.api.Test;

class VectorReaderTest {
  @Test
  void everyFormOfAnArrayGivesTheSameValues() {
    float[] values = {1, -2, 3.5f, 4, 5, 6};
    byte[] bytes = BinaryArrayData.fromPrimitiveArray(values).getSegments()[0].getArray();
    MemorySegment offHeap = MemorySegmentFactory.allocateUnpooledOffHeapMemory(64);
    offHeap.put(24, bytes);
    MemorySegment firstHalf = MemorySegmentFactory.wrap(Arrays.copyOf(bytes, 16));
    MemorySegment secondHalf = MemorySegmentFactory.wrap(Arrays.copyOfRange(bytes, 16, 32));
    VectorReader reader = new VectorReader("VEC_NORM", new FloatType());

    for (ArrayData array :
        List.of(
            new GenericArrayData(values),
            new GenericArrayData(new Float[] {1f, -2f, 3.5f, 4f, 5f, 6f}),
            binary(24, bytes.length, offHeap),
            binary(0, bytes.length, firstHalf, secondHalf))) {
      assertArrayEquals(new double[] {7}, reader.read(new GenericArrayData(new float[] {7})));
      assertArrayEquals(new double[] {1, -2, 3.5, 4, 5, 6}, reader.read(array));
    }
  }

  private static ArrayData binary(int offset, int size, MemorySegment... segments) {
    BinaryArrayData array = new BinaryArrayData();
    array.pointTo(segments, offset, size);
    return array;
  }
}

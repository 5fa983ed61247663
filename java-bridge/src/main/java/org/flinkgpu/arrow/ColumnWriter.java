package org.flinkgpu.arrow;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.math.BigInteger;
import java.util.ArrayList;
import java.util.List;
import java.util.function.BiConsumer;
import java.util.function.Function;
import org.apache.flink.api.common.typeutils.TypeSerializer;
import org.apache.flink.core.memory.DataOutputSerializer;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.data.DecimalData;
import org.apache.flink.table.data.MapData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.StringData;
import org.apache.flink.table.data.TimestampData;
import org.apache.flink.table.data.binary.BinaryArrayData;
import org.apache.flink.table.runtime.typeutils.InternalSerializers;
import org.apache.flink.table.types.logical.ArrayType;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.LogicalTypeRoot;
import org.apache.flink.table.types.logical.MapType;
import org.flinkgpu.GpuException;

/** Appends the values of one column, in Flink's internal form, to Arrow buffers. */
abstract class ColumnWriter {
  final Buffer validity = new Buffer();
  final List<Buffer> buffers = new ArrayList<>(List.of(validity));
  final List<ColumnWriter> children = new ArrayList<>();
  int length;
  int nulls;

  static ColumnWriter of(LogicalType type, String column) {
    if (Layouts.primitiveWidth(type) > 0) {
      return new Primitives(type);
    }
    return switch (type.getTypeRoot()) {
      case NULL -> new Struct(List.of(), column);
      case BOOLEAN -> new Booleans();
      case CHAR, VARCHAR -> new Bytes(value -> ((StringData) value).toBytes());
      case BINARY, VARBINARY -> new Bytes(value -> (byte[]) value);
      case DECIMAL -> new Fixed(16, ColumnWriter::appendDecimal);
      case TIMESTAMP_WITHOUT_TIME_ZONE, TIMESTAMP_WITH_LOCAL_TIME_ZONE -> timestamps(type, column);
      case INTERVAL_YEAR_MONTH ->
          new Fixed(
              16,
              (buffer, months) -> {
                buffer.appendInt((Integer) months);
                buffer.appendInt(0);
                buffer.appendLong(0);
              });
      case ARRAY -> new Lists(((ArrayType) type).getElementType(), column);
      case MAP, MULTISET -> new Maps(Layouts.asMap(type), column);
      case ROW, STRUCTURED_TYPE -> new Struct(type.getChildren(), column);
      default -> serialized(type);
    };
  }

  abstract void appendValue(Object value);

  /** Fills the place of a NULL. */
  abstract void appendPlaceholder();

  final void append(Object value) {
    if (value == null) {
      appendPlaceholder();
    } else {
      appendValue(value);
    }
    mark(value != null);
  }

  /** Appends a field of a row. Primitive columns override this to avoid boxing. */
  void appendField(RowData row, int position, RowData.FieldGetter getter) {
    append(getter.getFieldOrNull(row));
  }

  /** The buffer of this column's vector values, or null where it holds no vectors. */
  Buffer vectorValues() {
    return null;
  }

  void reset() {
    length = 0;
    nulls = 0;
    buffers.forEach(buffer -> buffer.reset(null));
    children.forEach(ColumnWriter::reset);
  }

  /** Counts one value. The bitmap is only made when the first NULL arrives. */
  final void mark(boolean valid) {
    if (!valid && nulls++ == 0) {
      for (int index = 0; index < length; index++) {
        validity.appendBit(index, true);
      }
    }
    if (nulls > 0) {
      validity.appendBit(length, valid);
    }
    length++;
  }

  final Buffer addBuffer() {
    Buffer buffer = new Buffer();
    buffers.add(buffer);
    return buffer;
  }

  private static void appendDecimal(Buffer buffer, Object value) {
    BigInteger unscaled = ((DecimalData) value).toBigDecimal().unscaledValue();
    buffer.appendLong(unscaled.longValue());
    buffer.appendLong(unscaled.shiftRight(64).longValue());
  }

  private static ColumnWriter timestamps(LogicalType type, String column) {
    int ticksPerMilli = Layouts.ticksPerMilli(type);
    return new Fixed(
        8,
        (buffer, value) -> {
          TimestampData time = (TimestampData) value;
          int fraction = time.getNanoOfMillisecond() / (Layouts.NANOS_PER_MILLI / ticksPerMilli);
          try {
            long whole = Math.multiplyExact(time.getMillisecond(), ticksPerMilli);
            buffer.appendLong(Math.addExact(whole, fraction));
          } catch (ArithmeticException overflow) {
            throw GpuException.data(
                String.format(
                    "Column '%s' holds %s, outside the years 1678 to 2261 that Arrow's nanosecond"
                        + " timestamps cover. Cast it to TIMESTAMP(6).",
                    column, time));
          }
        });
  }

  /** Types that Arrow cannot hold (RAW, VARIANT, BITMAP) travel as their serialized bytes. */
  private static ColumnWriter serialized(LogicalType type) {
    TypeSerializer<Object> serializer = InternalSerializers.create(type);
    DataOutputSerializer output = new DataOutputSerializer(64);
    return new Bytes(
        value -> {
          try {
            output.clear();
            serializer.serialize(value, output);
            return output.getCopyOfBuffer();
          } catch (IOException failure) {
            throw new UncheckedIOException(failure);
          }
        });
  }

  private static class Fixed extends ColumnWriter {
    final Buffer values = addBuffer();
    final int width;
    private final byte[] zeros;
    private final BiConsumer<Buffer, Object> encode;

    Fixed(int width, BiConsumer<Buffer, Object> encode) {
      this.width = width;
      this.zeros = new byte[width];
      this.encode = encode;
    }

    @Override
    void appendValue(Object value) {
      encode.accept(values, value);
    }

    @Override
    void appendPlaceholder() {
      values.appendBytes(zeros);
    }
  }

  private static final class Primitives extends Fixed {
    private final LogicalTypeRoot root;

    Primitives(LogicalType type) {
      super(Layouts.primitiveWidth(type), Primitives::appendBoxed);
      root = type.getTypeRoot();
    }

    private static void appendBoxed(Buffer buffer, Object value) {
      if (value instanceof Float number) {
        buffer.appendInt(Float.floatToRawIntBits(number));
      } else if (value instanceof Double number) {
        buffer.appendLong(Double.doubleToRawLongBits(number));
      } else if (value instanceof Long number) {
        buffer.appendLong(number);
      } else if (value instanceof Integer number) {
        buffer.appendInt(number);
      } else if (value instanceof Short number) {
        buffer.appendShort(number);
      } else {
        buffer.appendByte((Byte) value);
      }
    }

    @Override
    void appendField(RowData row, int position, RowData.FieldGetter getter) {
      if (row.isNullAt(position)) {
        append(null);
        return;
      }
      switch (root) {
        case FLOAT -> values.appendInt(Float.floatToRawIntBits(row.getFloat(position)));
        case DOUBLE -> values.appendLong(Double.doubleToRawLongBits(row.getDouble(position)));
        case BIGINT, INTERVAL_DAY_TIME -> values.appendLong(row.getLong(position));
        case SMALLINT -> values.appendShort(row.getShort(position));
        case TINYINT -> values.appendByte(row.getByte(position));
        default -> values.appendInt(row.getInt(position));
      }
      mark(true);
    }

    /** Appends a whole array in one copy, or returns false where it has no such form. */
    boolean appendAll(ArrayData array) {
      if (nulls > 0) {
        return false;
      }
      int count = array.size();
      if (array instanceof BinaryArrayData binary && !binary.anyNull()) {
        int start = binary.getOffset() + BinaryArrayData.calculateHeaderInBytes(count);
        values.appendRun(binary.getSegments(), start, (long) count * width);
      } else if (!PrimitiveArrays.append(array, root, values)) {
        return false;
      }
      length += count;
      return true;
    }
  }

  private static final class Booleans extends ColumnWriter {
    private final Buffer values = addBuffer();

    @Override
    void appendValue(Object value) {
      values.appendBit(length, (Boolean) value);
    }

    @Override
    void appendPlaceholder() {
      values.appendBit(length, false);
    }
  }

  /** A column whose rows are delimited by offsets into something longer. */
  private abstract static class Delimited extends ColumnWriter {
    private final Buffer offsets = addBuffer();

    abstract void appendContents(Object value);

    abstract int end();

    @Override
    final void appendValue(Object value) {
      appendContents(value);
      offsets.appendInt(end());
    }

    @Override
    final void appendPlaceholder() {
      offsets.appendInt(end());
    }

    @Override
    final void reset() {
      super.reset();
      offsets.appendInt(0);
    }
  }

  private static final class Bytes extends Delimited {
    private final Buffer values = addBuffer();
    private final Function<Object, byte[]> encode;

    Bytes(Function<Object, byte[]> encode) {
      this.encode = encode;
    }

    @Override
    void appendContents(Object value) {
      values.appendBytes(encode.apply(value));
    }

    @Override
    int end() {
      return values.size;
    }
  }

  private static final class Lists extends Delimited {
    private final ColumnWriter elements;
    private final ArrayData.ElementGetter getter;

    Lists(LogicalType elementType, String column) {
      elements = of(elementType, column);
      getter = ArrayData.createElementGetter(elementType.copy(true));
      children.add(elements);
    }

    @Override
    void appendContents(Object value) {
      ArrayData array = (ArrayData) value;
      if (elements instanceof Primitives primitives && primitives.appendAll(array)) {
        return;
      }
      for (int index = 0; index < array.size(); index++) {
        elements.append(getter.getElementOrNull(array, index));
      }
    }

    @Override
    int end() {
      return elements.length;
    }

    @Override
    Buffer vectorValues() {
      return elements instanceof Primitives primitives ? primitives.values : null;
    }
  }

  private static final class Maps extends Delimited {
    private final Struct entries;
    private final ArrayData.ElementGetter keyGetter;
    private final ArrayData.ElementGetter valueGetter;
    private final String column;

    Maps(MapType type, String column) {
      this.column = column;
      entries = new Struct(type.getChildren(), column);
      keyGetter = ArrayData.createElementGetter(type.getKeyType().copy(true));
      valueGetter = ArrayData.createElementGetter(type.getValueType().copy(true));
      children.add(entries);
    }

    @Override
    void appendContents(Object value) {
      ArrayData keys = ((MapData) value).keyArray();
      ArrayData values = ((MapData) value).valueArray();
      for (int index = 0; index < keys.size(); index++) {
        if (keys.isNullAt(index)) {
          throw GpuException.data(
              String.format(
                  "Column '%s' holds a map with a NULL key, which Arrow cannot hold. Replace the"
                      + " key, or pass MAP_ENTRIES(%s).",
                  column, column));
        }
        entries.children.get(0).append(keyGetter.getElementOrNull(keys, index));
        entries.children.get(1).append(valueGetter.getElementOrNull(values, index));
        entries.mark(true);
      }
    }

    @Override
    int end() {
      return entries.length;
    }
  }

  private static final class Struct extends ColumnWriter {
    private final List<RowData.FieldGetter> getters = new ArrayList<>();

    Struct(List<LogicalType> fields, String column) {
      for (LogicalType field : fields) {
        getters.add(RowData.createFieldGetter(field.copy(true), getters.size()));
        children.add(of(field, column));
      }
    }

    @Override
    void appendValue(Object value) {
      for (int field = 0; field < getters.size(); field++) {
        children.get(field).appendField((RowData) value, field, getters.get(field));
      }
    }

    @Override
    void appendPlaceholder() {
      children.forEach(child -> child.append(null));
    }
  }
}

package org.flinkgpu.arrow;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import org.apache.flink.core.memory.MemorySegment;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.RowType;

/**
 * Packs chosen fields of rows into one batch in Arrow's layout.
 *
 * <p>The values of the first vector column go straight into the slot. The other buffers, whose
 * sizes are unknown until the batch ends, gather on the heap and are laid behind them.
 */
public final class BatchWriter {
  private static final int ALIGNMENT = 64;

  private final int[] positions;
  private final RowData.FieldGetter[] getters;
  private final ColumnWriter[] columns;
  private final List<ColumnWriter> nodes = new ArrayList<>();
  private final Buffer[] buffers;
  private final Buffer vectors;
  private int rows;

  public BatchWriter(RowType type, int[] positions) {
    this.positions = positions.clone();
    getters = new RowData.FieldGetter[positions.length];
    columns = new ColumnWriter[positions.length];
    for (int column = 0; column < positions.length; column++) {
      LogicalType field = type.getTypeAt(positions[column]);
      getters[column] = RowData.createFieldGetter(field.copy(true), positions[column]);
      columns[column] = ColumnWriter.of(field, type.getFieldNames().get(positions[column]));
      collect(columns[column]);
    }
    buffers = nodes.stream().flatMap(node -> node.buffers.stream()).toArray(Buffer[]::new);
    vectors =
        Arrays.stream(columns)
            .map(ColumnWriter::vectorValues)
            .filter(Objects::nonNull)
            .findFirst()
            .orElseGet(Buffer::new);
  }

  /** Starts a batch that is meant for {@code slot}. */
  public void begin(MemorySegment slot) {
    rows = 0;
    for (ColumnWriter column : columns) {
      column.reset();
    }
    vectors.reset(slot);
  }

  public void append(RowData row) {
    for (int column = 0; column < columns.length; column++) {
      columns[column].appendField(row, positions[column], getters[column]);
    }
    rows++;
  }

  public int rows() {
    return rows;
  }

  /** The room that {@link #finish} needs. */
  public long bytes() {
    long total = 0;
    for (Buffer buffer : buffers) {
      total += aligned(buffer.size);
    }
    return total;
  }

  /** Completes the batch in {@code target}: the slot, or other memory where that is too small. */
  public BatchLayout finish(MemorySegment target) {
    int[] places = new int[2 * buffers.length];
    int end = aligned(vectors.size);
    for (int index = 0; index < buffers.length; index++) {
      Buffer buffer = buffers[index];
      int offset = buffer == vectors ? 0 : end;
      if (buffer.segment != target) {
        buffer.segment.copyTo(0, target, offset, buffer.size);
      }
      if (buffer != vectors) {
        end += aligned(buffer.size);
      }
      places[2 * index] = offset;
      places[2 * index + 1] = buffer.size;
    }
    int[] counts = new int[2 * nodes.size()];
    for (int index = 0; index < nodes.size(); index++) {
      counts[2 * index] = nodes.get(index).length;
      counts[2 * index + 1] = nodes.get(index).nulls;
    }
    return new BatchLayout(rows, counts, places);
  }

  private void collect(ColumnWriter node) {
    nodes.add(node);
    node.children.forEach(this::collect);
  }

  private static int aligned(int size) {
    return (size + ALIGNMENT - 1) & -ALIGNMENT;
  }
}

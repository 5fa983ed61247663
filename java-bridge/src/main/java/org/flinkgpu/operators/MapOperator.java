package org.flinkgpu.operators;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.List;
import org.apache.flink.api.common.typeutils.TypeSerializer;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.binary.BinarySection;
import org.apache.flink.table.data.binary.BinaryStringData;
import org.apache.flink.table.runtime.typeutils.InternalSerializers;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.LogicalTypeRoot;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.arrow.BatchReader;
import org.flinkgpu.session.SessionSpec;

/** Gives one result for each row. Columns that the worker does not produce wait here for it. */
final class MapOperator extends FeedOperator {
  private static final long serialVersionUID = 1L;

  /** Waiting columns may be this many times larger than a batch before it leaves early. */
  private static final int HELD_BATCHES = 2;

  private record Held(int position, RowData.FieldGetter getter, TypeSerializer<Object> copier) {}

  private final RowType resultType;
  private transient Held[] held;
  private transient int[] receivedPositions;

  /** A queue for each batch: storing into a long-lived one costs the collector's write barrier. */
  private transient ArrayDeque<ArrayDeque<StreamRecord<RowData>>> waiting;

  private transient long heldBytes;

  MapOperator(SessionSpec spec, RowType inputType, RowType resultType, boolean boundsDelay) {
    super(spec, inputType, boundsDelay);
    this.resultType = resultType;
  }

  @Override
  public void open() throws Exception {
    List<String> received = spec.receivedType().getFieldNames();
    receivedPositions = received.stream().mapToInt(resultType::getFieldIndex).toArray();
    List<Held> columns = new ArrayList<>();
    for (String name : resultType.getFieldNames()) {
      if (!received.contains(name)) {
        int source = inputType.getFieldIndex(name);
        LogicalType type = inputType.getTypeAt(source);
        columns.add(
            new Held(
                resultType.getFieldIndex(name),
                type.is(LogicalTypeRoot.NULL)
                    ? row -> null
                    : RowData.createFieldGetter(type.copy(true), source),
                InternalSerializers.create(type)));
      }
    }
    held = columns.toArray(Held[]::new);
    waiting = new ArrayDeque<>();
    super.open();
  }

  @Override
  public void processElement(StreamRecord<RowData> element) throws Exception {
    if (!session.isFilling()) {
      heldBytes = 0;
      waiting.add(new ArrayDeque<>());
    }
    GenericRowData result = new GenericRowData(held.length + receivedPositions.length);
    for (Held column : held) {
      Object value = column.getter().getFieldOrNull(element.getValue());
      if (value != null) {
        // Upstream may reuse the row and everything in it.
        value = column.copier().copy(value);
        heldBytes += approximateBytes(value);
        result.setField(column.position(), value);
      }
    }
    waiting.getLast().add(element.copy(result));
    super.processElement(element);
    if (heldBytes >= (long) HELD_BATCHES * session.batchBytes()) {
      session.sendBatch();
    }
  }

  @Override
  void emit(BatchReader batch) {
    // The worker answers each batch by itself, in one or more parts.
    ArrayDeque<StreamRecord<RowData>> rows = waiting.getFirst();
    for (int row = 0; row < batch.rows(); row++) {
      StreamRecord<RowData> next = rows.remove();
      GenericRowData result = (GenericRowData) next.getValue();
      for (int column = 0; column < receivedPositions.length; column++) {
        result.setField(receivedPositions[column], batch.get(row, column));
      }
      output.collect(next);
    }
    if (rows.isEmpty()) {
      waiting.removeFirst();
    }
  }

  @Override
  public void endInput() throws Exception {
    super.endInput();
    if (!waiting.isEmpty()) {
      throw new IllegalStateException(waiting.size() + " batches got no result from the worker.");
    }
  }

  private static int approximateBytes(Object value) {
    if (value instanceof Number) {
      return 16;
    } else if (value instanceof byte[] bytes) {
      return bytes.length;
    } else if (value instanceof BinarySection section) {
      return section.getSizeInBytes();
    } else if (value instanceof BinaryStringData text) {
      return text.getSizeInBytes();
    } else if (value instanceof ArrayData array) {
      return 16 * array.size();
    }
    return 256;
  }
}

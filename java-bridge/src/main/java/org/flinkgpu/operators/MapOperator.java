package org.flinkgpu.operators;

import java.util.ArrayList;
import java.util.List;
import org.apache.flink.api.common.typeutils.TypeSerializer;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.runtime.typeutils.InternalSerializers;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.LogicalTypeRoot;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.arrow.BatchReader;
import org.flinkgpu.session.SessionSpec;

/** Gives one result for each row. Columns that the worker does not produce wait here for it. */
final class MapOperator extends FeedOperator {
  private static final long serialVersionUID = 1L;

  private record Held(int position, RowData.FieldGetter getter, TypeSerializer<Object> copier) {}

  private final RowType resultType;
  private transient Held[] held;
  private transient int[] receivedPositions;

  private transient WaitingRows<StreamRecord<RowData>> waiting;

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
    waiting = new WaitingRows<>();
    super.open();
  }

  @Override
  public void processElement(StreamRecord<RowData> element) throws Exception {
    GenericRowData result =
        new GenericRowData(element.getValue().getRowKind(), held.length + receivedPositions.length);
    long heldBytes = 0;
    for (Held column : held) {
      Object value = column.getter().getFieldOrNull(element.getValue());
      if (value != null) {
        // Upstream may reuse the row and everything in it.
        value = column.copier().copy(value);
        heldBytes += WaitingRows.approximateBytes(value);
        result.setField(column.position(), value);
      }
    }
    waiting.add(element.copy(result), heldBytes, element.getValue(), session, feed);
  }

  @Override
  void emit(BatchReader batch) {
    for (int row = 0; row < batch.rows(); row++) {
      StreamRecord<RowData> next = waiting.remove();
      GenericRowData result = (GenericRowData) next.getValue();
      for (int column = 0; column < receivedPositions.length; column++) {
        result.setField(receivedPositions[column], batch.get(row, column));
      }
      output.collect(next);
    }
  }

  @Override
  public void endInput() throws Exception {
    super.endInput();
    waiting.requireEmpty();
  }
}

package org.flinkgpu.operators;

import java.util.stream.IntStream;
import org.apache.flink.streaming.api.operators.AbstractStreamOperator;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.conversion.DataStructureConverter;
import org.apache.flink.table.data.conversion.DataStructureConverters;
import org.apache.flink.table.data.utils.ProjectedRowData;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.types.Row;

/** Turns rows into a DataStream's records. One column, if any, becomes their timestamp. */
public final class RowsToRecords extends AbstractStreamOperator<Row>
    implements OneInputStreamOperator<RowData, Row> {
  private static final long serialVersionUID = 1L;

  private final DataStructureConverter<Object, Object> converter;
  private final int timestamp;
  private final int[] positions;
  private transient ProjectedRowData fields;

  /** {@code timestamp} is that column's position, or -1. */
  public RowsToRecords(RowType rowType, int timestamp, DataType recordType) {
    this.timestamp = timestamp;
    converter = DataStructureConverters.getConverter(recordType);
    positions = IntStream.range(0, rowType.getFieldCount()).filter(i -> i != timestamp).toArray();
  }

  @Override
  public void open() throws Exception {
    super.open();
    converter.open(getUserCodeClassloader());
    fields = ProjectedRowData.from(positions);
  }

  @Override
  public void processElement(StreamRecord<RowData> element) {
    RowData row = element.getValue();
    Row record = (Row) converter.toExternal(fields.replaceRow(row));
    output.collect(
        timestamp < 0 || row.isNullAt(timestamp)
            ? new StreamRecord<>(record)
            : new StreamRecord<>(record, row.getLong(timestamp)));
  }
}

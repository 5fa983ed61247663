package org.flinkgpu.operators;

import org.apache.flink.streaming.api.operators.AbstractStreamOperator;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.conversion.DataStructureConverter;
import org.apache.flink.table.data.conversion.DataStructureConverters;
import org.apache.flink.table.data.utils.JoinedRowData;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.utils.LogicalTypeChecks;

/** Turns a DataStream's records into rows, each with its timestamp as a last column. */
public final class RecordsToRows extends AbstractStreamOperator<RowData>
    implements OneInputStreamOperator<Object, RowData> {
  private static final long serialVersionUID = 1L;

  private final DataStructureConverter<Object, Object> converter;
  private final boolean hasFields;

  public RecordsToRows(DataType recordType) {
    converter = DataStructureConverters.getConverter(recordType);
    hasFields = LogicalTypeChecks.isCompositeType(recordType.getLogicalType());
  }

  @Override
  public void open() throws Exception {
    super.open();
    converter.open(getUserCodeClassloader());
  }

  @Override
  public void processElement(StreamRecord<Object> record) {
    Object value = converter.toInternalOrNull(record.getValue());
    RowData fields = hasFields ? (RowData) value : GenericRowData.of(value);
    RowData time = GenericRowData.of(record.hasTimestamp() ? (Object) record.getTimestamp() : null);
    output.collect(record.replace(new JoinedRowData(fields.getRowKind(), fields, time)));
  }
}

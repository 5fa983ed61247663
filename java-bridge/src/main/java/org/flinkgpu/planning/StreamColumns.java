package org.flinkgpu.planning;

import java.util.ArrayList;
import java.util.List;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.common.typeutils.CompositeType;
import org.apache.flink.api.dag.Transformation;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.datastream.SingleOutputStreamOperator;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.api.transformations.PartitionTransformation;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.catalog.DataTypeFactory;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.runtime.typeutils.ExternalTypeInfo;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.BigIntType;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.utils.LogicalTypeChecks;
import org.apache.flink.table.types.utils.TypeInfoDataTypeConverter;
import org.apache.flink.types.Row;
import org.flinkgpu.operators.RecordsToRows;
import org.flinkgpu.operators.RowsToRecords;
import org.flinkgpu.operators.Sessions;

/** A DataStream's records as columns, and back. A record that has no fields is the column f0. */
public final class StreamColumns {
  /** Carries each record's timestamp, so that a worker repeats it as it does any column. */
  public static final String TIMESTAMP = "$timestamp";

  private final DataStream<Object> records;
  private final DataType recordType;
  private final RowType rowType;

  StreamColumns(DataStream<Object> records, DataTypeFactory types) {
    this.records = records;
    recordType = TypeInfoDataTypeConverter.toDataType(types, records.getType());
    LogicalType logical = recordType.getLogicalType();
    List<RowType.RowField> fields = new ArrayList<>();
    if (LogicalTypeChecks.isCompositeType(logical)) {
      List<String> names = LogicalTypeChecks.getFieldNames(logical);
      for (int field = 0; field < names.size(); field++) {
        fields.add(new RowType.RowField(names.get(field), logical.getChildren().get(field)));
      }
    } else {
      fields.add(new RowType.RowField("f0", logical));
    }
    fields.add(new RowType.RowField(TIMESTAMP, new BigIntType()));
    rowType = new RowType(false, fields);
  }

  public String columnsJson() {
    return TableBridge.columnsJson(rowType);
  }

  public DataStream<RowData> rows() {
    return chain(records, "Columns", InternalTypeInfo.of(rowType), new RecordsToRows(recordType));
  }

  /** A stream of {@link Row}. The {@code unchanged} columns keep the types that they came in. */
  public DataStream<Row> records(DataStream<RowData> rows, List<String> unchanged) {
    RowType type = Sessions.rowType(rows);
    List<String> names = new ArrayList<>(type.getFieldNames());
    names.remove(TIMESTAMP);
    DataTypes.Field[] fields = new DataTypes.Field[names.size()];
    TypeInformation<?>[] described = new TypeInformation<?>[names.size()];
    for (int field = 0; field < fields.length; field++) {
      String name = names.get(field);
      if (unchanged.contains(name) && records.getType() instanceof CompositeType<?> original) {
        int position = original.getFieldIndex(name);
        fields[field] = DataTypes.FIELD(name, recordType.getChildren().get(position));
        described[field] = original.getTypeAt(position);
      } else {
        LogicalType logical = type.getTypeAt(type.getFieldIndex(name));
        fields[field] = DataTypes.FIELD(name, DataTypes.of(logical));
        described[field] = describe(logical);
      }
    }
    return chain(
        rows,
        "Records",
        Types.ROW_NAMED(names.toArray(String[]::new), described),
        new RowsToRecords(type, type.getFieldIndex(TIMESTAMP), DataTypes.ROW(fields)));
  }

  /** The steps from the original stream to {@code result}, last first. */
  public List<Transformation<?>> steps(DataStream<Row> result) {
    List<Transformation<?>> steps = new ArrayList<>();
    Transformation<?> step = result.getTransformation();
    for (; step != records.getTransformation(); step = step.getInputs().get(0)) {
      steps.add(step);
    }
    return steps;
  }

  /** The type's default class, in terms that PyFlink's operators can read. */
  private static TypeInformation<?> describe(LogicalType type) {
    TypeInformation<?>[] children =
        type.getChildren().stream().map(StreamColumns::describe).toArray(TypeInformation[]::new);
    return switch (type.getTypeRoot()) {
      case BOOLEAN, TINYINT, SMALLINT, INTEGER, BIGINT, FLOAT, DOUBLE, DECIMAL, CHAR, VARCHAR ->
          TypeInformation.of(type.getDefaultConversion());
      case BINARY, VARBINARY -> Types.PRIMITIVE_ARRAY(Types.BYTE);
      case DATE -> Types.LOCAL_DATE;
      case TIME_WITHOUT_TIME_ZONE -> Types.LOCAL_TIME;
      case TIMESTAMP_WITHOUT_TIME_ZONE -> Types.LOCAL_DATE_TIME;
      case TIMESTAMP_WITH_LOCAL_TIME_ZONE -> Types.INSTANT;
      case ARRAY -> Types.OBJECT_ARRAY(children[0]);
      case MAP -> Types.MAP(children[0], children[1]);
      case ROW ->
          Types.ROW_NAMED(((RowType) type).getFieldNames().toArray(String[]::new), children);
      default -> ExternalTypeInfo.of(DataTypes.of(type));
    };
  }

  /** Keeps the input's parallelism, and so its order, unless the user has just partitioned it. */
  private static <I, O> DataStream<O> chain(
      DataStream<I> input,
      String name,
      TypeInformation<O> type,
      OneInputStreamOperator<I, O> step) {
    SingleOutputStreamOperator<O> output = input.transform(name, type, step);
    Transformation<I> upstream = input.getTransformation();
    if (!(upstream instanceof PartitionTransformation)) {
      output
          .getTransformation()
          .setParallelism(upstream.getParallelism(), upstream.isParallelismConfigured());
    }
    return output;
  }
}

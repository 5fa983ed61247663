package org.flinkgpu.sql.cache;

import java.util.List;
import java.util.UUID;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.java.functions.KeySelector;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.datastream.DataStreamSink;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.binary.BinaryRowData;
import org.apache.flink.table.data.utils.ProjectedRowData;
import org.apache.flink.table.runtime.typeutils.InternalSerializers;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;
import org.apache.flink.table.runtime.typeutils.RowDataSerializer;
import org.apache.flink.table.types.logical.BooleanType;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.types.RowKind;
import org.flinkgpu.GpuException;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.planning.TableBridge;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Placement;
import org.flinkgpu.sql.calls.Plans;

/**
 * Writing a stream into a persisted table. {@code storage/targets.py} describes the modes.
 *
 * @param level null keeps the table's
 * @param dropsColumns whether an overwrite may lose stored columns that are not declared
 */
public record TableWrite(
    CachedTable table,
    String mode,
    List<String> key,
    String level,
    boolean dropsColumns,
    Placement placement,
    int parallelism) {

  private static final String REMOVES = "$removes";

  public TableWrite {
    if (level != null) {
      checkLevel(level);
    }
  }

  static void checkLevel(String level) {
    if (!List.of("device", "host", "disk").contains(level)) {
      throw GpuException.usage("Unknown level '" + level + "'. Use 'device', 'host' or 'disk'.");
    }
  }

  TableWrite as(String otherMode) {
    return new TableWrite(table, otherMode, key, level, dropsColumns, placement, parallelism);
  }

  /** Writes all the table's columns, which count by position. With a key, rows may be changes. */
  public DataStreamSink<?> of(DataStream<RowData> rows) {
    return of(rows, table.columns(), table.columns().getFieldNames(), !key.isEmpty());
  }

  /** Writes the columns {@code written} of rows whose columns are {@code given}. */
  DataStreamSink<?> of(
      DataStream<RowData> rows, RowType given, List<String> written, boolean isUpdating) {
    boolean isWhole = mode.equals("overwrite") || mode.equals("replace");
    boolean isIncremental = !isWhole && takesCheckpoints(rows);
    if (isWhole) {
      TableBridge.requireBounded(rows, "Replacing '" + table.name() + "'");
    } else if (!isIncremental && TableBridge.isUnbounded(rows)) {
      throw GpuException.usage(
          String.format(
              "The rows for '%s' never end, so they are committed at checkpoints, but the job takes"
                  + " none. Set execution.checkpointing.interval, such as to '10 s'.",
              table.name()));
    }
    RowType columns = Plans.select(given, written);
    ObjectNode target =
        Json.object()
            .put("salt", UUID.randomUUID().toString())
            .put("name", table.name())
            .put("mode", mode)
            .put("level", level)
            .put("drops_columns", dropsColumns)
            .put("whole", isWhole)
            .put("incremental", isIncremental);
    target.set("key", Json.of(key));
    target.set("declared", Plans.columns(table.columns()));
    List<String> values = written.stream().filter(name -> !name.equals(Scan.ROW_ID)).toList();
    target.set("table", Plans.columns(Plans.select(given, values)));

    RowType sent = isUpdating ? Scan.with(columns, REMOVES, new BooleanType()) : columns;
    ObjectNode blocks = Plans.end("blocks", Plans.RECEIPT).setAll(target);
    blocks.set("takes", Plans.columns(sent));
    ObjectNode commit = Plans.end("commit-table", Plans.NO_COLUMNS).setAll(target);
    commit.set("takes", Plans.columns(Plans.RECEIPT));
    // Rows that only pass through are not worth a CUDA context, unless they are to be cached.
    Placement writers = "disk".equals(level) ? Placement.CPU : placement;
    SessionSpec writer =
        table.session("persist " + table.name(), Plans.ring(sent), blocks, writers);
    SessionSpec committer =
        table.session("commit", Plans.ring(Plans.RECEIPT), commit, Placement.CPU);
    return Sessions.commit(receipts(rows, given, isUpdating, writer), committer)
        .sinkTo(new DiscardingSink<>())
        .name("End")
        .setParallelism(1);
  }

  private DataStream<RowData> receipts(
      DataStream<RowData> rows, RowType given, boolean isUpdating, SessionSpec writer) {
    DataStream<RowData> input = typed(rows, given);
    boolean dealsByKey =
        parallelism != Sessions.SAME_PARALLELISM && !key.isEmpty() && !mode.equals("modify");
    if (dealsByKey) { // The changes of one row must stay in order.
      input = typed(input.keyBy(new KeyHash(given, key), Types.INT), given);
    } else if (parallelism != Sessions.SAME_PARALLELISM) {
      input = input.rebalance();
    }
    RowType marked = Scan.with(given, REMOVES, new BooleanType());
    return Sessions.write(input, writer, isUpdating ? marked : null, parallelism);
  }

  private boolean takesCheckpoints(DataStream<RowData> rows) {
    StreamExecutionEnvironment env = rows.getExecutionEnvironment();
    return !Sessions.isBatch(rows) && env.getCheckpointConfig().isCheckpointingEnabled();
  }

  /** The same rows under other column names, without an operator that would copy them. */
  private static DataStream<RowData> typed(DataStream<RowData> rows, RowType type) {
    return new DataStream<>(rows.getExecutionEnvironment(), rows.getTransformation()) {
      @Override
      public TypeInformation<RowData> getType() {
        return InternalTypeInfo.of(type);
      }
    };
  }

  private static final class KeyHash implements KeySelector<RowData, Integer> {
    private static final long serialVersionUID = 1L;

    private final int[] positions;
    private final RowDataSerializer keys;

    KeyHash(RowType type, List<String> key) {
      positions = key.stream().mapToInt(type::getFieldIndex).toArray();
      keys = InternalSerializers.create(Plans.select(type, key));
    }

    @Override
    public Integer getKey(RowData row) {
      BinaryRowData values = keys.toBinaryRow(ProjectedRowData.from(positions).replaceRow(row));
      values.setRowKind(RowKind.INSERT);
      return values.hashCode();
    }
  }
}

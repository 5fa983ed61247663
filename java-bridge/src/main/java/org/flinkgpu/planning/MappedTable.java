package org.flinkgpu.planning;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.Set;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.table.api.Expressions;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.connector.ProviderContext;
import org.apache.flink.table.connector.source.DataStreamScanProvider;
import org.apache.flink.table.connector.source.DynamicTableSource;
import org.apache.flink.table.connector.source.ScanTableSource;
import org.apache.flink.table.connector.source.abilities.SupportsFilterPushDown;
import org.apache.flink.table.connector.source.abilities.SupportsProjectionPushDown;
import org.apache.flink.table.connector.source.abilities.SupportsSourceWatermark;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.expressions.Expression;
import org.apache.flink.table.expressions.ResolvedExpression;
import org.apache.flink.table.types.DataType;
import org.flinkgpu.Flink22;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Plans;

/**
 * A table after row-wise GPU calls, as a source that Flink pushes filters and projections into. It
 * applies them to its input, and only then has that planned.
 *
 * <p>As a scalar call, Flink could compute the function twice for a row, or before a filter that
 * the user put ahead of it.
 */
final class MappedTable
    implements ScanTableSource,
        SupportsFilterPushDown,
        SupportsProjectionPushDown,
        SupportsSourceWatermark {
  private final TableBridge bridge;
  private final Table input;
  private final boolean isUpdating;
  private final Mapping mapping;
  private final SessionSpec fused;
  private List<String> columns;
  private List<Expression> filters = List.of();

  /** {@code fused}, if not null, reads and maps in the workers, which serves without a filter. */
  MappedTable(
      TableBridge bridge,
      Table input,
      boolean isUpdating,
      Mapping mapping,
      SessionSpec fused,
      List<String> columns) {
    this.bridge = bridge;
    this.input = input;
    this.isUpdating = isUpdating;
    this.mapping = mapping;
    this.fused = fused;
    this.columns = columns;
  }

  @Override
  public ChangelogMode getChangelogMode() {
    return isUpdating ? ChangelogMode.all() : ChangelogMode.insertOnly();
  }

  @Override
  public Result applyFilters(List<ResolvedExpression> offered) {
    Set<String> outputs = mapping.outputs();
    List<ResolvedExpression> accepted = new ArrayList<>();
    List<ResolvedExpression> remaining = new ArrayList<>();
    List<Expression> all = new ArrayList<>(filters);
    for (ResolvedExpression filter : offered) {
      Optional<Expression> pushed = PushedFilters.onInput(filter, outputs);
      pushed.ifPresent(all::add);
      (pushed.isPresent() ? accepted : remaining).add(filter);
    }
    filters = all;
    return Result.of(accepted, remaining);
  }

  @Override
  public boolean supportsNestedProjection() {
    return false;
  }

  @Override
  public void applyProjection(int[][] fields, DataType produced) {
    columns = DataType.getFieldNames(produced);
  }

  /** The input's watermarks pass through the sessions. */
  @Override
  public void applySourceWatermark() {}

  @Override
  public ScanRuntimeProvider getScanRuntimeProvider(ScanContext context) {
    return new DataStreamScanProvider() {
      @Override
      public DataStream<RowData> produceDataStream(
          ProviderContext provider, StreamExecutionEnvironment env) {
        return Flink22.keepingName(
            fused != null && filters.isEmpty()
                ? fusedRows()
                : mapping.apply(MappedTable.this::inputRows, columns));
      }

      @Override
      public boolean isBounded() {
        return !bridge.isStreaming();
      }
    };
  }

  @Override
  public DynamicTableSource copy() {
    MappedTable copy = new MappedTable(bridge, input, isUpdating, mapping, fused, columns);
    copy.filters = filters;
    return copy;
  }

  @Override
  public String asSummaryString() {
    return MappedTableFactory.IDENTIFIER;
  }

  private DataStream<RowData> inputRows(List<String> needed) {
    Table table = input;
    for (Expression filter : filters) {
      table = table.where(filter);
    }
    // Flink would take a column that is named * for all columns.
    if (!needed.contains("*") && needed.size() < table.getResolvedSchema().getColumnCount()) {
      table = table.select(needed.stream().map(Expressions::$).toArray(Expression[]::new));
    }
    return bridge.rowsWhilePlanning(table, getChangelogMode());
  }

  private DataStream<RowData> fusedRows() {
    JsonNode sink = Plans.ring(Plans.select(fused.receivedType(), columns));
    return bridge.read(Plans.edited(fused, plan -> plan.put("planned", true).set("sink", sink)));
  }
}

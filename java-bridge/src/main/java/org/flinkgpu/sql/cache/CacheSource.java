package org.flinkgpu.sql.cache;

import java.util.List;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.table.api.config.ExecutionConfigOptions;
import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.connector.ProviderContext;
import org.apache.flink.table.connector.source.DataStreamScanProvider;
import org.apache.flink.table.connector.source.DynamicTableSource;
import org.apache.flink.table.connector.source.ScanTableSource;
import org.apache.flink.table.connector.source.VectorSearchTableSource;
import org.apache.flink.table.connector.source.abilities.SupportsProjectionPushDown;
import org.apache.flink.table.connector.source.search.AsyncVectorSearchFunctionProvider;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.sql.calls.CallOptions;
import org.flinkgpu.sql.calls.InFlight;
import org.flinkgpu.sql.calls.Placement;

/** Scans or searches a persisted table. */
final class CacheSource
    implements ScanTableSource, VectorSearchTableSource, SupportsProjectionPushDown {
  private final CachedTable table;
  private final String metric;
  private final Placement placement;
  private final int parallelism;
  private RowType selected;

  CacheSource(CachedTable table, String metric, Placement placement, int parallelism) {
    this.table = table;
    this.metric = metric;
    this.placement = placement;
    this.parallelism = parallelism;
    this.selected = table.columns();
  }

  @Override
  public ChangelogMode getChangelogMode() {
    return ChangelogMode.insertOnly();
  }

  @Override
  public ScanRuntimeProvider getScanRuntimeProvider(ScanContext context) {
    return new DataStreamScanProvider() {
      @Override
      public DataStream<RowData> produceDataStream(
          ProviderContext provider, StreamExecutionEnvironment env) {
        return table.read(env, selected, shares(env));
      }

      @Override
      public boolean isBounded() {
        return true;
      }
    };
  }

  /** The planner asks for this just before it reads the limit, and for the function afterwards. */
  @Override
  public VectorSearchRuntimeProvider getSearchRuntimeProvider(VectorSearchContext context) {
    InFlight.VECTOR_SEARCH.raise(table.settings());
    return (AsyncVectorSearchFunctionProvider)
        () -> {
          int inFlight = InFlight.VECTOR_SEARCH.resolve(table.settings(), context.runtimeConfig());
          CallOptions options =
              InFlight.VECTOR_SEARCH.options(table.settings(), context.runtimeConfig());
          InFlight.VECTOR_SEARCH.restore(table.settings());
          List<String> columns = selected.getFieldNames();
          String vector = columns.get(context.getSearchColumns()[0][0]);
          Search search = Search.of(table, vector, columns, metric, placement, options);
          return new GpuSearchFunction(search, inFlight, null);
        };
  }

  @Override
  public boolean supportsNestedProjection() {
    return false;
  }

  @Override
  public void applyProjection(int[][] fields, DataType produced) {
    selected = (RowType) produced.getLogicalType();
  }

  @Override
  public DynamicTableSource copy() {
    CacheSource copy = new CacheSource(table, metric, placement, parallelism);
    copy.selected = selected;
    return copy;
  }

  @Override
  public String asSummaryString() {
    return GpuCacheFactory.IDENTIFIER;
  }

  private int shares(StreamExecutionEnvironment env) {
    int forTables =
        table.settings().get(ExecutionConfigOptions.TABLE_EXEC_RESOURCE_DEFAULT_PARALLELISM);
    return parallelism > 0
        ? parallelism
        : Math.max(1, forTables > 0 ? forTables : env.getParallelism());
  }
}

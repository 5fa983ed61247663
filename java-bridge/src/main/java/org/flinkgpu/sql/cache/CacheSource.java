package org.flinkgpu.sql.cache;

import java.util.Arrays;
import java.util.List;
import java.util.Map;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.ConfigOptions;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.runtime.topology.Result;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.api.config.ExecutionConfigOptions;
import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.connector.ProviderContext;
import org.apache.flink.table.connector.RowLevelModificationScanContext;
import org.apache.flink.table.connector.source.DataStreamScanProvider;
import org.apache.flink.table.connector.source.DynamicTableSource;
import org.apache.flink.table.connector.source.ScanTableSource;
import org.apache.flink.table.connector.source.VectorSearchTableSource;
import org.apache.flink.table.connector.source.abilities.SupportsFilterPushDown;
import org.apache.flink.table.connector.source.abilities.SupportsLimitPushDown;
import org.apache.flink.table.connector.source.abilities.SupportsProjectionPushDown;
import org.apache.flink.table.connector.source.abilities.SupportsReadingMetadata;
import org.apache.flink.table.connector.source.abilities.SupportsRowLevelModificationScan;
import org.apache.flink.table.connector.source.search.AsyncVectorSearchFunctionProvider;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.expressions.ResolvedExpression;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.BigIntType;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.Flink22;
import org.flinkgpu.sql.calls.CallOptions;
import org.flinkgpu.sql.calls.InFlight;
import org.flinkgpu.sql.calls.Placement;

/** Scans or searches a persisted table. */
final class CacheSource
    implements ScanTableSource,
        VectorSearchTableSource,
        SupportsProjectionPushDown,
        SupportsFilterPushDown,
        SupportsLimitPushDown,
        SupportsReadingMetadata,
        SupportsRowLevelModificationScan {
  private static final ConfigOption<String> FILTER =
      ConfigOptions.key("filter").stringType().noDefaultValue();

  private final CachedTable table;
  private final String metric;
  private final Placement placement;
  private final int parallelism;
  private RowType selected;
  private List<JsonNode> filters = List.of();
  private Long limit;
  private boolean givesRowIds;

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
    RowType columns = givesRowIds ? Scan.with(selected, Scan.ROW_ID, new BigIntType()) : selected;
    Scan scan =
        new Scan(columns, filters.isEmpty() ? null : Predicates.joined("and", filters), limit);
    return new DataStreamScanProvider() {
      @Override
      public DataStream<RowData> produceDataStream(
          ProviderContext provider, StreamExecutionEnvironment env) {
        DataStream<RowData> rows = table.read(env, scan, shares(env));
        provider.generateUid("scan").ifPresent(rows.getTransformation()::setUid);
        return Flink22.keepingName(rows);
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
          ReadableConfig call = context.runtimeConfig();
          int inFlight = InFlight.VECTOR_SEARCH.resolve(table.settings(), call);
          InFlight.VECTOR_SEARCH.restore(table.settings());
          CallOptions options =
              InFlight.VECTOR_SEARCH.options(
                  table.settings(), call, FILTER, GpuCacheFactory.METRIC, GpuCacheFactory.REFRESH);
          List<String> columns = selected.getFieldNames();
          Search search =
              Search.of(
                  table.refreshed(call.get(GpuCacheFactory.REFRESH)),
                  columns.get(context.getSearchColumns()[0][0]),
                  columns,
                  call.getOptional(GpuCacheFactory.METRIC).orElse(metric),
                  call.get(FILTER),
                  placement,
                  options);
          return new GpuSearchFunction(search, inFlight, null);
        };
  }

  @Override
  public boolean supportsNestedProjection() {
    return false;
  }

  @Override
  public void applyProjection(int[][] fields, DataType produced) {
    List<RowType.RowField> all = table.columns().getFields();
    selected = new RowType(false, Arrays.stream(fields).map(path -> all.get(path[0])).toList());
  }

  /** Flink applies each filter again, so the worker may leave out any that it is unsure of. */
  @Override
  public Result applyFilters(List<ResolvedExpression> offered) {
    List<ResolvedExpression> accepted =
        offered.stream().filter(filter -> Predicates.of(filter).isPresent()).toList();
    filters = accepted.stream().flatMap(filter -> Predicates.of(filter).stream()).toList();
    return Result.of(accepted, offered);
  }

  @Override
  public void applyLimit(long rows) {
    limit = rows;
  }

  @Override
  public Map<String, DataType> listReadableMetadata() {
    return Map.of(Scan.ROW_ID, DataTypes.BIGINT());
  }

  @Override
  public void applyReadableMetadata(List<String> keys, DataType produced) {
    givesRowIds = !keys.isEmpty();
  }

  /** The rows' ids say all that the sink needs to know. */
  @Override
  public RowLevelModificationScanContext applyRowLevelModificationScan(
      RowLevelModificationType type, RowLevelModificationScanContext previous) {
    return previous;
  }

  @Override
  public DynamicTableSource copy() {
    CacheSource copy = new CacheSource(table, metric, placement, parallelism);
    copy.selected = selected;
    copy.filters = filters;
    copy.limit = limit;
    copy.givesRowIds = givesRowIds;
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

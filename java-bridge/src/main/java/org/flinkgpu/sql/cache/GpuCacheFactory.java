package org.flinkgpu.sql.cache;

import java.util.Set;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.ConfigOptions;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.table.connector.sink.DynamicTableSink;
import org.apache.flink.table.connector.source.DynamicTableSource;
import org.apache.flink.table.factories.DynamicTableSinkFactory;
import org.apache.flink.table.factories.DynamicTableSourceFactory;
import org.apache.flink.table.factories.FactoryUtil;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.GpuException;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.sql.calls.Placement;

/** The connector {@code gpu-cache}. docs/sql.md lists the options. */
public final class GpuCacheFactory implements DynamicTableSourceFactory, DynamicTableSinkFactory {
  public static final String IDENTIFIER = "gpu-cache";
  public static final ConfigOption<String> NAME =
      ConfigOptions.key("name").stringType().noDefaultValue();
  public static final ConfigOption<String> LEVEL =
      ConfigOptions.key("level").stringType().defaultValue("device");
  private static final ConfigOption<String> METRIC =
      ConfigOptions.key("metric").stringType().defaultValue("cosine");
  private static final ConfigOption<String> DEVICE =
      ConfigOptions.key("device").stringType().noDefaultValue();

  @Override
  public String factoryIdentifier() {
    return IDENTIFIER;
  }

  @Override
  public Set<ConfigOption<?>> requiredOptions() {
    return Set.of();
  }

  @Override
  public Set<ConfigOption<?>> optionalOptions() {
    return Set.of(
        NAME, LEVEL, METRIC, DEVICE, FactoryUtil.SOURCE_PARALLELISM, FactoryUtil.SINK_PARALLELISM);
  }

  @Override
  public DynamicTableSource createDynamicTableSource(Context context) {
    ReadableConfig options = validate(context);
    return new CacheSource(
        table(context, options),
        options.get(METRIC),
        Placement.on(options.get(DEVICE)),
        parallelism(options, FactoryUtil.SOURCE_PARALLELISM));
  }

  @Override
  public DynamicTableSink createDynamicTableSink(Context context) {
    ReadableConfig options = validate(context);
    return new CacheSink(
        table(context, options),
        options.get(LEVEL),
        Placement.on(options.get(DEVICE)),
        parallelism(options, FactoryUtil.SINK_PARALLELISM));
  }

  private ReadableConfig validate(Context context) {
    FactoryUtil.TableFactoryHelper helper = FactoryUtil.createTableFactoryHelper(this, context);
    helper.validate();
    ReadableConfig options = helper.getOptions();
    CachedTable.checkLevel(options.get(LEVEL));
    Search.checkMetric(options.get(METRIC));
    return options;
  }

  private static CachedTable table(Context context, ReadableConfig options) {
    return new CachedTable(
        options.getOptional(NAME).orElseGet(() -> context.getObjectIdentifier().getObjectName()),
        (RowType) context.getPhysicalRowDataType().getLogicalType(),
        context.getConfiguration());
  }

  private static int parallelism(ReadableConfig options, ConfigOption<Integer> option) {
    Integer subtasks = options.get(option);
    if (subtasks != null && subtasks < 1) {
      throw GpuException.usage(
          String.format("Option '%s' is %d, but must be at least 1.", option.key(), subtasks));
    }
    return subtasks == null ? Sessions.SAME_PARALLELISM : subtasks;
  }
}

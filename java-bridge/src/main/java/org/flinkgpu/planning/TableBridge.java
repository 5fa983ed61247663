package org.flinkgpu.planning;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.stream.Stream;
import org.apache.flink.api.common.RuntimeExecutionMode;
import org.apache.flink.api.connector.source.Boundedness;
import org.apache.flink.api.dag.Transformation;
import org.apache.flink.configuration.CheckpointingOptions;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.ExecutionOptions;
import org.apache.flink.configuration.PipelineOptions;
import org.apache.flink.runtime.jobgraph.SavepointRestoreSettings;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.streaming.api.functions.source.legacy.InputFormatSourceFunction;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.streaming.api.transformations.LegacySourceTransformation;
import org.apache.flink.streaming.api.transformations.WithBoundedness;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableException;
import org.apache.flink.table.api.bridge.java.internal.StreamTableEnvironmentImpl;
import org.apache.flink.table.api.internal.TableEnvironmentImpl;
import org.apache.flink.table.catalog.CatalogTable;
import org.apache.flink.table.catalog.Column;
import org.apache.flink.table.catalog.ContextResolvedTable;
import org.apache.flink.table.catalog.ResolvedCatalogTable;
import org.apache.flink.table.catalog.ResolvedSchema;
import org.apache.flink.table.catalog.SchemaTranslator;
import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.operations.SourceQueryOperation;
import org.apache.flink.table.resource.ResourceManager;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.utils.LogicalTypeChecks;
import org.apache.flink.table.types.utils.DataTypeUtils;
import org.apache.flink.table.types.utils.TypeConversions;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.GpuException;
import org.flinkgpu.jobs.Jobs;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.routing.JobRewriter;
import org.flinkgpu.routing.Routing;
import org.flinkgpu.routing.Savepoint;
import org.flinkgpu.session.GpuOptions;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.session.Targets;
import org.flinkgpu.sql.cache.SnapshotTable;
import org.flinkgpu.sql.calls.Plans;
import org.flinkgpu.sql.functions.GpuCatalog;

/**
 * Moves between the tables of any table environment and streams of {@link RowData}.
 *
 * <p>The streams belong to a scratch execution environment, so nothing is registered with the
 * user's.
 */
public final class TableBridge {
  private final TableEnvironmentImpl tables;
  private final StreamExecutionEnvironment original;
  private final ResourceManager resources;
  private final boolean streaming;

  public TableBridge(TableEnvironment environment) {
    tables = (TableEnvironmentImpl) environment;
    original =
        FlinkInternals.EXECUTION_ENVIRONMENT.of(SharedPlanner.unwrapped(tables.getPlanner()));
    streaming = FlinkInternals.IS_STREAMING.of(tables);
    resources = FlinkInternals.RESOURCES.of(tables);
    Routing.install(original, tables.getConfig());
    PythonPlanning.provide(resources.getUserClassLoader());
  }

  /** Adds the catalog {@code gpu}, unless there is one of that name. */
  public void addCatalog() {
    if (!List.of(tables.listCatalogs()).contains(GpuCatalog.NAME)) {
      tables
          .getCatalogManager()
          .registerCatalog(
              GpuCatalog.NAME,
              new GpuCatalog(GpuCatalog.NAME, tables.getConfig(), context -> jobs()));
    }
  }

  /** What this jar needs of Flink's internals and does not find. */
  public List<String> missingInternals() {
    ClassLoader planner = SharedPlanner.unwrapped(tables.getPlanner()).getClass().getClassLoader();
    return FlinkInternals.missing(List.of(resources.getUserClassLoader(), planner));
  }

  public boolean isStreaming() {
    return streaming;
  }

  /** A copy of the settings that a job of this environment would run with. */
  public Configuration configuration() {
    Configuration copy = new Configuration((Configuration) original.getConfiguration());
    copy.addAll(tables.getConfig().getConfiguration());
    copy.set(
        ExecutionOptions.RUNTIME_MODE,
        streaming ? RuntimeExecutionMode.STREAMING : RuntimeExecutionMode.BATCH);
    return Routing.withRealTarget(copy);
  }

  /** The {@code gpu.} options that are set, known or not, as JSON. */
  public String optionsJson() {
    Map<String, String> options = configuration().toMap();
    options.keySet().removeIf(key -> !key.startsWith("gpu."));
    return Json.of(options).toString();
  }

  /**
   * Changes with the jars and class paths of the table environment or its execution environment.
   */
  public String jarSettings() {
    return Stream.of(tables.getConfig().getConfiguration(), original.getConfiguration())
        .flatMap(
            own -> Stream.of(own.get(PipelineOptions.JARS), own.get(PipelineOptions.CLASSPATHS)))
        .toList()
        .toString();
  }

  /** Whether jobs run inside this JVM. */
  public boolean isEmbedded() {
    return Targets.isEmbedded(configuration());
  }

  public int defaultParallelism() {
    return Jobs.parallelism(configuration());
  }

  /** The table's columns, with time attributes as plain timestamps. */
  public static RowType rowType(Table table) {
    DataType row = table.getResolvedSchema().toSourceRowDataType();
    return (RowType) DataTypeUtils.removeTimeAttribute(row).getLogicalType();
  }

  /** The name and type of each column, as JSON pairs. */
  public static String columnsJson(Table table) {
    return columnsJson(rowType(table));
  }

  static String columnsJson(RowType type) {
    return Json.of(
            type.getFields().stream()
                .map(field -> List.of(field.getName(), field.getType().asSerializableString()))
                .toList())
        .toString();
  }

  /** The name of the table's event-time column, or null. */
  public static String rowtime(Table table) {
    return table.getResolvedSchema().getColumns().stream()
        .filter(column -> isRowtime(column.getDataType()))
        .map(Column::getName)
        .findFirst()
        .orElse(null);
  }

  /** Plans the table now, and returns its rows. */
  public DataStream<RowData> rows(Table table) {
    try {
      return rows(table, ChangelogMode.insertOnly());
    } catch (TableException refused) {
      if (String.valueOf(refused.getMessage()).contains("doesn't support consuming")) {
        throw GpuException.usage(
            "The table is updating (as a streaming aggregate or outer join is), but this call"
                + " takes inserts only. Use batch mode or a window.");
      }
      throw refused;
    }
  }

  /** The table's rows, from within the translation of another query. */
  DataStream<RowData> rowsWhilePlanning(Table table, ChangelogMode changes) {
    // Each translation ends by clearing these, and the outer one still needs its own.
    Configuration settings = tables.getConfig().getConfiguration();
    Map<String, String> ofTheQuery = settings.toMap();
    ofTheQuery.keySet().removeIf(key -> !key.startsWith("__table."));
    List<Object> pending =
        FlinkInternals.EXTRA_TRANSFORMATIONS.of(SharedPlanner.unwrapped(tables.getPlanner()));
    List<Object> before = List.copyOf(pending);
    pending.clear();
    try {
      return rows(table, changes);
    } finally {
      ofTheQuery.forEach(settings::setString);
      pending.addAll(before);
    }
  }

  /**
   * The table after row-wise calls.
   *
   * @param fused null, or a session in which the workers read {@code input} and map it themselves
   */
  public Table mapped(Table input, Mapping mapping, SessionSpec fused) {
    Changes changes = fused == null ? changes(input) : Changes.NONE;
    if (changes.isUpdating() && mapping.dealsRows()) {
      throw GpuException.usage(
          "The table is updating, and parallelism= would reorder the changes of a row. Remove it.");
    }
    String rowtime = mapping.outputs().contains(rowtime(input)) ? null : rowtime(input);
    if (!changes.isUpdating() && !pushesDown(mapping)) {
      return table(fused == null ? mapping.apply(rows(input)) : read(fused), rowtime);
    }
    RowType type = mapping.resultType(rowType(input));
    Schema.Builder schema =
        watermarked(rowtime).fromRowDataType(TypeConversions.fromLogicalToDataType(type));
    MappedTable source =
        new MappedTable(this, input, changes.isUpdating(), mapping, fused, type.getFieldNames());
    CatalogTable carrier = new MappedTableFactory.Carrier(schema.build(), source);
    ResolvedSchema columns =
        tables.getCatalogManager().resolveCatalogTable(carrier).getResolvedSchema();
    return anonymous(new ResolvedCatalogTable(carrier, changes.keyed(columns, mapping.outputs())));
  }

  public Table table(SnapshotTable snapshot) {
    return anonymous(tables.getCatalogManager().resolveCatalogTable(snapshot));
  }

  public DataStream<RowData> scan(SnapshotTable snapshot) {
    return snapshot.read(scratch());
  }

  /** Whether the table has updates or deletions. */
  public boolean isUpdating(Table table) {
    return changes(table).isUpdating();
  }

  /** Whether the table's rows may never end. */
  public boolean isUnbounded(Table table) {
    return streaming && isUnbounded(rows(table, ChangelogMode.all()));
  }

  public boolean takesCheckpoints() {
    return streaming && CheckpointingOptions.isCheckpointingEnabled(configuration());
  }

  /** The rows of a session whose source the workers read themselves. */
  public DataStream<RowData> read(SessionSpec spec) {
    int shares = spec.plan().at("/source/shares").asInt();
    return Sessions.read(Sessions.tickets(scratch(), shares), spec);
  }

  /** A line for each GPU operator of the table's job, and then the job's graph as JSON. */
  public List<String> route(Table table) {
    StreamExecutionEnvironment env = scratch();
    converter(env).toChangelogStream(table).sinkTo(new DiscardingSink<>()).name("End");
    StreamGraph graph = env.getStreamGraph();
    List<String> lines = new ArrayList<>(JobRewriter.rewrite(graph, configuration()));
    lines.add(graph.getStreamingPlanAsJSON());
    return lines;
  }

  public StreamColumns columnsOf(DataStream<Object> records) {
    return new StreamColumns(records, tables.getCatalogManager().getDataTypeFactory());
  }

  /** The rows as a table of the user's environment. {@code rowtime} may be null. */
  public Table table(DataStream<RowData> rows, String rowtime) {
    Schema.Builder schema = watermarked(rowtime);
    Table converted =
        converter(rows.getExecutionEnvironment()).fromDataStream(rows, schema.build());
    return tables.createTable(converted.getQueryOperation());
  }

  public static boolean isUnbounded(DataStream<RowData> rows) {
    return rows.getTransformation().getTransitivePredecessors().stream()
        .anyMatch(TableBridge::isUnbounded);
  }

  /** Refuses rows that may never end. */
  public static void requireBounded(DataStream<RowData> rows, String action) {
    for (Transformation<?> step : rows.getTransformation().getTransitivePredecessors()) {
      if (isUnbounded(step)) {
        throw GpuException.usage(
            String.format(
                "%s needs a table that ends, but the source '%s' is unbounded. Give the source an"
                    + " end, or write the rows to another sink.",
                action, step.getName()));
      }
    }
  }

  public static boolean ends(DataStream<RowData> rows) {
    return rows.getTransformation().getTransitivePredecessors().stream()
        .noneMatch(TableBridge::isUnbounded);
  }

  /** What runs jobs of their own with the settings as they are now. */
  public Jobs jobs() {
    return jobs(Plans.clientNeeds(tables.getConfig()).toString());
  }

  /** The same for a Python client, which says what its workers need. */
  public Jobs jobs(String clientNeeds) {
    resources.addJarConfiguration(tables.getConfig());
    Configuration settings = configuration();
    settings.setString(Plans.CLIENT_NEEDS, clientNeeds);
    return new Jobs(original, false, settings, resources.getUserClassLoader());
  }

  private DataStream<RowData> rows(Table table, ChangelogMode changes) {
    RowType type = rowType(table);
    Object internalRows =
        SchemaTranslator.createProducingResult(
            tables.getCatalogManager().getDataTypeFactory(),
            table.getResolvedSchema(),
            DataTypeUtils.toInternalDataType(type));
    DataStream<RowData> rows =
        FlinkInternals.TO_STREAM.of(converter(scratch()), table, internalRows, changes, null);
    rows.getTransformation().setOutputType(InternalTypeInfo.of(type));
    return rows;
  }

  private Changes changes(Table table) {
    return streaming
        ? SharedPlanner.withOwn(tables.getPlanner(), planner -> Changes.of(table, planner))
        : Changes.NONE;
  }

  private Table anonymous(ResolvedCatalogTable table) {
    return tables.createTable(new SourceQueryOperation(ContextResolvedTable.anonymous(table)));
  }

  private Schema.Builder watermarked(String rowtime) {
    Schema.Builder schema = Schema.newBuilder();
    return rowtime != null && streaming ? schema.watermark(rowtime, "SOURCE_WATERMARK()") : schema;
  }

  /** A job that is restored keeps the plan that its state was made with. */
  private boolean pushesDown(Mapping mapping) {
    Configuration settings = configuration();
    Optional<Savepoint> savepoint =
        Savepoint.toRestore(
            SavepointRestoreSettings.fromConfiguration(settings), resources.getUserClassLoader());
    return GpuOptions.from(settings).flag("gpu.pushdown.enabled")
        && savepoint.stream().noneMatch(saved -> mapping.functions().anyMatch(saved::ranUnplanned));
  }

  @SuppressWarnings("deprecation")
  private static boolean isUnbounded(Transformation<?> step) {
    // An input format always ends, though streaming mode labels it unbounded.
    if (step instanceof LegacySourceTransformation<?> legacy
        && legacy.getOperator().getUserFunction() instanceof InputFormatSourceFunction) {
      return false;
    }
    return step instanceof WithBoundedness source && source.getBoundedness() != Boundedness.BOUNDED;
  }

  private static boolean isRowtime(DataType type) {
    return LogicalTypeChecks.canBeTimeAttributeType(type.getLogicalType())
        && LogicalTypeChecks.isRowtimeAttribute(type.getLogicalType());
  }

  private StreamExecutionEnvironment scratch() {
    return new StreamExecutionEnvironment(configuration(), resources.getUserClassLoader());
  }

  /** A view of the user's catalogs and planner that can convert streams of {@code env}. */
  private StreamTableEnvironmentImpl converter(StreamExecutionEnvironment env) {
    // Another thread's view must not be mistaken for the environment's own schema resolver.
    synchronized (tables.getCatalogManager()) {
      Object resolver = tables.getCatalogManager().getSchemaResolver();
      var view =
          new StreamTableEnvironmentImpl(
              tables.getCatalogManager(),
              FlinkInternals.MODULES.of(tables),
              resources,
              FlinkInternals.FUNCTIONS.of(tables),
              tables.getConfig(),
              env,
              tables.getPlanner(),
              FlinkInternals.EXECUTOR.of(tables),
              streaming);
      // The view has put its own in place, which would keep the streams and the tables that they
      // read.
      FlinkInternals.SCHEMA_RESOLVER.set(tables.getCatalogManager(), resolver);
      return view;
    }
  }
}

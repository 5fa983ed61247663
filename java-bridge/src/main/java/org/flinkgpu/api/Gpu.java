package org.flinkgpu.api;

import java.util.Arrays;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.ExecutionException;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.api.TableDescriptor;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;
import org.apache.flink.table.api.internal.TableImpl;
import org.apache.flink.table.catalog.ResolvedCatalogTable;
import org.apache.flink.table.operations.SourceQueryOperation;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.utils.TypeConversions;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.GpuException;
import org.flinkgpu.algorithms.Algorithm;
import org.flinkgpu.algorithms.AlgorithmCall;
import org.flinkgpu.algorithms.StagedTable;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.planning.Mapping;
import org.flinkgpu.planning.TableBridge;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.GpuModule;
import org.flinkgpu.sql.cache.CachedTable;
import org.flinkgpu.sql.cache.GpuCacheFactory;
import org.flinkgpu.sql.calls.Plans;

/**
 * The device workers, for the tables of one environment, in batch or streaming mode. {@link
 * #persist} and the {@link Algorithms} run now, and the rest is lazy. {@link GpuStreams} has the
 * same operations for streams.
 *
 * <pre>{@code
 * Gpu gpu = Gpu.on(tableEnv);
 * Table corpus = gpu.persist(gpu.matmul(items, "vector", weights, "vector"), "items");
 * Table similar = gpu.knn(queries, corpus, Knn.top(10));
 * }</pre>
 */
public final class Gpu extends Algorithms {
  private final TableEnvironment environment;
  private final TableBridge bridge;

  private Gpu(TableEnvironment environment) {
    this.environment = environment;
    this.bridge = new TableBridge(environment);
  }

  /**
   * Also adds the SQL functions and the catalog, and puts the environment's SQL calls on the ring.
   */
  public static Gpu on(TableEnvironment environment) {
    if (Arrays.stream(environment.listFullModules())
        .noneMatch(module -> module.name().equals(GpuModule.NAME))) {
      environment.loadModule(GpuModule.NAME, new GpuModule());
    }
    Gpu gpu = new Gpu(environment);
    gpu.bridge.addCatalog();
    return gpu;
  }

  /** The table's columns, plus or replaced by the function's outputs. Row time is kept. */
  public Table mapBatches(Table table, BatchFunction function) {
    return mapped(table, function.session(TableBridge.rowType(table), bridge.configuration()));
  }

  /**
   * The table's columns, plus the predictions of the graph embeddings in {@code folder}: the vector
   * for one input (an entity), or the score for three (head, relation and tail). Unknown names give
   * NULL. {@link BatchFunction#trained} takes any trained model, and a device.
   */
  public Table predict(Table table, String folder, String output, String... inputs) {
    return mapBatches(table, prediction(folder, output, inputs));
  }

  /** The table's columns, plus or replaced by {@code output}: {@code column} times the weights. */
  public Table matmul(Table table, String column, Weights weights, String output) {
    RowType type = TableBridge.rowType(table);
    return mapped(table, GpuStreams.product(type, column, weights, output, bridge.configuration()));
  }

  /**
   * The queries' columns, plus {@code neighbor}, {@code score} and {@code neighbor_rank}, with a
   * row for each neighbour.
   *
   * @param corpus a table from {@link #persist} or {@link #persisted}, or any {@code gpu-cache} one
   */
  public Table knn(Table queries, Table corpus, Knn knn) {
    CachedTable table =
        stored(corpus)
            .orElseThrow(
                () ->
                    GpuException.usage(
                        "knn searches a persisted table. Pass the corpus through persist."));
    return bridge.table(
        GpuStreams.knn(bridge.rows(queries), table, knn), TableBridge.rowtime(queries));
  }

  /** Runs the table now, replaces the persisted table {@code name} by its rows, and returns it. */
  public Table persist(Table table, String name) throws InterruptedException {
    return persist(table, name, "device");
  }

  /** With {@code level}, the highest cache: {@code device}, {@code host} or {@code disk}. */
  public Table persist(Table table, String name, String level) throws InterruptedException {
    Schema schema = schemaOf(table, List.of());
    try {
      startWriting(table, name, true, List.of(), level, null).await();
    } catch (ExecutionException | RuntimeException failure) {
      throw GpuException.among(failure, "Persisting '" + name + "'");
    }
    return persisted(name, schema);
  }

  /** Starts a job that appends the rows: at each checkpoint, or without those when they end. */
  public TableResult append(Table table, String name) {
    return startWriting(table, name, false, List.of(), null, null);
  }

  /**
   * Likewise, but a row replaces the one with its {@code key}. The table may be an updating one.
   */
  public TableResult upsert(Table table, String name, String... key) {
    if (key.length == 0) {
      throw GpuException.usage("An upsert needs a key. Name its columns.");
    }
    return startWriting(table, name, false, List.of(key), null, null);
  }

  /** Starts any of those jobs. {@code level} and {@code device} may be null. */
  public static TableResult startWriting(
      Table table, String name, boolean replaces, List<String> key, String level, String device) {
    TableDescriptor.Builder target =
        cache(name, schemaOf(table, key)).option(GpuCacheFactory.DROP_COLUMNS, true);
    Optional.ofNullable(level).ifPresent(value -> target.option(GpuCacheFactory.LEVEL, value));
    Optional.ofNullable(device).ifPresent(value -> target.option("device", value));
    // Of several rows for a key, the last wins. Flink wants that said of updating rows, and only
    // those.
    boolean isUpdating =
        !key.isEmpty()
            && new TableBridge(((TableImpl) table).getTableEnvironment()).isUpdating(table);
    if (isUpdating && FlinkInternals.DEDUPLICATE.isExpected()) {
      return FlinkInternals.INSERT_ON_CONFLICT.of(
          table, target.build(), FlinkInternals.DEDUPLICATE.beside(table), replaces);
    }
    return table.executeInsert(target.build(), replaces);
  }

  /** Some or all columns of the table that is persisted under {@code name} when a job runs. */
  public Table persisted(String name, Schema schema) {
    return environment.from(cache(name, schema).build());
  }

  @Override
  JsonNode run(String algorithm, Table input, String output, Settings<?> settings)
      throws InterruptedException {
    AlgorithmCall call = new AlgorithmCall(Algorithm.named(algorithm).orElseThrow(), bridge.jobs());
    settings.values.forEach(call::set);
    return call.run(input, output, table -> reference((Table) table));
  }

  /** A table that is not persisted is run now. */
  private JsonNode reference(Table table) throws Exception {
    if (((TableImpl) table).getTableEnvironment() != environment) {
      throw GpuException.usage(
          "The tables belong to different environments. Make them all from one.");
    }
    Optional<CachedTable> stored = stored(table);
    if (stored.isPresent() && stored.get().columns().equals(TableBridge.rowType(table))) {
      return AlgorithmCall.named(stored.get().name())
          .set("declared", Plans.columns(stored.get().columns()));
    }
    return StagedTable.write(bridge.rows(table), bridge.jobs());
  }

  private Optional<CachedTable> stored(Table table) {
    if (table.getQueryOperation() instanceof SourceQueryOperation source
        && source.getContextResolvedTable().getResolvedTable()
            instanceof ResolvedCatalogTable declared
        && GpuCacheFactory.IDENTIFIER.equals(declared.getOptions().get("connector"))) {
      return Optional.of(
          GpuCacheFactory.table(
              source.getContextResolvedTable().getIdentifier(), declared, bridge.configuration()));
    }
    return Optional.empty();
  }

  static BatchFunction prediction(String folder, String output, String... inputs) {
    return BatchFunction.trained(folder)
        .inputs(inputs)
        .output(
            output, inputs.length == 1 ? DataTypes.ARRAY(DataTypes.FLOAT()) : DataTypes.FLOAT());
  }

  private Table mapped(Table table, SessionSpec session) {
    return bridge.mapped(
        table, new Mapping(List.of(session), List.of(Sessions.SAME_PARALLELISM)), null);
  }

  private static Schema schemaOf(Table table, List<String> key) {
    RowType type = TableBridge.rowType(table);
    Plans.select(type, key);
    Schema.Builder schema = Schema.newBuilder();
    for (RowType.RowField field : type.getFields()) {
      DataType column = TypeConversions.fromLogicalToDataType(field.getType());
      schema.column(field.getName(), key.contains(field.getName()) ? column.notNull() : column);
    }
    return (key.isEmpty() ? schema : schema.primaryKey(key)).build();
  }

  private static TableDescriptor.Builder cache(String name, Schema schema) {
    return TableDescriptor.forConnector(GpuCacheFactory.IDENTIFIER)
        .schema(schema)
        .option(GpuCacheFactory.NAME, name);
  }
}

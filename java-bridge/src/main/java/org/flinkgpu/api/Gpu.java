package org.flinkgpu.api;

import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.api.TableDescriptor;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.catalog.CatalogTable;
import org.apache.flink.table.operations.SourceQueryOperation;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.utils.TypeConversions;
import org.apache.flink.util.ExceptionUtils;
import org.flinkgpu.GpuException;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.planning.Mapping;
import org.flinkgpu.planning.TableBridge;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.GpuModule;
import org.flinkgpu.sql.cache.GpuCacheFactory;

/**
 * The device workers, for the tables of one environment, in batch or streaming mode. All but {@link
 * #persist} are lazy. {@link GpuStreams} has the same operations for streams.
 *
 * <pre>{@code
 * Gpu gpu = Gpu.on(tableEnv);
 * Table corpus = gpu.persist(gpu.matmul(items, "vector", weights, "vector"), "items");
 * Table similar = gpu.knn(queries, corpus, Knn.top(10));
 * }</pre>
 */
public final class Gpu {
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
    if (corpus.getQueryOperation() instanceof SourceQueryOperation source
        && source.getContextResolvedTable().getTable() instanceof CatalogTable definition) {
      var table = source.getContextResolvedTable();
      Map<String, String> options = definition.getOptions();
      if (GpuCacheFactory.IDENTIFIER.equals(options.get("connector"))) {
        String name =
            options.getOrDefault(GpuCacheFactory.NAME.key(), table.getIdentifier().getObjectName());
        RowType type = (RowType) table.getResolvedSchema().toPhysicalRowDataType().getLogicalType();
        return bridge.table(
            GpuStreams.knn(bridge.rows(queries), name, type, knn), TableBridge.rowtime(queries));
      }
    }
    throw GpuException.usage("knn searches a persisted table. Pass the corpus through persist.");
  }

  /** Runs the table now, replaces the persisted table {@code name} by its rows, and returns it. */
  public Table persist(Table table, String name) throws InterruptedException {
    return persist(table, name, "device");
  }

  /** With {@code level}, the highest cache: {@code device}, {@code host} or {@code disk}. */
  public Table persist(Table table, String name, String level) throws InterruptedException {
    Schema schema =
        Schema.newBuilder()
            .fromRowDataType(TypeConversions.fromLogicalToDataType(TableBridge.rowType(table)))
            .build();
    try {
      table.executeInsert(cache(name, schema).option(GpuCacheFactory.LEVEL, level).build()).await();
    } catch (ExecutionException | RuntimeException failure) {
      throw explained(failure, name);
    }
    return persisted(name, schema);
  }

  /** Some or all columns of the table that is persisted under {@code name} when a job runs. */
  public Table persisted(String name, Schema schema) {
    return environment.from(cache(name, schema).build());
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

  private static TableDescriptor.Builder cache(String name, Schema schema) {
    return TableDescriptor.forConnector(GpuCacheFactory.IDENTIFIER)
        .schema(schema)
        .option(GpuCacheFactory.NAME, name);
  }

  private static RuntimeException explained(Exception failure, String name) {
    Class<GpuException> ours = GpuException.class;
    return ExceptionUtils.findSerializedThrowable(failure, ours, ours.getClassLoader())
        .<RuntimeException>map(cause -> cause)
        .orElseGet(
            () ->
                failure instanceof RuntimeException unchecked
                    ? unchecked
                    : new IllegalStateException("Persisting '" + name + "' failed.", failure));
  }
}

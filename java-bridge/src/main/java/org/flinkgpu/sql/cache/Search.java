package org.flinkgpu.sql.cache;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.List;
import java.util.UUID;
import org.apache.flink.api.common.functions.AggregateFunction;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.utils.JoinedRowData;
import org.apache.flink.table.types.logical.ArrayType;
import org.apache.flink.table.types.logical.DoubleType;
import org.apache.flink.table.types.logical.IntType;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.LogicalTypeRoot;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.util.function.SerializableFunction;
import org.flinkgpu.GpuException;
import org.flinkgpu.operators.Calls;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.Session;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Batcher;
import org.flinkgpu.sql.calls.CallOptions;
import org.flinkgpu.sql.calls.Placement;
import org.flinkgpu.sql.calls.Plans;
import org.flinkgpu.sql.calls.Stage;
import org.flinkgpu.sql.calls.Subtask;

/**
 * A search of a persisted table. A call's arguments are {@code (k, query)}, and its rows are the
 * best matches in order: the chosen columns, then the score.
 *
 * @param id the key under which the job's subtasks agree on a generation
 * @param width the number of columns in a match
 */
public record Search(
    String id, SessionSpec resolver, SessionSpec spec, RowType arguments, int width)
    implements Serializable {

  private static final List<String> ARGUMENTS = List.of("k", "query");

  /** A batch's result has {@code k} rows of the table for each of them. */
  private static final int MOST_QUERIES = 1024;

  /** A search of the column {@code vector} that returns the columns {@code returned}. */
  public static Search of(
      CachedTable table,
      String vector,
      List<String> returned,
      String metric,
      Placement placement,
      CallOptions options) {
    LogicalType vectorType = Plans.select(table.columns(), List.of(vector)).getTypeAt(0);
    if (!(vectorType instanceof ArrayType array)
        || !array.getElementType().isAnyOf(LogicalTypeRoot.FLOAT, LogicalTypeRoot.DOUBLE)) {
      throw GpuException.usage(
          String.format(
              "Column '%s' is %s, but a search needs ARRAY<FLOAT> or ARRAY<DOUBLE>.",
              vector, vectorType));
    }
    List<LogicalType> match =
        new ArrayList<>(Plans.select(table.columns(), returned).getChildren());
    match.add(new DoubleType());
    RowType arguments =
        Plans.row(ARGUMENTS, new IntType(), new ArrayType(array.getElementType().copy(true)));
    ObjectNode constants = Json.object().put("vector", vector).put("metric", checkMetric(metric));
    constants.set("returned", Json.of(returned));
    Stage stage =
        Stage.builtIn(
            "search " + table.name(),
            "flink_gpu.worker.search:VectorSearch",
            "torch",
            ARGUMENTS,
            Plans.row(
                List.of("matches"), new ArrayType(RowType.of(match.toArray(LogicalType[]::new)))),
            constants);
    SessionSpec whole = Plans.call(arguments, stage, placement, table.settings());
    SessionSpec spec =
        options.applyTo(Plans.edited(whole, plan -> plan.put("most_rows", MOST_QUERIES)));
    return new Search(
        UUID.randomUUID().toString(), table.resolver(1), spec, arguments, match.size());
  }

  static String checkMetric(String metric) {
    if (!List.of("cosine", "dot", "l2").contains(metric)) {
      throw GpuException.usage("Unknown metric '" + metric + "'. Use 'cosine', 'dot' or 'l2'.");
    }
    return metric;
  }

  /** This search for queries of another numeric type than the table's vectors. */
  public Search withQueries(LogicalType type) {
    RowType actual = Plans.row(ARGUMENTS, new IntType(), type);
    SessionSpec converting = Plans.converting(spec, actual, arguments);
    return new Search(id, resolver, converting, actual, width);
  }

  /** This search for the ring operator. {@code rows} makes a query's output of its matches. */
  public Calls calls(
      List<Calls.Argument> topKAndQuery, SerializableFunction<List<RowData>, List<RowData>> rows) {
    return Calls.single(
        spec,
        this::bound,
        arguments,
        topKAndQuery,
        (query, values, output) -> {
          for (RowData match : rows.apply(matches(values, ARGUMENTS.size()))) {
            output.accept(new JoinedRowData(query.getRowKind(), query, match));
          }
        });
  }

  /** This search for Flink's asynchronous operator. */
  Batcher open(Subtask subtask, int inFlight) throws Exception {
    return new Batcher(subtask, bound(subtask), arguments, inFlight, answer -> matches(answer, 0));
  }

  /** The session that searches the generation which the job's first subtask found. */
  private SessionSpec bound(Subtask subtask) throws Exception {
    JsonNode table = agreeOnGeneration(subtask);
    return Plans.edited(
        spec,
        plan -> {
          JsonNode stages = plan.get("stages");
          ((ObjectNode) stages.get(stages.size() - 1)).putObject("tables").set("corpus", table);
        });
  }

  private JsonNode agreeOnGeneration(Subtask subtask) throws Exception {
    List<JsonNode> found = new ArrayList<>();
    Session.Listener listener =
        tickets -> found.add(Json.parse(tickets.get(0, 0).toString()).get("table"));
    try (Session session = subtask.open(resolver, Sessions.TICKET, listener)) {
      ObjectNode request = Json.object().put("share", 0);
      session.read(request);
      String agreed =
          subtask
              .context()
              .getGlobalAggregateManager()
              .updateGlobalAggregate(
                  "gpu-search-" + id, found.get(0).get("generation").asText(), new First());
      session.read(request.put("generation", agreed));
      session.finish();
    }
    return found.get(1);
  }

  private List<RowData> matches(RowData answer, int position) {
    if (answer.isNullAt(position)) {
      return List.of();
    }
    ArrayData matches = answer.getArray(position);
    List<RowData> rows = new ArrayList<>(matches.size());
    for (int rank = 0; rank < matches.size(); rank++) {
      rows.add(matches.getRow(rank, width));
    }
    return rows;
  }

  private static final class First implements AggregateFunction<String, String, String> {
    private static final long serialVersionUID = 1L;

    @Override
    public String createAccumulator() {
      return "";
    }

    @Override
    public String add(String proposed, String first) {
      return first.isEmpty() ? proposed : first;
    }

    @Override
    public String getResult(String first) {
      return first;
    }

    @Override
    public String merge(String first, String second) {
      return add(second, first);
    }
  }
}

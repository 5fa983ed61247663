package org.flinkgpu.session;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.List;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.utils.LogicalTypeParser;

/**
 * All that a worker needs to run a session, fixed when the job is planned.
 *
 * @param planJson the source, stages and sink, as {@code worker/plan.py} describes them
 * @param blobs functions and weights, which the plan refers to by position
 * @param options the job's {@code gpu.} options
 * @param code the user's modules
 * @param python Flink's own {@code python.executable}, or null
 * @param tables the {@link TableUses} tokens of a Python client's tables that the plan names
 */
public record SessionSpec(
    String planJson,
    List<Blob> blobs,
    GpuOptions options,
    UserCode code,
    String python,
    List<String> tables)
    implements Serializable {

  public static SessionSpec of(String planJson, List<Blob> blobs, Configuration configuration) {
    return new SessionSpec(
        planJson,
        new ArrayList<>(blobs),
        GpuOptions.from(configuration),
        UserCode.from(configuration),
        configuration.getString("python.executable", null),
        TableUses.tokensFor(planJson));
  }

  public JsonNode plan() {
    return Json.parse(planJson);
  }

  /** The least {@code batch_size} of any stage, or the largest int. */
  int smallestExactBatch() {
    int smallest = Integer.MAX_VALUE;
    for (JsonNode stage : plan().path("stages")) {
      smallest = Math.min(smallest, stage.path("batch_size").asInt(smallest));
    }
    return smallest;
  }

  /** Whether the session's rows come from the JVM. */
  public boolean readsRing() {
    return plan().path("source").path("kind").asText().equals("ring");
  }

  /** The positions in {@code input} of the columns that the worker reads. */
  public int[] sentPositions(RowType input) {
    if (!readsRing()) {
      return new int[0];
    }
    List<String> names = plan().path("source").path("columns").findValuesAsText("name");
    return names.stream().mapToInt(input::getFieldIndex).toArray();
  }

  /** The columns that the worker reads. */
  public RowType sentType() {
    return columnsOf("source");
  }

  /** The columns that the worker sends back. */
  public RowType receivedType() {
    return columnsOf("sink");
  }

  private RowType columnsOf(String end) {
    ClassLoader loader = Thread.currentThread().getContextClassLoader();
    List<RowType.RowField> fields = new ArrayList<>();
    for (JsonNode column : plan().path(end).path("columns")) {
      String type = column.get("type").asText();
      fields.add(
          new RowType.RowField(column.get("name").asText(), LogicalTypeParser.parse(type, loader)));
    }
    return new RowType(false, fields);
  }
}

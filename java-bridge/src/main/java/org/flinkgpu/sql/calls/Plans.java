package org.flinkgpu.sql.calls;

import java.util.ArrayList;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;
import java.util.function.Consumer;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ArrayNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.VarCharType;
import org.apache.flink.table.types.logical.utils.LogicalTypeCasts;
import org.flinkgpu.GpuException;
import org.flinkgpu.session.Blob;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.session.Targets;

/** Writes the plans of {@code worker/plan.py}, in a JVM that may have no Python. */
public final class Plans {
  /** What a Python client's workers need, as JSON. {@code operators/sql.py} sets it. */
  public static final String CLIENT_NEEDS = "$internal.flink-gpu.worker";

  public static final String CONVERSION = "flink_gpu.worker.arguments:converted";

  /** Needs that only hold where the workers share a machine with the client. */
  private static final List<String> CLIENT_PATHS = List.of("executable", "package_path", "paths");

  public static final RowType NO_COLUMNS = new RowType(List.of());
  public static final RowType RECEIPT = row(List.of("receipt"), VarCharType.STRING_TYPE);

  private Plans() {}

  /** What a Python client has said of itself. Empty for any other client. */
  public static JsonNode clientNeeds(ReadableConfig settings) {
    return Json.parse(settings.toMap().getOrDefault(CLIENT_NEEDS, "{}"));
  }

  /** What a worker needs in a job with these settings, for a call that asks for {@code own}. */
  public static ObjectNode needs(Configuration settings, JsonNode own) {
    ObjectNode needs = (ObjectNode) clientNeeds(settings);
    needs.setAll((ObjectNode) own);
    return Targets.isEmbedded(settings) ? needs : needs.without(CLIENT_PATHS);
  }

  /** A session of one stage that gets its inputs later, from the call that it stands for. */
  public static SessionSpec template(Stage stage, Placement placement) {
    return call(NO_COLUMNS, stage, placement, new Configuration());
  }

  /** A stage of {@code worker/arguments.py}, which gives columns the {@code declared} types. */
  public static Stage argumentStage(String function, RowType declared) {
    return Stage.builtIn(
        "The conversion of the arguments",
        function,
        "arrow",
        declared.getFieldNames(),
        declared,
        Json.object().set("declared", columns(declared)));
  }

  public static SessionSpec session(
      String name,
      JsonNode source,
      List<Stage> stages,
      JsonNode sink,
      Placement placement,
      ReadableConfig settings) {
    Configuration configuration = Configuration.fromMap(settings.toMap());
    List<Blob> blobs = new ArrayList<>();
    ObjectNode plan = Json.object().put("name", "GPU[" + name + "]");
    plan.set("source", source);
    ArrayNode steps = plan.putArray("stages");
    stages.forEach(stage -> steps.add(stage.toJson(blobs)));
    plan.set("sink", sink);
    plan.set(
        "worker",
        ((ObjectNode) clientNeeds(configuration))
            .put("device", placement.device())
            .put("exclusive", placement.isolated())
            .put("stay_on_cpu", placement.stayOnCpu())
            .put("cupy", stages.stream().anyMatch(stage -> stage.library().equals("array"))));
    return SessionSpec.of(plan.toString(), blobs, configuration);
  }

  /** A session that answers each row of {@code arguments} with the stage's outputs. */
  public static SessionSpec call(
      RowType arguments, Stage stage, Placement placement, ReadableConfig settings) {
    return session(
        stage.name(), ring(arguments), List.of(stage), ring(stage.outputs()), placement, settings);
  }

  /** A session that adds the stage's outputs to rows of the type {@code input}. */
  public static SessionSpec mapping(
      RowType input, Stage stage, Placement placement, ReadableConfig settings) {
    Set<String> result = new LinkedHashSet<>(input.getFieldNames());
    result.addAll(stage.outputs().getFieldNames());
    ObjectNode sink = ring(stage.outputs()).set("result", Json.of(result));
    ObjectNode source = ring(select(input, stage.inputs()));
    return session(stage.name(), source, List.of(stage), sink, placement, settings);
  }

  /**
   * A call's session for rows of the type {@code actual}. Flink lets an INT stand for a declared
   * DOUBLE, or floats for doubles, without converting them, so the worker does.
   */
  public static SessionSpec converting(SessionSpec call, RowType actual, RowType declared) {
    List<RowType.RowField> differing = new ArrayList<>();
    for (int column = 0; column < declared.getFieldCount(); column++) {
      LogicalType target = declared.getTypeAt(column);
      if (!LogicalTypeCasts.supportsAvoidingCast(actual.getTypeAt(column), target)) {
        differing.add(declared.getFields().get(column));
      }
    }
    if (differing.isEmpty()) {
      return call;
    }
    Stage conversion = argumentStage(CONVERSION, new RowType(differing));
    return edited(
        call,
        plan -> {
          plan.set("source", ring(actual));
          ((ArrayNode) plan.get("stages")).insert(0, conversion.toJson(new ArrayList<>()));
        });
  }

  public static SessionSpec edited(SessionSpec spec, Consumer<ObjectNode> edit) {
    ObjectNode plan = (ObjectNode) spec.plan();
    edit.accept(plan);
    return new SessionSpec(
        plan.toString(), spec.blobs(), spec.options(), spec.code(), spec.python(), spec.tables());
  }

  /** A source or sink of the given kind. */
  public static ObjectNode end(String kind, RowType columns) {
    return Json.object().put("kind", kind).set("columns", columns(columns));
  }

  public static ObjectNode ring(RowType columns) {
    return end("ring", columns);
  }

  public static ArrayNode columns(RowType type) {
    ArrayNode columns = Json.object().arrayNode();
    for (RowType.RowField field : type.getFields()) {
      columns
          .addObject()
          .put("name", field.getName())
          .put("type", field.getType().asSerializableString());
    }
    return columns;
  }

  public static RowType row(List<String> names, LogicalType... types) {
    return RowType.of(false, types, names.toArray(String[]::new));
  }

  public static RowType row(List<String> names, List<DataType> types) {
    return row(names, types.stream().map(DataType::getLogicalType).toArray(LogicalType[]::new));
  }

  /** The named columns, in the order given and once each. */
  public static RowType select(RowType type, List<String> names) {
    List<RowType.RowField> fields = new ArrayList<>();
    for (String name : names.stream().distinct().toList()) {
      if (type.getFieldIndex(name) < 0) {
        throw GpuException.usage(
            String.format(
                "The table has no column '%s'. Its columns are %s.", name, type.getFieldNames()));
      }
      fields.add(type.getFields().get(type.getFieldIndex(name)));
    }
    return new RowType(false, fields);
  }
}

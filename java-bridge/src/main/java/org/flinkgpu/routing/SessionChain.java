package org.flinkgpu.routing;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ArrayNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.operators.Calls;
import org.flinkgpu.session.Blob;
import org.flinkgpu.session.GpuOptions;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Placement;
import org.flinkgpu.sql.calls.Plans;
import org.flinkgpu.sql.calls.Stage;

/**
 * Collects the stages of one operator, and lets neighbours that run in one place share a session.
 */
final class SessionChain {
  private static final List<String> PLACE = List.of("device", "exclusive");

  /** A session's stages so far. Its {@code worker} is null while they could run anywhere. */
  private static final class Draft {
    final ArrayNode stages = Json.object().arrayNode();
    final List<Blob> blobs = new ArrayList<>();
    final List<String> labels = new ArrayList<>();
    final Set<String> inputs = new LinkedHashSet<>();
    final List<String> outputs = new ArrayList<>();
    ObjectNode worker;
    boolean isPyflinks;
  }

  private final Configuration settings;
  private final Map<String, LogicalType> types = new HashMap<>();
  private final Map<String, Calls.Argument> arguments = new LinkedHashMap<>();
  private final List<Draft> drafts = new ArrayList<>(List.of(new Draft()));
  private String uid;

  SessionChain(Configuration settings) {
    this.settings = settings;
  }

  /** Returns the name that the argument gets. */
  String addArgument(String name, Calls.Argument argument) {
    String unique = declare(name, argument.type());
    arguments.put(unique, argument);
    return unique;
  }

  /** Adds the one stage of {@code template}, and returns the names that its outputs get. */
  List<String> add(SessionSpec template, List<String> inputs, List<String> literals) {
    JsonNode plan = template.plan();
    ObjectNode worker = Plans.needs(settings, plan.get("worker"));
    boolean isPyflinks = plan.at("/stages/0/is_pyflinks").asBoolean();
    Draft last = drafts.get(drafts.size() - 1);
    if (last.worker != null && !(isPyflinks && last.isPyflinks || canShare(last.worker, worker))) {
      drafts.add(last = new Draft());
    }
    boolean needsCupy = last.worker != null && last.worker.path("cupy").asBoolean();
    last.worker = worker.put("cupy", needsCupy || worker.path("cupy").asBoolean());
    last.isPyflinks = isPyflinks;
    last.labels.add(plan.at("/stages/0/name").asText());
    uid = uid == null ? plan.path("uid").asText(null) : uid;
    return append(template, inputs, literals);
  }

  /** Adds a stage that only prepares an argument, wherever the stage before it runs. */
  List<String> addHelper(Stage stage, List<String> inputs) {
    return append(Plans.template(stage, Placement.CPU), inputs, List.of());
  }

  /** Each result is one value, or a row of several. */
  Calls calls(List<List<String>> results) {
    List<String> values = new ArrayList<>(arguments.keySet());
    List<Calls.Step> steps = new ArrayList<>();
    for (int index = 0; index < drafts.size(); index++) {
      Draft draft = drafts.get(index);
      Set<String> needed = new HashSet<>();
      results.forEach(needed::addAll);
      drafts.subList(index + 1, drafts.size()).forEach(later -> needed.addAll(later.inputs));
      List<String> sent = draft.inputs.stream().filter(values::contains).toList();
      List<String> received = draft.outputs.stream().filter(needed::contains).toList();

      ObjectNode plan = Json.object().put("name", label(draft.labels.stream()));
      plan.set("source", Plans.ring(row(sent)));
      plan.set("stages", draft.stages);
      plan.set("sink", Plans.ring(row(received)));
      plan.set("worker", draft.worker);
      SessionSpec spec = SessionSpec.of(plan.toString(), draft.blobs, settings);
      steps.add(
          new Calls.Step(subtask -> spec, row(sent), positions(sent, values), received.size()));
      values.addAll(received);
    }
    int[][] columns = results.stream().map(names -> positions(names, values)).toArray(int[][]::new);
    return new Calls(
        label(drafts.stream().flatMap(draft -> draft.labels.stream())),
        uid,
        new ArrayList<>(arguments.values()),
        steps,
        Calls.appending(columns));
  }

  private List<String> append(SessionSpec template, List<String> inputs, List<String> literals) {
    Draft draft = drafts.get(drafts.size() - 1);
    ObjectNode stage = (ObjectNode) template.plan().at("/stages/0");
    stage.set("inputs", Json.of(inputs));
    stage.set("literals", Json.of(literals));
    int firstBlob = draft.blobs.size();
    draft.blobs.addAll(template.blobs());
    if (stage.hasNonNull("pickled")) {
      stage.put("pickled", firstBlob + stage.get("pickled").asInt());
    }
    stage
        .get("blobs")
        .fields()
        .forEachRemaining(blob -> blob.setValue(Json.of(firstBlob + blob.getValue().asInt())));

    // Two calls may both have an output called "result".
    ObjectNode labels = stage.putObject("labels");
    List<String> outputs = new ArrayList<>();
    for (RowType.RowField output : template.receivedType().getFields()) {
      outputs.add(declare(output.getName(), output.getType()));
      labels.put(outputs.get(outputs.size() - 1), output.getName());
    }
    stage.set("outputs", Plans.columns(row(outputs)));
    draft.stages.add(stage);
    draft.inputs.addAll(inputs);
    draft.outputs.addAll(outputs);
    return outputs;
  }

  private boolean canShare(JsonNode first, JsonNode second) {
    return GpuOptions.from(settings).flag("gpu.fusion.enabled")
        && !second.path("exclusive").asBoolean()
        && PLACE.stream().allMatch(key -> first.path(key).equals(second.path(key)));
  }

  private String declare(String name, LogicalType type) {
    String unique = name;
    for (int copy = 2; types.containsKey(unique); copy++) {
      unique = name + " " + copy;
    }
    types.put(unique, type);
    return unique;
  }

  private RowType row(List<String> names) {
    return Plans.row(names, names.stream().map(types::get).toArray(LogicalType[]::new));
  }

  private static int[] positions(List<String> names, List<String> values) {
    return names.stream().mapToInt(values::indexOf).toArray();
  }

  private static String label(Stream<String> functions) {
    return functions.collect(Collectors.joining(", ", "GPU[", "]"));
  }
}

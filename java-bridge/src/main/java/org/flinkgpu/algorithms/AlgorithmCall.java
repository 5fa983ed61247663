package org.flinkgpu.algorithms;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.Callable;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.util.function.FunctionWithException;
import org.flinkgpu.GpuException;
import org.flinkgpu.jobs.GangJob;
import org.flinkgpu.jobs.GangSize;
import org.flinkgpu.jobs.Jobs;
import org.flinkgpu.session.GpuOptions;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.cache.TableFolder;
import org.flinkgpu.sql.calls.Placement;
import org.flinkgpu.sql.calls.Plans;

/**
 * One run of an algorithm that is called by its name. The gang itself opens the tables and
 * publishes what it makes: see {@code worker/serving/calls.py}.
 */
public final class AlgorithmCall {
  private final Algorithm algorithm;
  private final Jobs jobs;
  private final Map<String, Object> given = new HashMap<>();

  public AlgorithmCall(Algorithm algorithm, Jobs jobs) {
    this.algorithm = algorithm;
    this.jobs = jobs;
  }

  /** How a plan refers to the table that has this name when the gang starts. */
  public static ObjectNode named(String table) {
    return Json.object().put("name", table);
  }

  /**
   * For {@code gpu.call}, which has opened the tables itself. The result is the receipt, as JSON.
   *
   * @param json the {@code input} and the {@code settings}, with a plan's reference for each table
   */
  public static Callable<String> fromPython(Jobs jobs, String name, String json, String output) {
    return () -> {
      AlgorithmCall call = new AlgorithmCall(Algorithm.require(name), jobs);
      JsonNode asked = Json.parse(json);
      asked
          .get("settings")
          .fields()
          .forEachRemaining(
              each -> call.set(each.getKey(), call.plain(each.getKey(), each.getValue())));
      return call.run(asked.get("input"), output, JsonNode.class::cast).toString();
    };
  }

  private Object plain(String name, JsonNode value) {
    Setting.Kind kind = algorithm.setting(name).kind();
    List<JsonNode> each = new ArrayList<>();
    (value.isArray() ? value : List.of(value)).forEach(each::add);
    boolean areTables = kind == Setting.Kind.TABLE || kind == Setting.Kind.TABLES;
    boolean fits =
        switch (kind) {
          case TABLE -> value.isObject();
          case FOLDER -> value.isTextual();
          case INTEGER -> value.isIntegralNumber();
          default -> each.stream().allMatch(part -> part.isObject() == areTables);
        };
    if (!fits) {
      throw GpuException.usage(
          String.format("%s cannot be %s. %s", name, value, algorithm.setting(name).help()));
    }
    return kind == Setting.Kind.FOLDER
        ? value.asText()
        : kind.repeats || kind == Setting.Kind.COLUMNS ? each : value;
  }

  public void set(String name, Object value) {
    given.put(algorithm.setting(name).name(), value);
  }

  /** Takes {@code name=value}, as SQL writes a setting. */
  void parse(String text) {
    String[] parts = String.valueOf(text).split("=", 2);
    if (parts.length < 2) {
      throw GpuException.usage(
          String.format(
              "'%s' is no setting. Write each as 'name=value', such as 'workers=2'.", text));
    }
    Setting setting = algorithm.setting(parts[0].strip());
    given.merge(
        setting.name(),
        setting.parse(parts[1]),
        (first, second) -> {
          if (!setting.kind().repeats) {
            throw GpuException.usage(
                "The setting " + setting.name() + " is given twice. Remove one.");
          }
          List<Object> all = new ArrayList<>((List<?>) first);
          all.addAll((List<?>) second);
          return all;
        });
  }

  /**
   * Runs the gang, and returns its receipt.
   *
   * @param references gives a plan's reference to {@code input}, or to a table among the settings
   */
  public JsonNode run(
      Object input, String output, FunctionWithException<Object, JsonNode, Exception> references)
      throws InterruptedException {
    try {
      return launch(input, output, references);
    } catch (InterruptedException interruption) {
      throw interruption;
    } catch (Exception failure) {
      throw GpuException.among(failure, algorithm.name());
    }
  }

  private JsonNode launch(
      Object input, String output, FunctionWithException<Object, JsonNode, Exception> references)
      throws Exception {
    if (input == null || input.equals("") || output == null || output.isEmpty()) {
      throw GpuException.usage(
          algorithm.name() + " needs an input and an output, and one is empty or NULL. Name both.");
    }
    ObjectNode settings = algorithm.defaults().deepCopy();
    Map<String, Object> tables = new HashMap<>(Map.of("input", input));
    algorithm.settings().forEach(setting -> sort(setting, settings, tables));
    Placement placement = new Placement(take(settings, "device").asText(null), true, null);
    Integer workers = count(take(settings, "workers"), "workers", 1);
    Integer restarts = count(take(settings, "restarts"), "restarts", 0);
    boolean clearsCard = take(settings, "clears_card").asBoolean();

    boolean writesTable = algorithm.output().equals("table");
    ObjectNode call =
        Json.object()
            .put("algorithm", algorithm.name())
            .put("output", writesTable ? output : GpuOptions.absolute(output))
            .put("run", UUID.randomUUID().toString());
    call.put("restarts", restarts).set("settings", settings);
    call.set("change", Json.of(writesTable ? jobs.nextChange(output) : null));
    ObjectNode inputs = call.putObject("inputs");
    for (Map.Entry<String, Object> table : tables.entrySet()) {
      inputs.set(table.getKey(), references.apply(table.getValue()));
    }

    Configuration configuration = jobs.settings();
    ObjectNode sink = Plans.end("gang", Plans.RECEIPT).set("call", call);
    ObjectNode source = Plans.end("none", Plans.NO_COLUMNS);
    SessionSpec spec =
        Plans.edited(
            Plans.session(algorithm.name(), source, List.of(), sink, placement, configuration),
            plan ->
                ((ObjectNode) plan.get("worker")).put("gang", true).put("clears_card", clearsCard));
    int ranks = workers != null ? workers : new GangSize(jobs, placement, true).call();
    SessionSpec identified = new TableFolder(configuration).identifiedIn(spec);
    return new GangJob(jobs, algorithm.name(), null, identified, ranks, restarts).receipts().get(0);
  }

  private void sort(Setting setting, ObjectNode settings, Map<String, Object> tables) {
    String name = setting.name();
    if (!given.containsKey(name)) {
      if (setting.isRequired()) {
        throw GpuException.usage(
            String.format("%s needs the setting %s. %s", algorithm.name(), name, setting.help()));
      }
      return;
    }
    Object value = given.get(name);
    switch (setting.kind()) {
      case TABLE -> tables.put(name, value);
      case TABLES -> {
        for (int index = 0; index < ((List<?>) value).size(); index++) {
          tables.put(name + "[" + index + "]", ((List<?>) value).get(index));
        }
      }
      case FOLDER ->
          settings.put(name, value.equals("") ? "" : GpuOptions.absolute((String) value));
      default -> settings.set(name, Json.of(value));
    }
  }

  private static JsonNode take(ObjectNode settings, String name) {
    JsonNode value = settings.path(name);
    settings.remove(name);
    return value;
  }

  private static Integer count(JsonNode value, String name, int least) {
    if (!value.isNumber()) {
      return null;
    }
    if (!value.canConvertToInt() || value.asInt() < least) {
      throw GpuException.usage(
          String.format("%s must be a whole number of at least %d, not %s.", name, least, value));
    }
    return value.asInt();
  }
}

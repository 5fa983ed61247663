package org.flinkgpu.algorithms;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.flinkgpu.GpuException;
import org.flinkgpu.session.GpuOptions;
import org.flinkgpu.session.Json;

/**
 * An algorithm as Python declares it. {@code make declarations} writes {@code algorithms.json}.
 *
 * @param output {@code table}, or for a model's folder {@code model} where it is written and {@code
 *     trained} where it is read
 * @param defaults what the worker gets for the settings that a call leaves out
 */
public record Algorithm(
    String name, String help, String output, List<Setting> settings, JsonNode defaults) {

  static final List<Algorithm> ALL = read(Json.parse(GpuOptions.resource("algorithms.json")));

  public static Optional<Algorithm> named(String name) {
    return ALL.stream().filter(algorithm -> algorithm.name.equalsIgnoreCase(name)).findFirst();
  }

  static Algorithm require(String name) {
    List<String> names = ALL.stream().map(Algorithm::name).toList();
    return named(name)
        .orElseThrow(
            () ->
                GpuException.usage(
                    "There is no algorithm '" + name + "'. They are " + names + "."));
  }

  Setting setting(String wanted) {
    return settings.stream()
        .filter(setting -> setting.name().equals(wanted))
        .findFirst()
        .orElseThrow(
            () ->
                GpuException.usage(
                    String.format(
                        "%s has no setting '%s'. Its settings are %s, and CALL gpu.sys.help('%s')"
                            + " explains them.",
                        name, wanted, settings.stream().map(Setting::name).toList(), name)));
  }

  private static List<Algorithm> read(JsonNode declared) {
    List<Algorithm> algorithms = new ArrayList<>();
    for (JsonNode each : declared) {
      List<Setting> settings = new ArrayList<>();
      each.get("settings").forEach(setting -> settings.add(Setting.of(setting)));
      algorithms.add(
          new Algorithm(
              each.get("name").asText(),
              each.get("help").asText(),
              each.get("output").asText(),
              settings,
              each.get("defaults")));
    }
    return algorithms;
  }
}

package org.flinkgpu.sql.cache;

import java.io.IOException;
import java.io.OutputStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.concurrent.TimeUnit;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.utils.LogicalTypeParser;
import org.apache.flink.table.types.utils.TypeConversions;
import org.flinkgpu.GpuException;
import org.flinkgpu.jobs.Recovery;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.UserCode;
import org.flinkgpu.sql.calls.Plans;

/**
 * The named tables in the folder, for a catalog. Those of a local folder are read here, so that a
 * SQL client needs no Python. All else goes through {@code storage/catalog.py}.
 */
public final class StoredTables {
  private static final Pattern VERSION = Pattern.compile("(\\d+)\\.([0-9a-f-]+)");
  private static final int MOST_READS = 5;
  private static final int PYTHON_SECONDS = 120;

  private final ReadableConfig settings;

  public StoredTables(ReadableConfig settings) {
    this.settings = settings;
  }

  public List<String> names() {
    List<String> names = new ArrayList<>();
    Optional<Path> folder = new TableFolder(settings).path();
    if (folder.isEmpty()) {
      askPython("list", null).forEach(name -> names.add(name.asText()));
      return names;
    }
    try {
      for (String file : TableFolder.namesIn(folder.get().resolve("names"))) {
        if (file.matches("[0-9a-f]{32}\\.json")) {
          String name = read(folder.get().resolve("names").resolve(file)).path("name").asText();
          generationOf(folder.get(), name).ifPresent(generation -> names.add(name));
        }
      }
    } catch (IOException failure) {
      throw unreadable(failure);
    }
    return names;
  }

  /** The table's columns and key. */
  public Optional<Schema> schemaOf(String name) {
    Optional<Path> folder = new TableFolder(settings).path();
    return (folder.isEmpty()
            ? Optional.of(askPython("describe", name)).filter(JsonNode::isObject)
            : manifestOf(folder.get(), name))
        .map(StoredTables::schemaIn);
  }

  public void drop(String name) {
    remove("drop", name);
  }

  void truncate(String name) {
    remove("truncate", name);
  }

  private void remove(String request, String name) {
    if (!Recovery.isRepeating()) {
      askPython(request, name);
    }
  }

  /** The schema that a manifest describes. */
  public static Schema schemaIn(JsonNode manifest) {
    Schema.Builder schema = Schema.newBuilder();
    for (JsonNode column : manifest.path("columns")) {
      LogicalType type =
          LogicalTypeParser.parse(
              column.path("type").asText(), Thread.currentThread().getContextClassLoader());
      schema.column(column.path("name").asText(), TypeConversions.fromLogicalToDataType(type));
    }
    List<String> key = new ArrayList<>();
    manifest.path("key").forEach(name -> key.add(name.asText()));
    return (key.isEmpty() ? schema : schema.primaryKey(key)).build();
  }

  private static Optional<JsonNode> manifestOf(Path folder, String name) {
    for (int reads = 1; ; reads++) {
      try {
        Optional<Path> home =
            generationOf(folder, name).map(folder.resolve("generations")::resolve);
        return home.isEmpty()
            ? Optional.empty()
            : Optional.of(read(home.get().resolve("manifest.json")));
      } catch (IOException failure) {
        // Without a lease, a version may go between the two steps.
        if (reads == MOST_READS) {
          throw unreadable(failure);
        }
      }
    }
  }

  private static Optional<String> generationOf(Path folder, String name) throws IOException {
    String hash = UserCode.digest(name).substring(0, 32);
    Optional<String> newest =
        TableFolder.namesIn(folder.resolve("versions").resolve(hash)).stream()
            .map(VERSION::matcher)
            .filter(Matcher::matches)
            .max(Comparator.comparingLong(version -> Long.parseLong(version.group(1))))
            .map(version -> version.group(2));
    Path pointer = folder.resolve("names").resolve(hash + ".json");
    if (newest.isEmpty() && Files.exists(pointer)) { // Format 1 has no versions.
      newest = Optional.of(read(pointer).path("generation").asText());
    }
    return newest.filter(
        generation -> generation.matches("[0-9a-f-]+") && !generation.matches("0+"));
  }

  private static JsonNode read(Path file) throws IOException {
    try {
      return Json.parse(Files.readString(file));
    } catch (UncheckedIOException damaged) {
      throw new IOException(file + " is damaged", damaged);
    }
  }

  private JsonNode askPython(String request, String name) {
    Map<String, String> options = settings.toMap();
    String python =
        Stream.of(
                Plans.clientNeeds(settings).path("client").asText(null),
                options.get("python.client.executable"),
                options.get("gpu.python.executable"),
                options.getOrDefault("python.executable", "python3"))
            .filter(Objects::nonNull)
            .findFirst()
            .orElseThrow();
    ObjectNode question = Json.object().put("request", request).put("name", name);
    question.put("folder", new TableFolder(settings).setting());
    JsonNode answer;
    try {
      Process process =
          new ProcessBuilder(python, "-m", "flink_gpu.storage.catalog")
              .redirectError(ProcessBuilder.Redirect.INHERIT)
              .start();
      process
          .onExit()
          .orTimeout(PYTHON_SECONDS, TimeUnit.SECONDS)
          .whenComplete(
              (ended, late) -> {
                if (late != null) {
                  process.destroyForcibly();
                }
              });
      try (OutputStream input = process.getOutputStream()) {
        input.write(question.toString().getBytes(StandardCharsets.UTF_8));
      }
      answer =
          Json.parse(new String(process.getInputStream().readAllBytes(), StandardCharsets.UTF_8));
    } catch (IOException | UncheckedIOException failure) {
      answer = Json.object();
    }
    if (answer.has("error")) {
      throw GpuException.storage(answer.get("error").asText());
    }
    if (!answer.has("value")) {
      throw GpuException.setup(
          String.format(
              "To drop or truncate a persisted table, or to list those at a URI, the client runs flink-gpu in"
                  + " '%s', which gave no answer. Set python.client.executable to a Python that has it.",
              python));
    }
    return answer.get("value");
  }

  private static GpuException unreadable(IOException failure) {
    return GpuException.storage("The persisted tables cannot be read: " + failure + ".");
  }
}

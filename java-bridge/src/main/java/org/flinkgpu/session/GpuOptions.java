package org.flinkgpu.session;

import java.io.IOException;
import java.io.InputStream;
import java.io.Serializable;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.util.TimeUtils;
import org.flinkgpu.GpuException;

/** The {@code gpu.} options of a job. They are declared in {@code runtime/options.json}. */
public final class GpuOptions implements Serializable {
  private static final long serialVersionUID = 1L;
  private static final JsonNode DECLARED = Json.parse(resource("options.json"));

  /** The version of this jar, which a worker's package must match. */
  public static final String VERSION = resource("version.txt").strip();

  private final TreeMap<String, String> values;

  private GpuOptions(TreeMap<String, String> values) {
    this.values = values;
  }

  public static GpuOptions from(Configuration configuration) {
    TreeMap<String, String> values = new TreeMap<>();
    for (String key : configuration.keySet()) {
      if (!key.startsWith("gpu.")) {
        continue;
      }
      if (!DECLARED.has(key)) {
        throw GpuException.usage(
            "Unknown option '" + key + "'. The options are listed in docs/configuration.md.");
      }
      values.put(key, configuration.getString(key, null));
    }
    return new GpuOptions(values);
  }

  /** These options, completed by those that a TaskManager was started with. */
  public GpuOptions orElse(GpuOptions fallback) {
    TreeMap<String, String> merged = new TreeMap<>(fallback.values);
    merged.putAll(values);
    return new GpuOptions(merged);
  }

  /** Workers may have another current directory than this JVM. */
  GpuOptions withAbsolutePaths() {
    TreeMap<String, String> absolute = new TreeMap<>(values);
    for (String key : List.of("gpu.persist.dir", "gpu.ring.dir")) {
      absolute.computeIfPresent(key, (unused, location) -> absolute(location.strip()));
    }
    return new GpuOptions(absolute);
  }

  /** The location as any process would find it. A URI or a path from {@code ~} stays as it is. */
  public static String absolute(String location) {
    boolean asGiven = location.contains("://") || location.startsWith("~");
    return asGiven ? location : Path.of(location).toAbsolutePath().toString();
  }

  public boolean flag(String key) {
    if (!get(key).strip().matches("(?i)true|false")) {
      throw GpuException.usage(
          "Option '" + key + "' is '" + get(key) + "', but must be 'true' or 'false'.");
    }
    return Boolean.parseBoolean(get(key).strip());
  }

  /** The option's value or default; null where it has neither. */
  public String get(String key) {
    return values.getOrDefault(key, DECLARED.get(key).path("default").asText(null));
  }

  public Duration duration(String key) {
    try {
      return TimeUtils.parseDuration(get(key));
    } catch (IllegalArgumentException invalid) {
      throw GpuException.usage(
          "Option '" + key + "' is '" + get(key) + "', but must be a duration such as '30 s'.");
    }
  }

  /** The options that were set. */
  public Map<String, String> toMap() {
    return Collections.unmodifiableMap(values);
  }

  /** A file of this jar. */
  public static String resource(String name) {
    try (InputStream stream = GpuOptions.class.getResourceAsStream("/org/flinkgpu/" + name)) {
      return new String(stream.readAllBytes(), StandardCharsets.UTF_8);
    } catch (IOException failure) {
      throw new UncheckedIOException(failure);
    }
  }
}

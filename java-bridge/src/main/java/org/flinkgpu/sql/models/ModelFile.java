package org.flinkgpu.sql.models;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.FileVisitOption;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.BasicFileAttributes;
import java.util.Locale;
import java.util.UUID;
import java.util.stream.Stream;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.types.logical.ArrayType;
import org.apache.flink.table.types.logical.LogicalTypeFamily;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.GpuException;
import org.flinkgpu.session.Dependencies;
import org.flinkgpu.session.GpuOptions;
import org.flinkgpu.session.Json;
import org.flinkgpu.sql.calls.Plans;
import org.flinkgpu.sql.calls.Stage;

/** The kinds of stored model that workers load. They are in {@code worker/serving/}. */
public enum ModelFile {
  WEIGHTS("tensors:WeightMatrix", "torch"),
  TORCH_EXPORT("tensors:ExportedProgram", "torch"),
  ONNX("tensors:OnnxModel", "torch"),
  HUGGINGFACE("text:TextEncoder", "torch"),
  // A recommender also scores rows with NULLs and ragged lists.
  TRAINED("trained:TrainedModel", "arrow");

  private final String loader;
  private final String library;

  ModelFile(String loader, String library) {
    this.loader = "flink_gpu.worker.serving." + loader;
    this.library = library;
  }

  public static ModelFile named(String option) {
    return valueOf(option.toUpperCase(Locale.ROOT).replace('-', '_'));
  }

  /** The option of {@code CREATE MODEL} that names such a model. */
  public String option() {
    return name().toLowerCase(Locale.ROOT).replace('_', '-');
  }

  /** The stage that applies the model at {@code path} to {@code inputs}. */
  public Stage stage(
      String name, String path, RowType inputs, RowType outputs, ReadableConfig settings) {
    if (path.isBlank()) {
      throw GpuException.usage(name + " has an empty path. Give the path of the model.");
    }
    if (this == WEIGHTS && (inputs.getFieldCount() != 1 || outputs.getFieldCount() != 1)) {
      throw GpuException.usage(
          name + " is a weight matrix, so it needs one input vector and one output column.");
    }
    if (this == HUGGINGFACE && !isTextToVector(inputs, outputs)) {
      throw GpuException.usage(
          name + " embeds text, so it needs one STRING input and one ARRAY<FLOAT> output.");
    }
    String given = path.replaceFirst("^file:(//)?", "");
    // The workers' current directory holds the archives, and a worker knows only one version of
    // them.
    boolean isShipped = Dependencies.isInArchive(given, Configuration.fromMap(settings.toMap()));
    boolean isOnHub =
        this == HUGGINGFACE
            && given.matches("\\w[\\w.-]*(/[\\w.-]+)?")
            && !Files.exists(Path.of(given));
    String location = isShipped || isOnHub ? given : GpuOptions.absolute(given);
    String version = isShipped || isOnHub ? "" : version(location);
    ObjectNode constants = Json.object().put("path", location).put("version", version);
    constants.set("inputs", Plans.columns(inputs));
    constants.set("outputs", Plans.columns(outputs));
    return Stage.builtIn(name, loader, library, inputs.getFieldNames(), outputs, constants);
  }

  private static boolean isTextToVector(RowType inputs, RowType outputs) {
    return inputs.getFieldCount() == 1
        && inputs.getTypeAt(0).is(LogicalTypeFamily.CHARACTER_STRING)
        && outputs.getFieldCount() == 1
        && outputs.getTypeAt(0) instanceof ArrayType vector
        && vector.getElementType().is(LogicalTypeFamily.APPROXIMATE_NUMERIC);
  }

  /** Workers keep a model between jobs, and load it again when this changes. */
  private static String version(String location) {
    // A trained model's model.json changes with all of its other files.
    Path path = Path.of(location);
    Path summary = path.resolve("model.json");
    try (Stream<Path> files =
        Files.walk(Files.exists(summary) ? summary : path, 2, FileVisitOption.FOLLOW_LINKS)) {
      StringBuilder version = new StringBuilder();
      for (Path each : files.sorted().toList()) {
        BasicFileAttributes file = Files.readAttributes(each, BasicFileAttributes.class);
        version.append(file.fileKey() + " " + file.size() + " " + file.lastModifiedTime() + "\n");
      }
      return version.toString();
    } catch (IOException | UncheckedIOException onlyWorkersSeeIt) {
      return UUID.randomUUID().toString();
    }
  }
}

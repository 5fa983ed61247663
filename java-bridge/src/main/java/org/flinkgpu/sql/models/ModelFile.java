package org.flinkgpu.sql.models;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.BasicFileAttributes;
import java.util.List;
import java.util.UUID;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.GpuException;
import org.flinkgpu.session.Json;
import org.flinkgpu.sql.calls.Plans;
import org.flinkgpu.sql.calls.Stage;

/** The kinds of model that workers load from a path. They are in {@code worker/serving.py}. */
public enum ModelFile {
  WEIGHTS("WeightMatrix"),
  TORCH_EXPORT("ExportedProgram"),
  TRAINED("TrainedModel");

  private final String loader;

  ModelFile(String loader) {
    this.loader = "flink_gpu.worker.serving:" + loader;
  }

  /** The stage that applies the model at {@code path} to {@code inputs}. */
  public Stage stage(String name, String path, RowType inputs, RowType outputs) {
    if (path.isBlank()) {
      throw GpuException.usage(name + " has an empty path. Give the path of the model.");
    }
    if (this == WEIGHTS && (inputs.getFieldCount() != 1 || outputs.getFieldCount() != 1)) {
      throw GpuException.usage(
          name + " is a weight matrix, so it needs one input vector and one output column.");
    }
    String location = absolute(path);
    ObjectNode constants = Json.object().put("path", location).put("version", version(location));
    constants.set("inputs", Plans.columns(inputs));
    constants.set("outputs", Plans.columns(outputs));
    List<String> names = inputs.getFieldNames();
    // A recommender also scores rows with NULLs and ragged lists.
    String library = this == TRAINED ? "arrow" : "torch";
    return Stage.builtIn(name, loader, library, names, outputs, constants);
  }

  private static String absolute(String path) {
    String local = path.replaceFirst("^file:(//)?", "");
    boolean asGiven = local.contains("://") || local.startsWith("~");
    return asGiven ? local : Path.of(local).toAbsolutePath().toString();
  }

  /** Workers keep a model between jobs, and load it again when this changes. */
  private static String version(String location) {
    try {
      Path path = Path.of(location);
      BasicFileAttributes file =
          Files.readAttributes(
              Files.isDirectory(path) ? path.resolve("model.json") : path,
              BasicFileAttributes.class);
      return file.fileKey() + " " + file.size() + " " + file.lastModifiedTime();
    } catch (IOException onlyWorkersSeeIt) {
      return UUID.randomUUID().toString();
    }
  }
}

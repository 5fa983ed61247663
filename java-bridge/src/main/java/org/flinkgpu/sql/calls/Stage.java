package org.flinkgpu.sql.calls;

import java.util.List;
import java.util.Map;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.GpuException;
import org.flinkgpu.session.Blob;
import org.flinkgpu.session.Json;

/**
 * A Python function that gives one result for each row, as {@code worker/plan.py} describes it.
 *
 * @param name what errors and Flink's job graph call it
 * @param function {@code package.module:name}
 * @param library the kind of arrays that it takes
 * @param constants its keyword arguments
 * @param blobs more keyword arguments, as bytes
 * @param trusted whether it is a built-in, which needs no copies of its inputs
 * @param keep whether the user's instance serves later jobs too
 */
public record Stage(
    String name,
    String function,
    String library,
    List<String> inputs,
    RowType outputs,
    JsonNode constants,
    Map<String, byte[]> blobs,
    boolean trusted,
    boolean keep,
    Batching batching) {

  private static final String DOTTED = "[\\p{L}_][\\p{L}\\p{N}_]*(\\.[\\p{L}_][\\p{L}\\p{N}_]*)*";

  /** A function of the user's. */
  public static Stage python(
      String function,
      String library,
      List<String> inputs,
      RowType outputs,
      JsonNode constants,
      boolean keep) {
    if (!function.matches(DOTTED + ":" + DOTTED)) {
      throw GpuException.usage(
          "'" + function + "' names no Python function. Write it as package.module:name.");
    }
    if (!List.of("array", "torch", "pandas", "arrow").contains(library)) {
      throw GpuException.usage(
          "Unknown library '" + library + "'. Use 'array', 'torch', 'pandas' or 'arrow'.");
    }
    return new Stage(
        function,
        function,
        library,
        inputs,
        outputs,
        constants,
        Map.of(),
        false,
        keep,
        Batching.DEFAULT);
  }

  /** A function of this package that takes no blobs. */
  public static Stage builtIn(
      String name,
      String function,
      String library,
      List<String> inputs,
      RowType outputs,
      JsonNode constants) {
    return new Stage(
        name,
        function,
        library,
        inputs,
        outputs,
        constants,
        Map.of(),
        true,
        false,
        Batching.DEFAULT);
  }

  /** This stage with other batches. Its outputs become {@code all}, which has the error column. */
  public Stage with(Batching other, RowType all) {
    return new Stage(name, function, library, inputs, all, constants, blobs, trusted, keep, other);
  }

  /** Refuses outputs that could not hold the NULL of a row that the function does not see. */
  public void requireNullableOutputs() {
    for (RowType.RowField output : outputs.getFields()) {
      if (!output.getType().isNullable() && (!library.equals("arrow") || batching.nullOnError())) {
        throw GpuException.usage(
            String.format(
                "Output '%s' is declared NOT NULL, but a row with a NULL input gets NULL outputs."
                    + " Remove NOT NULL.",
                output.getName()));
      }
    }
  }

  /** The stage's JSON. Its blobs are added to {@code planBlobs}. */
  ObjectNode toJson(List<Blob> planBlobs) {
    ObjectNode json =
        Json.object()
            .put("name", name)
            .put("function", function)
            .put("library", library)
            .put("trusted", trusted)
            .put("keep", keep)
            .put("batch_size", batching.size())
            .put("on_error", batching.nullOnError() ? "null" : "raise")
            .put("error_column", batching.errorColumn());
    json.set("inputs", Json.of(inputs));
    json.set("outputs", Plans.columns(outputs));
    json.set("constants", constants);
    ObjectNode positions = json.putObject("blobs");
    blobs.forEach(
        (key, blob) -> {
          positions.put(key, planBlobs.size());
          planBlobs.add(Blob.of(blob));
        });
    return json;
  }
}

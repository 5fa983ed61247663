package org.flinkgpu.api;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.VarCharType;
import org.flinkgpu.GpuException;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Batching;
import org.flinkgpu.sql.calls.Placement;
import org.flinkgpu.sql.calls.Plans;
import org.flinkgpu.sql.calls.Stage;
import org.flinkgpu.sql.models.Following;
import org.flinkgpu.sql.models.ModelFile;

/**
 * What {@link Gpu#mapBatches} applies: a Python function or a stored model, with its columns. A row
 * with a NULL input is not shown to it, and gets NULL outputs.
 *
 * <pre>{@code
 * BatchFunction.python("scoring:scale")
 *     .inputs("vector")
 *     .output("scaled", DataTypes.ARRAY(DataTypes.FLOAT()))
 *     .constant("factor", 2)
 * }</pre>
 */
public final class BatchFunction {
  private final String target;
  private final ModelFile file;
  private final List<RowType.RowField> outputs = new ArrayList<>();
  private final ObjectNode constants = Json.object();
  private List<String> inputs = List.of();
  private String library = "array";
  private boolean keep;
  private String uid;
  private Batching batching = Batching.DEFAULT;
  private Following following = Following.NONE;
  private Placement placement = Placement.on(null);

  private BatchFunction(String target, ModelFile file) {
    this.target = target;
    this.file = file;
  }

  /**
   * A Python function or class, as {@code package.module:name}. The option {@code python.files}
   * ships its module.
   */
  public static BatchFunction python(String function) {
    return new BatchFunction(function, null);
  }

  /** A file of {@code torch.export.save}, at a path that every TaskManager sees. */
  public static BatchFunction torchExport(String path) {
    return new BatchFunction(path, ModelFile.TORCH_EXPORT);
  }

  /** An ONNX file, at a path that every TaskManager sees. */
  public static BatchFunction onnx(String path) {
    return new BatchFunction(path, ModelFile.ONNX);
  }

  /** A text encoder: its name on the Hugging Face Hub, or a folder that every TaskManager sees. */
  public static BatchFunction huggingFace(String model) {
    return new BatchFunction(model, ModelFile.HUGGINGFACE);
  }

  /** The folder of a model that flink-gpu trained, at a path that every TaskManager sees. */
  public static BatchFunction trained(String folder) {
    return new BatchFunction(folder, ModelFile.TRAINED);
  }

  /** The columns that it takes, in order. */
  public BatchFunction inputs(String... columns) {
    inputs = List.of(columns);
    return this;
  }

  /** Adds a column that it returns. One of the same name in the input is replaced. */
  public BatchFunction output(String name, DataType type) {
    if (outputs.stream().anyMatch(output -> output.getName().equals(name))) {
      throw GpuException.usage("The output '" + name + "' is declared twice.");
    }
    outputs.add(new RowType.RowField(name, type.getLogicalType()));
    return this;
  }

  /** A keyword argument of a Python function: a number, string, boolean, array, list or map. */
  public BatchFunction constant(String name, Object value) {
    requirePython("constants");
    constants.set(name, Json.of(value));
    return this;
  }

  /**
   * What a Python function takes: {@code array} (the default), {@code torch}, {@code pandas} or
   * {@code arrow}.
   */
  public BatchFunction library(String name) {
    requirePython("library");
    library = name;
    return this;
  }

  /** {@code auto}, {@code cpu}, {@code cuda} or {@code cuda:N}. Unset, {@code gpu.device}. */
  public BatchFunction device(String name) {
    placement = new Placement(name, placement.isolated(), null);
    return this;
  }

  /** Gives each subtask a process of its own, for code that holds the GIL or may crash. */
  public BatchFunction isolated() {
    placement = new Placement(placement.device(), true, null);
    return this;
  }

  /** Lets later jobs use the same instance of a Python class, with whatever it has loaded. */
  public BatchFunction keep() {
    requirePython("keep()");
    keep = true;
    return this;
  }

  /** Gives it exactly this many rows at once, except at the end of the input or at a flush. */
  public BatchFunction batchSize(int rows) {
    batching = new Batching(rows, batching.nullOnError(), batching.errorColumn());
    return this;
  }

  /** Gives a row that it fails on NULL outputs, instead of failing the job. */
  public BatchFunction nullOnError() {
    return nullOnError(null);
  }

  /** Also adds a STRING column, which holds the error of such a row. */
  public BatchFunction nullOnError(String errorColumn) {
    batching = new Batching(batching.size(), true, errorColumn);
    return this;
  }

  /** Has a trained model move to a new version of its folder within this time. */
  public BatchFunction refresh(Duration interval) {
    return following(new Following(interval, following.versionColumn()));
  }

  /** Adds a BIGINT column, which holds the version of the trained model that scored each row. */
  public BatchFunction versionColumn(String name) {
    return following(new Following(following.refresh(), name)).output(name, DataTypes.BIGINT());
  }

  /** Flink's uid for its operator. */
  public BatchFunction uid(String id) {
    uid = id;
    return this;
  }

  /** The session that applies it to rows of the type {@code available}. */
  SessionSpec session(RowType available, ReadableConfig settings) {
    if (inputs.isEmpty() || outputs.isEmpty()) {
      throw GpuException.usage(name() + " needs both inputs(...) and output(...).");
    }
    RowType read = Plans.select(available, inputs);
    RowType returned = new RowType(false, outputs);
    if (file != null && read.getFieldCount() < inputs.size()) {
      throw GpuException.usage("The inputs " + inputs + " repeat. Select the column twice.");
    }
    List<RowType.RowField> all = new ArrayList<>(outputs);
    if (batching.errorColumn() != null) {
      if (returned.getFieldIndex(batching.errorColumn()) >= 0) {
        throw GpuException.usage(
            "The error column '" + batching.errorColumn() + "' is an output too. Rename it.");
      }
      all.add(new RowType.RowField(batching.errorColumn(), VarCharType.STRING_TYPE));
    }
    Stage plain =
        file == null
            ? Stage.python(target, library, inputs, returned, constants, keep)
            : file.stage("Model " + name(), target, read, returned, settings);
    following.addTo(plain);
    Stage stage = plain.with(batching, new RowType(false, all));
    stage.requireNullableOutputs();
    return Plans.edited(
        Plans.mapping(available, stage, placement, settings), plan -> plan.put("uid", uid));
  }

  /** The target for messages and operators' names: a URI without its credentials and options. */
  private String name() {
    return target.replaceFirst("^(\\w+://)(?:[^?]*@)?([^?]*).*", "$1$2");
  }

  private BatchFunction following(Following other) {
    if (file != ModelFile.TRAINED) {
      throw GpuException.usage("Only a trained(...) model has versions. Remove the call.");
    }
    following = other;
    return this;
  }

  private void requirePython(String setting) {
    if (file != null) {
      throw GpuException.usage("A stored model takes no " + setting + ". Remove the call.");
    }
  }
}

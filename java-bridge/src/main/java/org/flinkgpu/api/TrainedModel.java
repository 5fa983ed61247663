package org.flinkgpu.api;

import java.util.ArrayList;
import java.util.List;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.utils.LogicalTypeParser;

/** The model that an algorithm has left in a folder, and the figures of its training. */
public final class TrainedModel extends Figures {
  private final Gpu gpu;
  private final String folder;
  private final List<String> inputs = new ArrayList<>();
  private final List<String> labels = new ArrayList<>();
  private final DataType prediction;

  TrainedModel(Gpu gpu, String folder, JsonNode receipt) {
    super(receipt);
    this.gpu = gpu;
    this.folder = folder;
    receipt.get("inputs").forEach(column -> inputs.add(column.asText()));
    String type = receipt.get("predicts").asText();
    prediction = DataTypes.of(LogicalTypeParser.parse(type, getClass().getClassLoader()));
    receipt.path("labels").forEach(label -> labels.add(label.asText()));
  }

  public String folder() {
    return folder;
  }

  /**
   * The table's columns, plus {@code output}: each row's cluster, coordinates, fitted value or
   * score. It reads the columns that training did. Lazy, and fit for streams. Of several labels,
   * each gets a column such as {@code score_clicked}.
   */
  public Table predict(Table table, String output) {
    return gpu.mapBatches(table, function(output));
  }

  /** The same as a function, for {@link GpuStreams} or to choose its device. */
  public BatchFunction function(String output) {
    BatchFunction function = BatchFunction.trained(folder).inputs(inputs.toArray(String[]::new));
    labels.forEach(label -> function.output(output + "_" + label, prediction));
    return labels.isEmpty() ? function.output(output, prediction) : function;
  }
}

package org.flinkgpu;

import org.apache.flink.FlinkVersion;
import org.apache.flink.api.common.RuntimeExecutionMode;
import org.apache.flink.configuration.ExecutionOptions;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.streaming.api.datastream.DataStream;

/** Where Flink 2.2 behaves unlike 2.3. Methods that differ are in {@link FlinkInternals}. */
public final class Flink22 {
  private Flink22() {}

  public static boolean isRunning() {
    return FlinkVersion.current().toString().equals("2.2");
  }

  /**
   * A table source's rows, for the planner. That of 2.2 renames their last step, though scans are
   * found and state is matched by name. So it gets a union of one stream, which is no operator.
   */
  @SuppressWarnings("unchecked")
  public static <T> DataStream<T> keepingName(DataStream<T> rows) {
    if (!isRunning()) {
      return rows;
    }
    DataStream<T> union = rows.union();
    // The planner sets its type too, which Flink refuses once the constructor has read it.
    FlinkInternals.IS_TYPE_USED.set(union.getTransformation(), false);
    return union;
  }

  /** Its planner has no rule for ML_PREDICT in batch mode, and would only say that it lacks one. */
  public static void requirePredict(ReadableConfig settings) {
    if (isRunning() && settings.get(ExecutionOptions.RUNTIME_MODE) == RuntimeExecutionMode.BATCH) {
      throw GpuException.usage(
          "Flink 2.2 runs ML_PREDICT only in streaming mode. Create the model in the catalog gpu and call it as a function, as in SELECT gpu.sys.my_model(x), or use streaming mode or Flink 2.3.");
    }
  }
}

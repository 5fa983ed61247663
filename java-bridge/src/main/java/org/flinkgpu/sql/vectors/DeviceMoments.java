package org.flinkgpu.sql.vectors;

import java.util.List;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.logical.ArrayType;
import org.apache.flink.table.types.logical.DoubleType;
import org.apache.flink.table.types.logical.IntType;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.VarBinaryType;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.Session;
import org.flinkgpu.session.SessionMetrics;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.session.Targets;
import org.flinkgpu.sql.calls.Placement;
import org.flinkgpu.sql.calls.Plans;
import org.flinkgpu.sql.calls.Stage;
import org.flinkgpu.sql.calls.Subtask;

/** Has the worker sum one block of rows at a time. The sums themselves stay in Flink's state. */
final class DeviceMoments implements AutoCloseable {
  static final int LARGEST_BLOCK_BYTES = 8 << 20;

  private static final LogicalType DOUBLES = new ArrayType(new DoubleType());
  private static final RowType BLOCK =
      Plans.row(
          List.of("block", "width"), new VarBinaryType(VarBinaryType.MAX_LENGTH), new IntType());
  private static final RowType SUMS =
      Plans.row(List.of("origin", "sum", "products"), DOUBLES, DOUBLES, DOUBLES);

  private final Subtask subtask;
  private final Session session;
  private RowData answer;
  private boolean broken;

  DeviceMoments(Subtask subtask, String name, boolean floats, boolean centered) throws Exception {
    this.subtask = subtask;
    Stage stage =
        Stage.builtIn(
            name,
            "flink_gpu.worker.aggregates:BlockMoments",
            "arrow",
            BLOCK.getFieldNames(),
            SUMS,
            Json.object().put("dtype", floats ? "float32" : "float64").put("centered", centered));
    SessionSpec spec = Plans.call(BLOCK, stage, Placement.on(null), settings(subtask));
    session = subtask.open(spec, BLOCK, batch -> answer = batch.row(0));
    SessionMetrics.register(subtask.context().getMetricGroup().addGroup(name), session);
  }

  /** The totals of {@code rows} vectors, which lie one after another in {@code block}. */
  Totals sum(byte[] block, int rows, int width) throws Exception {
    broken = true;
    session.append(GenericRowData.of(block, width));
    session.drain();
    broken = false;
    Totals totals = new Totals();
    totals.width = width;
    totals.count = rows;
    totals.origin = doubles(0);
    totals.sum = doubles(1);
    totals.products = doubles(2);
    answer = null;
    return totals;
  }

  @Override
  public void close() throws Exception {
    try (session) {
      if (!broken) {
        session.finish();
        SessionMetrics.accumulate(subtask.context(), session);
      }
    }
  }

  private double[] doubles(int column) {
    return answer.getArray(column).toDoubleArray();
  }

  /** The planner shows an aggregate no options, so they are the running job's. */
  private static Configuration settings(Subtask subtask) {
    Configuration settings = new Configuration(subtask.context().getJobConfiguration());
    if (!Targets.isEmbedded(settings)) {
      settings.removeKey("python.files"); // They are paths on the client.
    }
    settings.setString("gpu.ring.slots", "1");
    settings.setString("gpu.batch.size", Integer.toString(LARGEST_BLOCK_BYTES));
    return settings;
  }
}

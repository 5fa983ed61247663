package org.flinkgpu.routing;

import java.util.List;
import java.util.Map;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.PipelineOptions;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.api.TableConfig;
import org.apache.flink.table.functions.python.PythonFunction;
import org.apache.flink.table.types.logical.LogicalType;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Batching;
import org.flinkgpu.sql.calls.Placement;
import org.flinkgpu.sql.calls.Plans;
import org.flinkgpu.sql.calls.Stage;

/**
 * The session that runs PyFlink's own pandas UDFs. Its stage is {@code operators/pandas_udfs.py}.
 */
final class PandasUdfs {
  private static final String BATCH_SIZE = "python.fn-execution.arrow.batch.size";

  private PandasUdfs() {}

  /** {@code expression} is a tree of calls, whose pickled functions are the {@code blobs}. */
  static SessionSpec session(
      PythonFunction outermost,
      JsonNode expression,
      Map<String, byte[]> blobs,
      LogicalType type,
      Configuration settings) {
    TableConfig tables = TableConfig.getDefault();
    tables.addConfiguration(settings);
    ObjectNode constants =
        Json.object()
            .put("result", type.asSerializableString())
            .put("zone", tables.getLocalTimeZone().getId());
    constants.set("expression", expression);
    constants.set(
        "parameters",
        Json.of(settings.getOptional(PipelineOptions.GLOBAL_JOB_PARAMETERS).orElse(Map.of())));
    Stage stage =
        new Stage(
            outermost.toString(),
            "flink_gpu.operators.pandas_udfs:PandasUdf",
            "arrow",
            List.of(),
            Plans.row(List.of("result"), type),
            constants,
            blobs,
            true,
            false,
            new Batching(Integer.valueOf(settings.getString(BATCH_SIZE, "1000")), false, null));
    // As in PyFlink, a subtask has its own process and its own instances.
    SessionSpec spec = Plans.template(stage, new Placement(null, true, null));
    return Plans.edited(spec, plan -> ((ObjectNode) plan.at("/stages/0")).put("is_pyflinks", true));
  }
}

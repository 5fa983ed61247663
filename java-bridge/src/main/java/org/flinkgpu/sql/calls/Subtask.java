package org.flinkgpu.sql.calls;

import org.apache.flink.api.common.functions.RuntimeContext;
import org.apache.flink.streaming.api.operators.StreamingRuntimeContext;
import org.apache.flink.table.functions.FunctionContext;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.session.Session;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.session.TaskIdentity;

/**
 * The subtask that a function runs in. Flink shows functions neither the TaskManager's settings nor
 * the job's accumulators, so this takes the operator's context out of its wrappers.
 */
public record Subtask(StreamingRuntimeContext context) {
  public static Subtask of(FunctionContext context) {
    return of(FlinkInternals.FUNCTION_RUNTIME.<RuntimeContext>of(context));
  }

  public static Subtask of(RuntimeContext context) {
    return context instanceof StreamingRuntimeContext operator
        ? new Subtask(operator)
        : of(FlinkInternals.ASYNC_RUNTIME.<RuntimeContext>of(context));
  }

  public Session open(SessionSpec spec, RowType inputType, Session.Listener listener)
      throws Exception {
    return Session.open(spec, inputType, TaskIdentity.of(context), listener);
  }
}

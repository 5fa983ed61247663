package org.flinkgpu.sql.models;

import java.util.Arrays;
import java.util.Collection;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.functions.AsyncPredictFunction;
import org.apache.flink.table.functions.FunctionContext;
import org.apache.flink.table.functions.SpecializedFunction;
import org.apache.flink.table.functions.UserDefinedFunction;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.operators.Calls;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.AsyncCall;
import org.flinkgpu.sql.calls.Batcher;
import org.flinkgpu.sql.calls.Plans;
import org.flinkgpu.sql.calls.Subtask;

/** {@code ML_PREDICT}: on the ring operator where the job is routed, and else on Flink's own. */
public final class GpuPredictFunction extends AsyncPredictFunction
    implements SpecializedFunction, AsyncCall {
  private static final long serialVersionUID = 1L;

  private final SessionSpec spec;
  private final RowType arguments;
  private final int inFlight;
  private final List<Calls.Argument> columns;
  private transient Batcher batcher;

  GpuPredictFunction(
      SessionSpec spec, RowType arguments, int inFlight, List<Calls.Argument> columns) {

    this.spec = spec;
    this.arguments = arguments;
    this.inFlight = inFlight;
    this.columns = columns;
  }

  @Override
  public UserDefinedFunction specialize(SpecializedContext context) {
    RowType actual =
        Plans.row(arguments.getFieldNames(), context.getCallContext().getArgumentDataTypes());
    return new GpuPredictFunction(
        Plans.converting(spec, actual, arguments),
        actual,
        inFlight,
        AsyncCall.argumentsOf(context.getCallContext()));
  }

  @Override
  public Calls onTheRing(boolean isOuter) {
    SessionSpec session = spec;
    int[][] outputs = new int[session.receivedType().getFieldCount()][];
    Arrays.setAll(outputs, output -> new int[] {columns.size() + output});
    return Calls.single(session, subtask -> session, arguments, columns, Calls.appending(outputs));
  }

  @Override
  public void open(FunctionContext context) throws Exception {
    batcher = new Batcher(Subtask.of(context), spec, arguments, inFlight, List::of);
  }

  /** Overridden to spare each row a second future, and each error a dump of its row. */
  @Override
  public void eval(CompletableFuture<Collection<RowData>> result, Object... values) {
    batcher.submit(GenericRowData.of(values), result);
  }

  @Override
  public CompletableFuture<Collection<RowData>> asyncPredict(RowData row) {
    CompletableFuture<Collection<RowData>> result = new CompletableFuture<>();
    batcher.submit(row, result);
    return result;
  }

  @Override
  public void close() throws Exception {
    if (batcher != null) {
      batcher.close();
    }
  }
}

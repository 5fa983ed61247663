package org.flinkgpu.sql.calls;

import java.util.ArrayList;
import java.util.List;
import org.apache.flink.table.types.inference.CallContext;
import org.apache.flink.table.types.logical.LogicalType;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.operators.Calls;

/**
 * The function of an {@code ML_PREDICT} or {@code VECTOR_SEARCH}, whose operator may be replaced.
 */
public interface AsyncCall {
  /** The same work for the ring operator. With {@code isOuter}, a row without results is kept. */
  Calls onTheRing(boolean isOuter);

  /** Where the call's arguments are in an input row. A literal one is NULL or an INT. */
  static List<Calls.Argument> argumentsOf(CallContext call) {
    List<?> parameters = FlinkInternals.ASYNC_PARAMETERS.of(call);
    List<Calls.Argument> arguments = new ArrayList<>();
    for (int position = 0; position < parameters.size(); position++) {
      LogicalType type = call.getArgumentDataTypes().get(position).getLogicalType();
      if (call.isArgumentLiteral(position)) {
        Integer value = call.getArgumentValue(position, Integer.class).orElse(null);
        arguments.add(Calls.Argument.constant(type, () -> value));
      } else {
        int column = FlinkInternals.PARAMETER_COLUMN.of(parameters.get(position));
        arguments.add(Calls.Argument.column(type, column));
      }
    }
    return arguments;
  }
}

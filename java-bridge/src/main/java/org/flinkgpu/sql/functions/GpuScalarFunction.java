package org.flinkgpu.sql.functions;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import org.apache.flink.table.catalog.DataTypeFactory;
import org.apache.flink.table.functions.FunctionDefinition;
import org.apache.flink.table.functions.ScalarFunction;
import org.apache.flink.table.functions.python.PythonEnv;
import org.apache.flink.table.functions.python.PythonFunction;
import org.apache.flink.table.functions.python.PythonFunctionKind;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.inference.ArgumentCount;
import org.apache.flink.table.types.inference.CallContext;
import org.apache.flink.table.types.inference.ConstantArgumentCount;
import org.apache.flink.table.types.inference.InputTypeStrategy;
import org.apache.flink.table.types.inference.Signature;
import org.apache.flink.table.types.inference.TypeInference;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.utils.TypeConversions;
import org.flinkgpu.GpuException;
import org.flinkgpu.routing.Routing;
import org.flinkgpu.session.SessionSpec;

/**
 * A batch function in SQL expressions. Flink plans it as a pandas UDF, which gets an operator of
 * its own, and {@code routing/PythonCalls} replaces that operator.
 */
public final class GpuScalarFunction extends ScalarFunction implements PythonFunction {
  private static final long serialVersionUID = 1L;

  /** The pickle of a call that raises, for where PyFlink is left to run the function. */
  private static final byte[] REFUSAL =
      ("cflink_gpu.operators.scalar\nrefuse_pandas_route\n(V" + Routing.HOW_TO_ENABLE + "\ntR.")
          .getBytes(StandardCharsets.US_ASCII);

  private final String name;
  private final SessionSpec template;
  private final LogicalType resultType;
  private final LogicalType[] declared;
  private final boolean deterministic;

  /**
   * @param template a session of one stage. Its sink has the outputs, of which several become a
   *     row. Its source has the arguments' types, or no columns to take any.
   */
  public GpuScalarFunction(SessionSpec template, boolean deterministic) {
    this.template = template;
    List<LogicalType> arguments = template.sentType().getChildren();
    this.declared = arguments.isEmpty() ? null : arguments.toArray(LogicalType[]::new);
    this.deterministic = deterministic;
    name = template.plan().at("/stages/0/name").asText();
    RowType outputs = template.receivedType();
    resultType = (outputs.getFieldCount() == 1 ? outputs.getTypeAt(0) : outputs).copy(true);
  }

  public SessionSpec template() {
    return template;
  }

  public LogicalType resultType() {
    return resultType;
  }

  /** Null where the function takes the argument as it is. */
  public LogicalType declaredType(int position) {
    return declared == null ? null : declared[position];
  }

  /** Only reached where Flink has no way to give a Python function an operator. */
  public Object eval(Object... arguments) {
    throw misplaced();
  }

  public GpuException misplaced() {
    return GpuException.usage(
        name + " cannot run at this place in a query. Compute it in a view or subquery first.");
  }

  @Override
  public TypeInference getTypeInference(DataTypeFactory types) {
    return TypeInference.newBuilder()
        .inputTypeStrategy(new Arguments())
        .outputTypeStrategy(
            call -> {
              ArgumentNotes.add(call);
              return Optional.of(TypeConversions.fromLogicalToDataType(resultType));
            })
        .build();
  }

  @Override
  public boolean isDeterministic() {
    return deterministic;
  }

  @Override
  public byte[] getSerializedPythonFunction() {
    return REFUSAL;
  }

  @Override
  public PythonEnv getPythonEnv() {
    return new PythonEnv(PythonEnv.ExecType.PROCESS);
  }

  @Override
  public PythonFunctionKind getPythonFunctionKind() {
    return PythonFunctionKind.PANDAS;
  }

  @Override
  public String toString() {
    return name;
  }

  private final class Arguments implements InputTypeStrategy {
    @Override
    public ArgumentCount getArgumentCount() {
      return ConstantArgumentCount.any();
    }

    @Override
    public Optional<List<DataType>> inferInputTypes(CallContext call, boolean throwOnFailure) {
      // Flink first asks in vain, for the types of arguments that it does not know yet.
      if (!throwOnFailure) {
        return Optional.empty();
      }
      int count = ArgumentNotes.countWritten(call);
      if (declared != null && count != declared.length) {
        throw GpuException.usage(
            String.format("%s takes %d arguments, but got %d.", name, declared.length, count));
      }
      if (count == 0) {
        throw GpuException.usage(
            name + " was called without arguments. Pass one, so that it knows its rows.");
      }
      return Optional.of(new ArrayList<>(call.getArgumentDataTypes()));
    }

    @Override
    public List<Signature> getExpectedSignatures(FunctionDefinition definition) {
      return List.of(Signature.of(Signature.Argument.of("*")));
    }
  }
}

package org.flinkgpu.sql.vectors;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.functions.FunctionDefinition;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.inference.ArgumentCount;
import org.apache.flink.table.types.inference.CallContext;
import org.apache.flink.table.types.inference.ConstantArgumentCount;
import org.apache.flink.table.types.inference.InputTypeStrategy;
import org.apache.flink.table.types.inference.Signature;
import org.apache.flink.table.types.inference.Signature.Argument;
import org.apache.flink.table.types.logical.ArrayType;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.LogicalTypeFamily;
import org.apache.flink.table.types.logical.LogicalTypeRoot;
import org.apache.flink.table.types.utils.DataTypeUtils;

/** Some arrays of numbers, taken as they are so that Flink casts nothing, and then some numbers. */
record Parameters(int vectors, int numbers) implements InputTypeStrategy {

  /** Vectors of floats give floats, and all others give doubles. */
  DataType vectorResult(CallContext call) {
    boolean floats =
        call.getArgumentDataTypes().stream()
            .limit(vectors)
            .allMatch(type -> elementOf(type).is(LogicalTypeRoot.FLOAT));
    return internal(DataTypes.ARRAY(floats ? DataTypes.FLOAT() : DataTypes.DOUBLE()));
  }

  static LogicalType elementOf(DataType vector) {
    return vector.getLogicalType() instanceof ArrayType array
        ? array.getElementType()
        : DataTypes.FLOAT().getLogicalType();
  }

  static DataType internal(DataType type) {
    return DataTypeUtils.toInternalDataType(type);
  }

  @Override
  public ArgumentCount getArgumentCount() {
    return ConstantArgumentCount.of(vectors + numbers);
  }

  @Override
  public Optional<List<DataType>> inferInputTypes(CallContext call, boolean throwOnFailure) {
    List<DataType> accepted = new ArrayList<>();
    for (DataType given : call.getArgumentDataTypes()) {
      LogicalType type = given.getLogicalType();
      boolean isVector = accepted.size() < vectors;
      if (type.is(LogicalTypeRoot.NULL)) {
        accepted.add(isVector ? internal(DataTypes.ARRAY(DataTypes.FLOAT())) : DataTypes.DOUBLE());
      } else if (isVector && type instanceof ArrayType array && isNumber(array.getElementType())) {
        accepted.add(internal(given));
      } else if (!isVector && isNumber(type)) {
        accepted.add(DataTypes.DOUBLE());
      } else {
        return call.fail(
            throwOnFailure,
            "Argument %d of %s is %s, but must be %s.",
            accepted.size() + 1,
            call.getName(),
            type,
            isVector ? "an array of numbers" : "a number");
      }
    }
    return Optional.of(accepted);
  }

  @Override
  public List<Signature> getExpectedSignatures(FunctionDefinition definition) {
    List<Argument> arguments = new ArrayList<>();
    for (int index = 0; index < vectors + numbers; index++) {
      arguments.add(Argument.of(index < vectors ? "ARRAY<NUMERIC>" : "NUMERIC"));
    }
    return List.of(Signature.of(arguments));
  }

  private static boolean isNumber(LogicalType type) {
    return type.is(LogicalTypeFamily.NUMERIC);
  }
}

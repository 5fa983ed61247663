package org.flinkgpu.sql.vectors;

import java.util.Optional;
import org.apache.flink.table.catalog.DataTypeFactory;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.functions.AggregateFunction;
import org.apache.flink.table.functions.SpecializedFunction;
import org.apache.flink.table.functions.UserDefinedFunction;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.inference.TypeInference;
import org.apache.flink.table.types.inference.TypeStrategies;

/** {@code VEC_SUM} and {@code VEC_AVG}. They skip NULLs, and add in double precision. */
public final class SumAggregate extends AggregateFunction<ArrayData, Totals>
    implements SpecializedFunction {
  private static final long serialVersionUID = 1L;
  private static final Parameters PARAMETERS = new Parameters(1, 0);

  private final boolean averages;
  private final VectorReader reader;

  private SumAggregate(boolean averages, VectorReader reader) {
    this.averages = averages;
    this.reader = reader;
  }

  public static SumAggregate sum() {
    return new SumAggregate(false, null);
  }

  public static SumAggregate average() {
    return new SumAggregate(true, null);
  }

  @Override
  public TypeInference getTypeInference(DataTypeFactory factory) {
    return TypeInference.newBuilder()
        .inputTypeStrategy(PARAMETERS)
        .accumulatorTypeStrategy(TypeStrategies.explicit(Totals.TYPE))
        .outputTypeStrategy(call -> Optional.of(PARAMETERS.vectorResult(call)))
        .build();
  }

  @Override
  public UserDefinedFunction specialize(SpecializedContext context) {
    DataType vectors = context.getCallContext().getArgumentDataTypes().get(0);
    String name = averages ? "VEC_AVG" : "VEC_SUM";
    return new SumAggregate(averages, new VectorReader(name, Parameters.elementOf(vectors)));
  }

  @Override
  public Totals createAccumulator() {
    return new Totals();
  }

  public void accumulate(Totals totals, ArrayData vector) {
    if (vector != null) {
      add(totals, 1, 1, reader.read(vector));
    }
  }

  public void retract(Totals totals, ArrayData vector) {
    if (vector != null) {
      add(totals, -1, -1, reader.read(vector));
    }
  }

  public void merge(Totals totals, Iterable<Totals> others) {
    for (Totals other : others) {
      if (other.width >= 0) {
        add(totals, other.count, 1, other.sum);
      }
    }
  }

  @Override
  public ArrayData getValue(Totals totals) {
    if (totals.count <= 0) {
      return null;
    }
    double[] result = averages ? VectorMath.divide(totals.sum.clone(), totals.count) : totals.sum;
    return VectorMath.toArray(result, reader.readsFloats());
  }

  private void add(Totals totals, long rows, int sign, double[] values) {
    if (totals.width < 0) {
      totals.width = values.length;
      totals.sum = new double[values.length];
    }
    reader.requireLength(values.length, totals.width);
    totals.count += rows;
    VectorMath.addTo(totals.sum, sign, values);
  }
}

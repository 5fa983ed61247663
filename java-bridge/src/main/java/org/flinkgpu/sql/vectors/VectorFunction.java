package org.flinkgpu.sql.vectors;

import java.util.List;
import java.util.Optional;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.catalog.DataTypeFactory;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.functions.ScalarFunction;
import org.apache.flink.table.functions.SpecializedFunction;
import org.apache.flink.table.functions.UserDefinedFunction;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.inference.TypeInference;

/** The per-row functions. They run in the JVM, in double precision, and NULL gives NULL. */
public abstract class VectorFunction extends ScalarFunction
    implements SpecializedFunction, Cloneable {
  private static final long serialVersionUID = 1L;

  private final String name;
  private final int vectors;
  private final int numbers;
  private final boolean returnsVector;
  private VectorReader first;
  private VectorReader second;

  private VectorFunction(String name, int vectors, int numbers, boolean returnsVector) {
    this.name = name;
    this.vectors = vectors;
    this.numbers = numbers;
    this.returnsVector = returnsVector;
  }

  @Override
  public TypeInference getTypeInference(DataTypeFactory factory) {
    Parameters parameters = new Parameters(vectors, numbers);
    return TypeInference.newBuilder()
        .inputTypeStrategy(parameters)
        .outputTypeStrategy(
            call -> Optional.of(returnsVector ? parameters.vectorResult(call) : DataTypes.DOUBLE()))
        .build();
  }

  @Override
  public UserDefinedFunction specialize(SpecializedContext context) {
    List<DataType> arguments = context.getCallContext().getArgumentDataTypes();
    try {
      VectorFunction copy = (VectorFunction) clone();
      copy.first = new VectorReader(name, Parameters.elementOf(arguments.get(0)));
      copy.second = new VectorReader(name, Parameters.elementOf(arguments.get(vectors - 1)));
      return copy;
    } catch (CloneNotSupportedException impossible) {
      throw new AssertionError(impossible);
    }
  }

  final double[] first(ArrayData vector) {
    return first.read(vector);
  }

  final double[] second(ArrayData vector, ArrayData sameLength) {
    second.requireLength(vector.size(), sameLength.size());
    return second.read(vector);
  }

  final double cosine(ArrayData a, ArrayData b) {
    if (!first.readsFloats() || !second.readsFloats()) {
      return VectorMath.cosine(first(a), second(b, a));
    }
    second.requireLength(b.size(), a.size());
    return VectorMath.cosine(first.readFloats(a), second.readFloats(b));
  }

  final ArrayData result(double[] vector) {
    return VectorMath.toArray(vector, first.readsFloats() && second.readsFloats());
  }

  /** {@code VEC_DOT(a, b)}. */
  public static final class Dot extends VectorFunction {
    private static final long serialVersionUID = 1L;

    public Dot() {
      super("VEC_DOT", 2, 0, false);
    }

    public Double eval(ArrayData a, ArrayData b) {
      return a == null || b == null ? null : VectorMath.dot(first(a), second(b, a));
    }
  }

  /** {@code VEC_COSINE(a, b)}: the similarity, from -1 to 1. */
  public static final class Cosine extends VectorFunction {
    private static final long serialVersionUID = 1L;

    public Cosine() {
      super("VEC_COSINE", 2, 0, false);
    }

    public Double eval(ArrayData a, ArrayData b) {
      return a == null || b == null ? null : cosine(a, b);
    }
  }

  /** {@code VEC_L2_DISTANCE(a, b)}. */
  public static final class Distance extends VectorFunction {
    private static final long serialVersionUID = 1L;

    public Distance() {
      super("VEC_L2_DISTANCE", 2, 0, false);
    }

    public Double eval(ArrayData a, ArrayData b) {
      return a == null || b == null ? null : VectorMath.distance(first(a), second(b, a));
    }
  }

  /** {@code VEC_NORM(v)}: the Euclidean length. */
  public static final class Norm extends VectorFunction {
    private static final long serialVersionUID = 1L;

    public Norm() {
      super("VEC_NORM", 1, 0, false);
    }

    public Double eval(ArrayData v) {
      return v == null ? null : VectorMath.norm(first(v));
    }
  }

  /** {@code VEC_NORMALIZE(v)}. */
  public static final class Normalize extends VectorFunction {
    private static final long serialVersionUID = 1L;

    public Normalize() {
      super("VEC_NORMALIZE", 1, 0, true);
    }

    public ArrayData eval(ArrayData v) {
      return v == null ? null : result(VectorMath.normalize(first(v)));
    }
  }

  /** {@code VEC_ADD(a, b)}. */
  public static final class Add extends VectorFunction {
    private static final long serialVersionUID = 1L;

    public Add() {
      super("VEC_ADD", 2, 0, true);
    }

    public ArrayData eval(ArrayData a, ArrayData b) {
      return a == null || b == null ? null : result(VectorMath.addTo(first(a), 1, second(b, a)));
    }
  }

  /** {@code VEC_SCALE(v, factor)}. */
  public static final class Scale extends VectorFunction {
    private static final long serialVersionUID = 1L;

    public Scale() {
      super("VEC_SCALE", 1, 1, true);
    }

    public ArrayData eval(ArrayData v, Double factor) {
      return v == null || factor == null ? null : result(VectorMath.scale(first(v), factor));
    }
  }
}

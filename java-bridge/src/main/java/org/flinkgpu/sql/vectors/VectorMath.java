package org.flinkgpu.sql.vectors;

import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.data.binary.BinaryArrayData;

/** Arithmetic on vectors of equal length. The arguments may be overwritten. */
final class VectorMath {
  // A sum of squares outside these bounds has overflowed or lost digits.
  private static final double SMALLEST_SQUARE = 1e-290;
  private static final double LARGEST_SQUARE = 1e290;

  private VectorMath() {}

  /** Four sums, since the JVM may not reorder one and would wait for each addition. */
  static double dot(double[] left, double[] right) {
    double first = 0;
    double second = 0;
    double third = 0;
    double fourth = 0;
    int index = 0;
    for (; index < left.length - 3; index += 4) {
      first += left[index] * right[index];
      second += left[index + 1] * right[index + 1];
      third += left[index + 2] * right[index + 2];
      fourth += left[index + 3] * right[index + 3];
    }
    for (; index < left.length; index++) {
      first += left[index] * right[index];
    }
    return (first + second) + (third + fourth);
  }

  static double norm(double[] vector) {
    double squares = dot(vector, vector);
    if (isSafe(squares)) {
      return Math.sqrt(squares);
    }
    int exponent = rescale(vector);
    return Math.scalb(Math.sqrt(dot(vector, vector)), exponent);
  }

  static double distance(double[] left, double[] right) {
    for (int index = 0; index < left.length; index++) {
      left[index] -= right[index];
    }
    return norm(left);
  }

  /** A zero vector has cosine 0 with everything, as in a search. */
  static double cosine(double[] left, double[] right) {
    double lengths = lengthAfterRescaling(left) * lengthAfterRescaling(right);
    return lengths == 0 ? 0 : Math.max(-1, Math.min(1, dot(left, right) / lengths));
  }

  /** The same in one pass, since squares of floats always fit a double. */
  static double cosine(float[] left, float[] right) {
    int index = left.length % 2;
    double firstLeft = index == 0 ? 0 : left[0];
    double firstRight = index == 0 ? 0 : right[0];
    double dot = firstLeft * firstRight;
    double leftSquares = firstLeft * firstLeft;
    double rightSquares = firstRight * firstRight;
    for (; index < left.length - 1; index += 2) {
      double a = left[index];
      double b = right[index];
      double nextA = left[index + 1];
      double nextB = right[index + 1];
      dot += a * b + nextA * nextB;
      leftSquares += a * a + nextA * nextA;
      rightSquares += b * b + nextB * nextB;
    }
    double lengths = Math.sqrt(leftSquares * rightSquares);
    return lengths == 0 ? 0 : Math.max(-1, Math.min(1, dot / lengths));
  }

  /** A zero vector stays zero. */
  static double[] normalize(double[] vector) {
    double length = lengthAfterRescaling(vector);
    return length == 0 ? vector : divide(vector, length);
  }

  /** Adds {@code factor} times {@code vector} to {@code total}. */
  static double[] addTo(double[] total, double factor, double[] vector) {
    for (int index = 0; index < total.length; index++) {
      total[index] += factor * vector[index];
    }
    return total;
  }

  static double[] scale(double[] vector, double factor) {
    for (int index = 0; index < vector.length; index++) {
      vector[index] *= factor;
    }
    return vector;
  }

  static double[] divide(double[] vector, double divisor) {
    for (int index = 0; index < vector.length; index++) {
      vector[index] /= divisor;
    }
    return vector;
  }

  /** A copy in Flink's binary form, which later operators need not box. */
  static ArrayData toArray(double[] vector, boolean asFloats) {
    if (!asFloats) {
      return BinaryArrayData.fromPrimitiveArray(vector);
    }
    float[] floats = new float[vector.length];
    for (int index = 0; index < floats.length; index++) {
      floats[index] = (float) vector[index];
    }
    return BinaryArrayData.fromPrimitiveArray(floats);
  }

  /** The length of a vector of which only the direction matters. */
  private static double lengthAfterRescaling(double[] vector) {
    double squares = dot(vector, vector);
    if (!isSafe(squares)) {
      rescale(vector);
      squares = dot(vector, vector);
    }
    return Math.sqrt(squares);
  }

  private static boolean isSafe(double squares) {
    return squares > SMALLEST_SQUARE && squares < LARGEST_SQUARE;
  }

  /** Divides by the power of two that brings the largest value near 1, and returns its exponent. */
  private static int rescale(double[] vector) {
    double largest = 0;
    for (double value : vector) {
      largest = Math.max(largest, Math.abs(value));
    }
    int exponent = Math.getExponent(largest);
    for (int index = 0; index < vector.length; index++) {
      vector[index] = Math.scalb(vector[index], -exponent);
    }
    return exponent;
  }
}

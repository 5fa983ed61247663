package org.flinkgpu.sql.vectors;

import java.util.Arrays;

/** The arithmetic of Gram and covariance matrices on {@link Totals}. */
final class Moments {
  private Moments() {}

  /** Adds a row, or with {@code sign} -1 takes it out. The row is overwritten. */
  static void addRow(Totals totals, int sign, double[] row) {
    allocate(totals);
    VectorMath.addTo(row, -1, totals.origin);
    totals.count += sign;
    VectorMath.addTo(totals.sum, sign, row);
    addOuter(totals.products, sign, row, row);
  }

  /** Adds the sums of {@code other}, which may be relative to another origin. */
  static void add(Totals totals, Totals other) {
    if (other.products.length == 0) {
      totals.count += other.count;
      return;
    }
    allocate(totals);
    totals.count += other.count;
    VectorMath.addTo(totals.products, 1, other.products);
    VectorMath.addTo(totals.sum, 1, other.sum);
    if (!Arrays.equals(totals.origin, other.origin)) {
      double[] step = VectorMath.addTo(other.origin.clone(), -1, totals.origin);
      addOuter(totals.products, 1, step, other.sum);
      addOuter(totals.products, 1, other.sum, step);
      addOuter(totals.products, other.count, step, step);
      VectorMath.addTo(totals.sum, other.count, step);
    }
  }

  /** A row of the Gram matrix, or of the sample covariance. Both are exactly symmetric. */
  static double[] matrixRow(Totals totals, int row, boolean covariance) {
    int width = totals.width;
    double[] values = new double[width];
    for (int column = 0; column < width; column++) {
      double product = totals.products[Math.min(row, column) * width + Math.max(row, column)];
      values[column] =
          covariance
              ? (product - totals.sum[row] * totals.sum[column] / totals.count) / (totals.count - 1)
              : product;
    }
    return values;
  }

  /** Late, so that a small group's state is no larger than its rows. */
  private static void allocate(Totals totals) {
    if (totals.products.length == 0) {
      totals.sum = new double[totals.width];
      totals.products = new double[totals.width * totals.width];
    }
  }

  /** Only the upper triangle is kept up to date. */
  private static void addOuter(double[] matrix, double factor, double[] left, double[] right) {
    int width = left.length;
    for (int row = 0; row < width; row++) {
      double scale = factor * left[row];
      for (int column = row; column < width; column++) {
        matrix[row * width + column] += scale * right[column];
      }
    }
  }
}

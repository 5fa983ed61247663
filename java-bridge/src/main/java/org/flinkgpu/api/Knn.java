package org.flinkgpu.api;

import org.flinkgpu.GpuException;

/**
 * The settings of {@link Gpu#knn}. Start from {@link #top}.
 *
 * @param k the neighbours to find for each query
 * @param metric {@code cosine} or {@code dot} (largest first), or {@code l2} (smallest first)
 * @param queryColumn the queries' vectors
 * @param vectorColumn the corpus's vectors
 * @param idColumn the column of the corpus that the result's {@code neighbor} repeats
 * @param device null leaves it to {@code gpu.device}
 */
public record Knn(
    int k, String metric, String queryColumn, String vectorColumn, String idColumn, String device) {

  public Knn {
    if (k < 1) {
      throw GpuException.usage("k must be a positive whole number, not " + k + ".");
    }
  }

  /** The {@code k} best by cosine, with the columns {@code vector} and {@code id}. */
  public static Knn top(int k) {
    return new Knn(k, "cosine", "vector", "vector", "id", null);
  }

  public Knn metric(String name) {
    return new Knn(k, name, queryColumn, vectorColumn, idColumn, device);
  }

  public Knn queryColumn(String name) {
    return new Knn(k, metric, name, vectorColumn, idColumn, device);
  }

  public Knn vectorColumn(String name) {
    return new Knn(k, metric, queryColumn, name, idColumn, device);
  }

  public Knn idColumn(String name) {
    return new Knn(k, metric, queryColumn, vectorColumn, name, device);
  }

  public Knn device(String name) {
    return new Knn(k, metric, queryColumn, vectorColumn, idColumn, name);
  }
}

package org.flinkgpu.sql.calls;

import org.flinkgpu.GpuException;

/**
 * How a stage's rows are cut into batches, and what becomes of those that it fails on.
 *
 * @param size the exact number of rows in a batch, or null
 * @param nullOnError whether a bad row gets NULL outputs instead of failing the job
 * @param errorColumn the output that holds a bad row's error, or null
 */
public record Batching(Integer size, boolean nullOnError, String errorColumn) {
  public static final Batching DEFAULT = new Batching(null, false, null);

  public Batching {
    if (size != null && size < 1) {
      throw GpuException.usage("The batch size is " + size + ", but must be at least 1.");
    }
    if (errorColumn != null && !nullOnError) {
      throw GpuException.usage(
          "An error column is only filled with 'on-error' = 'null'. Set that too.");
    }
  }
}

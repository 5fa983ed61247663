package org.flinkgpu.examples;

import static org.apache.flink.table.api.Expressions.$;

import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.api.TableEnvironment;
import org.flinkgpu.api.BatchFunction;
import org.flinkgpu.api.Gpu;
import org.flinkgpu.api.Knn;
import org.flinkgpu.api.Weights;

/**
 * Embeds 360 points of a circle with a Python function and a matrix, persists them, and prints the
 * three nearest to each of two. docs/java.md has the command that submits it.
 */
public final class SimilarItems {
  private SimilarItems() {}

  public static void main(String[] arguments) throws InterruptedException {
    TableEnvironment tables = TableEnvironment.create(EnvironmentSettings.inBatchMode());
    Gpu gpu = Gpu.on(tables);

    tables.executeSql(
        """
        CREATE TEMPORARY TABLE items (
          id BIGINT,
          vector AS CAST(ARRAY[5 + COS(RADIANS(id)), 5 + SIN(RADIANS(id))] AS ARRAY<FLOAT>)
        ) WITH (
          'connector' = 'datagen', 'number-of-rows' = '360',
          'fields.id.kind' = 'sequence', 'fields.id.start' = '0', 'fields.id.end' = '359')
        """);

    BatchFunction standardize =
        BatchFunction.python("features:standardize")
            .inputs("vector")
            .output("vector", DataTypes.ARRAY(DataTypes.FLOAT()))
            .constant("center", 5);
    Weights intoThreeDimensions = Weights.of(new float[][] {{0.6f, 0.8f, 0}, {0, 0, 1}});

    Table standardized = gpu.mapBatches(tables.from("items"), standardize);
    Table embedded = gpu.matmul(standardized, "vector", intoThreeDimensions, "vector");
    Table corpus = gpu.persist(embedded, "similar-items");

    gpu.knn(corpus.where($("id").in(0L, 90L)), corpus, Knn.top(3))
        .select($("id"), $("neighbor"), $("score").round(5).as("score"))
        .orderBy($("id"), $("neighbor"))
        .execute()
        .print();
  }
}

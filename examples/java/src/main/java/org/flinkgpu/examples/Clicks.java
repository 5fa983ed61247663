package org.flinkgpu.examples;

import static org.apache.flink.table.api.Expressions.$;

import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.api.TableEnvironment;
import org.flinkgpu.api.Algorithms.EvaluateRecommender;
import org.flinkgpu.api.Algorithms.TrainRecommender;
import org.flinkgpu.api.Figures;
import org.flinkgpu.api.Gpu;
import org.flinkgpu.api.TrainedModel;

/**
 * Trains a recommender on made-up clicks, measures it on held-out ones, and scores those. Its
 * argument is the model's folder. docs/java.md has the command that submits it.
 */
public final class Clicks {
  private Clicks() {}

  public static void main(String[] arguments) throws InterruptedException {
    String folder = arguments.length > 0 ? arguments[0] : "click-model";
    TableEnvironment tables = TableEnvironment.create(EnvironmentSettings.inBatchMode());
    Gpu gpu = Gpu.on(tables);

    // Each shopper likes one of four kinds of item, and buys those that cost less than 80.
    tables.executeSql(
        """
        CREATE TEMPORARY TABLE visits (
          n INT,
          shopper AS MOD(n, 41),
          item AS MOD(n, 37),
          price AS CAST(MOD(n * 7, 101) AS DOUBLE),
          clicked AS MOD(MOD(n, 41), 4) = MOD(MOD(n, 37), 4) AND MOD(n * 7, 101) < 80
        ) WITH (
          'connector' = 'datagen', 'number-of-rows' = '20000',
          'fields.n.kind' = 'sequence', 'fields.n.start' = '0', 'fields.n.end' = '19999')
        """);
    Table past = tables.from("visits").where($("n").isLess(16_000));
    Table heldOut = tables.from("visits").where($("n").isGreaterOrEqual(16_000));

    TrainRecommender settings =
        TrainRecommender.label("clicked").categorical("shopper", "item").dense("price").epochs(3);
    TrainedModel model = gpu.trainRecommender(past, folder, settings);

    Figures quality = gpu.evaluateRecommender(heldOut, folder, new EvaluateRecommender());
    System.out.printf("Held-out AUC: %.3f%n", quality.figure("auc"));

    model
        .predict(heldOut, "score")
        .groupBy($("clicked"))
        .select($("clicked"), $("score").avg().round(2).as("mean_score"))
        .orderBy($("clicked"))
        .execute()
        .print();
  }
}

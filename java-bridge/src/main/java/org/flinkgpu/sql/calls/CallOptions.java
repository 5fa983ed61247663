package org.flinkgpu.sql.calls;

import java.time.Duration;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.ConfigOptions;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.flinkgpu.session.SessionSpec;

/**
 * What the last argument of {@code ML_PREDICT} or {@code VECTOR_SEARCH}, or the session, asks for.
 *
 * @param inFlight the most rows in flight, or null where the user has set no limit
 * @param timeout the longest wait for the worker, or zero for no limit
 * @param batchSize the exact rows in a batch, or null
 */
public record CallOptions(Integer inFlight, Duration timeout, Integer batchSize) {
  static final ConfigOption<Integer> BATCH_SIZE =
      ConfigOptions.key("batch-size").intType().noDefaultValue();

  /** Three batches are in the ring while a fourth is emitted. */
  private static final int BATCHES_IN_FLIGHT = 4;

  /** The call's session, with its last stage's batch size and the limits. */
  public SessionSpec applyTo(SessionSpec spec) {
    return Plans.edited(
        spec,
        plan -> {
          if (batchSize != null) {
            JsonNode stages = plan.get("stages");
            ((ObjectNode) stages.get(stages.size() - 1)).put("batch_size", batchSize);
          }
          plan.put("timeout_millis", timeout.toMillis());
          if (inFlight != null) {
            plan.put("most_rows", Math.max(1, inFlight / BATCHES_IN_FLIGHT));
          }
        });
  }
}

package org.flinkgpu.jobs;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.time.Duration;
import java.util.Map;
import org.apache.flink.api.common.BatchShuffleMode;
import org.apache.flink.api.common.RuntimeExecutionMode;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.ExecutionOptions;
import org.apache.flink.configuration.JobManagerOptions;
import org.apache.flink.configuration.JobManagerOptions.SchedulerType;
import org.apache.flink.configuration.RestartStrategyOptions;
import org.apache.flink.configuration.SchedulerExecutionMode;
import org.apache.flink.runtime.jobgraph.JobResourceRequirements;
import org.apache.flink.runtime.jobgraph.JobType;
import org.apache.flink.runtime.jobgraph.JobVertex;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.streaming.api.transformations.PartitionTransformation;
import org.apache.flink.streaming.api.transformations.StreamExchangeMode;
import org.flinkgpu.FlinkInternals;

/** How each of Flink's schedulers is made to run all ranks at once. */
enum Scheduling {
  /** The default scheduler starts a pipelined region as a whole. */
  PIPELINED,
  /** The adaptive one takes only streaming jobs, and would run one on fewer slots. */
  PINNED,
  /** The adaptive batch one runs what is upstream to its end, and then starts every rank. */
  IN_STAGES;

  /** {@code cluster} is null when embedded, where the job chooses the scheduler. */
  static Scheduling on(Configuration cluster) {
    if (cluster == null) {
      return PIPELINED;
    }
    if (cluster.get(JobManagerOptions.SCHEDULER_MODE) == SchedulerExecutionMode.REACTIVE) {
      return PINNED;
    }
    return switch (cluster.getOptional(JobManagerOptions.SCHEDULER).orElse(SchedulerType.Default)) {
      case Adaptive -> PINNED;
      case AdaptiveBatch -> IN_STAGES;
      default -> PIPELINED;
    };
  }

  /** A cluster with the adaptive scheduler gives batch jobs to the adaptive batch one. */
  static boolean hasBlockingExchange(DataStream<?> rows) {
    return rows.getTransformation().getTransitivePredecessors().stream()
        .anyMatch(
            step ->
                step instanceof PartitionTransformation<?> exchange
                    && exchange.getExchangeMode() == StreamExchangeMode.BATCH);
  }

  Configuration configure(Configuration settings, Duration slotTimeout) {
    Configuration own = new Configuration(settings);
    own.removeConfig(JobManagerOptions.SCHEDULER_MODE);
    own.set(JobManagerOptions.SLOT_REQUEST_TIMEOUT, slotTimeout);
    // Not every scheduler restarts the ranks together, so GangJob submits them anew.
    own.set(RestartStrategyOptions.RESTART_STRATEGY, "disable");
    if (this == IN_STAGES) {
      return own.set(ExecutionOptions.RUNTIME_MODE, RuntimeExecutionMode.BATCH)
          .set(ExecutionOptions.BATCH_SHUFFLE_MODE, BatchShuffleMode.ALL_EXCHANGES_BLOCKING)
          .set(JobManagerOptions.SCHEDULER, SchedulerType.AdaptiveBatch);
    }
    return own.set(ExecutionOptions.BATCH_SHUFFLE_MODE, BatchShuffleMode.ALL_EXCHANGES_PIPELINED)
        .set(JobManagerOptions.SCHEDULER, SchedulerType.Default);
  }

  void finish(StreamGraph graph) {
    if (this != PINNED) {
      return;
    }
    graph.setJobType(JobType.STREAMING);
    JobResourceRequirements.Builder needs = JobResourceRequirements.newBuilder();
    for (JobVertex vertex : graph.getJobGraph().getVertices()) {
      needs.setParallelismForJobVertex(
          vertex.getID(), vertex.getParallelism(), vertex.getParallelism());
    }
    // Making a job graph caches the operators where the JobManager could not load them.
    FlinkInternals.CHAIN_HEADS.<Map<?, ?>>of(graph).clear();
    try {
      JobResourceRequirements.writeToExecutionPlan(graph, needs.build());
    } catch (IOException failure) {
      throw new UncheckedIOException(failure);
    }
  }
}

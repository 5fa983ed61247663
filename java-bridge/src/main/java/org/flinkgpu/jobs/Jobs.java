package org.flinkgpu.jobs;

import java.util.Optional;
import java.util.concurrent.Callable;
import java.util.function.Consumer;
import org.apache.flink.api.common.JobExecutionResult;
import org.apache.flink.api.common.RuntimeExecutionMode;
import org.apache.flink.client.deployment.application.executors.EmbeddedExecutorServiceLoader;
import org.apache.flink.client.deployment.application.executors.WebSubmissionExecutorServiceLoader;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.CoreOptions;
import org.apache.flink.configuration.DeploymentOptions;
import org.apache.flink.configuration.ExecutionOptions;
import org.apache.flink.configuration.PipelineOptions;
import org.apache.flink.configuration.RestOptions;
import org.apache.flink.core.execution.PipelineExecutor;
import org.apache.flink.core.execution.PipelineExecutorFactory;
import org.apache.flink.core.execution.PipelineExecutorServiceLoader;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.table.api.config.ExecutionConfigOptions;
import org.apache.flink.table.data.RowData;
import org.flinkgpu.GpuException;
import org.flinkgpu.embedded.EmbeddedExecutors;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.routing.Routing;
import org.flinkgpu.session.BlobRequests;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.Targets;

/**
 * Runs the jobs that a call submits by itself and waits for, wherever the user's own would run.
 * They run on a copy of the settings, so nothing is set on the user's environment.
 */
public final class Jobs {
  private final StreamExecutionEnvironment original;
  private final PipelineExecutorServiceLoader executors;
  // Made on the caller's thread, since each submission has a short-lived one.
  private final PipelineExecutorFactory embedded = EmbeddedExecutors.create();
  private final Configuration settings;
  private final Configuration lastingSettings;
  private final ClassLoader loader;
  private final boolean isBorrowed;
  private BlobRequests blobRequests;

  /** The {@code number}th change that a program, known as {@code writer}, makes to a table. */
  public record Change(String writer, long number) {}

  /** An environment {@code isBorrowed} where the user's own jobs go through another. */
  public Jobs(
      StreamExecutionEnvironment original,
      boolean isBorrowed,
      Configuration settings,
      ClassLoader loader) {
    this.isBorrowed = isBorrowed;
    this.original = original;
    this.executors = Routing.executorsOf(original);
    this.settings = withoutRecovery(Routing.withRealTarget(settings));
    this.lastingSettings = new Configuration(Routing.withRealTarget(settings));
    this.loader = loader;
    if (isBatch()) {
      this.settings.set(PipelineOptions.OBJECT_REUSE, true);
    }
    if (isEmbedded() && !settings.contains(RestOptions.BIND_ADDRESS)) {
      this.settings.set(RestOptions.BIND_ADDRESS, "127.0.0.1");
    }
    lastingSettings.addAll(this.settings);
    // Nobody would read the result of a job whose client has died, and it may hold GPUs for days.
    if ("remote".equals(this.settings.get(DeploymentOptions.TARGET))
        && !settings.contains(DeploymentOptions.SHUTDOWN_IF_ATTACHED)) {
      this.settings.set(DeploymentOptions.SHUTDOWN_IF_ATTACHED, true);
      this.settings.set(DeploymentOptions.ATTACHED, true);
    }
  }

  /** The settings of a job that takes checkpoints, and may outlive its client. */
  Configuration lastingSettings() {
    return new Configuration(lastingSettings);
  }

  /** Whether the program may be run again after a failover, while its jobs go on. */
  public boolean isApplication() {
    return application().isPresent();
  }

  /** A copy of the jobs' settings. */
  public Configuration settings() {
    return new Configuration(settings);
  }

  /**
   * Has these jobs ask the client to put their large blobs in the persist folder. Null where they
   * are embedded, or part of an application, whose jobs may be recovered without this client.
   */
  public BlobRequests askForSharedBlobs() {
    blobRequests = isEmbedded() || application().isPresent() ? null : new BlobRequests();
    return blobRequests;
  }

  /** Runs {@code rows} to their end, and gives the {@link #report}. */
  public Callable<String> job(DataStream<RowData> rows, String name) {
    return () -> {
      try (SubmittedJob job = submit(graph(rows, name, settings), settings, graph -> {})) {
        return report(job.result()).toString();
      }
    };
  }

  /** The slots that no job uses, or null where each job has a cluster of its own. */
  public Integer freeSlots() {
    try (Cluster cluster = cluster()) {
      return cluster == null ? null : cluster.slots().free();
    }
  }

  /** Null, unless a failover would make this program repeat the change. */
  public Change nextChange(String table) {
    return application().flatMap(cluster -> cluster.nextChange(table)).orElse(null);
  }

  /** The subtasks of a table's operators, by default. */
  public static int parallelism(Configuration settings) {
    int forTables = settings.get(ExecutionConfigOptions.TABLE_EXEC_RESOURCE_DEFAULT_PARALLELISM);
    return Math.max(1, forTables > 0 ? forTables : settings.get(CoreOptions.DEFAULT_PARALLELISM));
  }

  /** A finished job's duration and counters. */
  static ObjectNode report(JobExecutionResult result) {
    ObjectNode report = Json.object().put("millis", result.getNetRuntime());
    result
        .getAllAccumulatorResults()
        .forEach(
            (name, value) -> {
              if (name.startsWith("gpu.")) {
                report.put(name.substring("gpu.".length()), (Long) value);
              }
            });
    return report;
  }

  /** Such a job runs once, from the start: it neither takes nor restores checkpoints. */
  static Configuration withoutRecovery(Configuration settings) {
    Configuration copy = new Configuration(settings);
    settings.keySet().stream()
        .filter(key -> key.matches("execution\\.(checkpointing|savepoint|state-recovery)\\..*"))
        .forEach(copy::removeKey);
    return copy;
  }

  boolean isEmbedded() {
    return Targets.isEmbedded(settings);
  }

  public boolean isBatch() {
    return settings.get(ExecutionOptions.RUNTIME_MODE) == RuntimeExecutionMode.BATCH;
  }

  /** Null when embedded. */
  Cluster cluster() {
    requireResults();
    return application()
        .map(Cluster.class::cast)
        .orElseGet(() -> isEmbedded() ? null : new RestCluster(settings));
  }

  DataStream<RowData> tickets(int shares, Configuration configuration) {
    return Sessions.tickets(environment(configuration), shares);
  }

  StreamGraph graph(DataStream<RowData> rows, String name, Configuration configuration) {
    StreamExecutionEnvironment env =
        environment(new Configuration(configuration).set(PipelineOptions.NAME, name));
    new DataStream<>(env, rows.getTransformation())
        .sinkTo(new DiscardingSink<>())
        .name("End")
        .setParallelism(Math.max(1, rows.getParallelism()));
    StreamGraph graph = env.getStreamGraph();
    if (!graph.isDynamic()) {
      AdaptivePlans.settle(graph, loader, configuration);
    }
    return graph;
  }

  /** {@code lastEdit} gets the graph once its operators have their final ids. */
  SubmittedJob submit(
      StreamGraph graph, Configuration configuration, Consumer<StreamGraph> lastEdit) {
    requireResults();
    return new SubmittedJob(
        () -> {
          Optional<ApplicationCluster> application = application();
          PipelineExecutor executor =
              application.isPresent()
                  ? application.get().adopt(graph, configuration)
                  : Routing.executor(executors, embedded, configuration);
          return Routing.submit(executor, graph, configuration, loader, lastEdit, blobRequests)
              .get();
        },
        configuration);
  }

  private void requireResults() {
    if (executors instanceof WebSubmissionExecutorServiceLoader) {
      throw GpuException.setup(
          "This call waits for a job of its own, which Flink forbids in a jar that is run through"
              + " /jars/:id/run. Submit the jar with `flink run`, in"
              + " application mode, or through Flink 2.3's /jars/:id/run-application.");
    }
  }

  private Optional<ApplicationCluster> application() {
    return executors instanceof EmbeddedExecutorServiceLoader own
        ? Optional.of(new ApplicationCluster(original, own, isBorrowed))
        : Optional.empty();
  }

  private StreamExecutionEnvironment environment(Configuration configuration) {
    return new StreamExecutionEnvironment(executors, configuration, loader);
  }
}

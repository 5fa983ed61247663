package org.flinkgpu.routing;

import java.util.ServiceLoader;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Consumer;
import java.util.stream.Stream;
import org.apache.flink.api.dag.Pipeline;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.DeploymentOptions;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.core.execution.PipelineExecutor;
import org.apache.flink.core.execution.PipelineExecutorFactory;
import org.apache.flink.core.execution.PipelineExecutorServiceLoader;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.table.api.TableConfig;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.GpuException;
import org.flinkgpu.embedded.EmbeddedExecutors;
import org.flinkgpu.session.BlobRequests;
import org.flinkgpu.session.LargeBlobs;
import org.flinkgpu.session.TableUses;

/**
 * Gets hold of each job's graph just before it is submitted, and hands it to {@link JobRewriter}.
 *
 * <p>A program {@link #install}s that on its environment. A SQL script cannot, and names a target
 * with the prefix {@code gpu-} instead, which {@link RoutedTarget} serves.
 */
public final class Routing implements PipelineExecutorServiceLoader {
  public static final String HOW_TO_ENABLE =
      "Call gpu.attach(t_env) in Python or Gpu.on(tables) in Java. For SQL, run flink-gpu sql, or start the client with the jar in"
          + " HADOOP_CLASSPATH, and run SET 'execution.target' = 'gpu-remote'.";

  static final String PREFIX = "gpu-";
  private static final String INSTALLED = "$internal.flink-gpu.routed";
  private static final Set<Object> HELD = ConcurrentHashMap.newKeySet();

  private final PipelineExecutorServiceLoader executors;

  private Routing(PipelineExecutorServiceLoader executors) {
    this.executors = executors;
  }

  public static void install(StreamExecutionEnvironment environment) {
    PipelineExecutorServiceLoader executors = FlinkInternals.EXECUTORS.of(environment);
    if (!(executors instanceof Routing)) {
      FlinkInternals.EXECUTORS.set(environment, new Routing(executors));
    }
  }

  /** Also tells the factories, which see nothing but {@code settings}. */
  public static void install(StreamExecutionEnvironment environment, TableConfig settings) {
    install(environment);
    settings.set(INSTALLED, "true");
  }

  /** Flink's own executors for the environment. */
  public static PipelineExecutorServiceLoader executorsOf(StreamExecutionEnvironment environment) {
    PipelineExecutorServiceLoader executors = FlinkInternals.EXECUTORS.of(environment);
    return executors instanceof Routing routing ? routing.executors : executors;
  }

  /** {@code embedded} takes the place of Flink's own executors for embedded jobs. */
  public static PipelineExecutor executor(
      PipelineExecutorServiceLoader executors,
      PipelineExecutorFactory embedded,
      Configuration settings)
      throws Exception {
    PipelineExecutorFactory chosen = executors.getExecutorFactory(settings);
    return (EmbeddedExecutors.replaces(chosen) ? embedded : chosen).getExecutor(settings);
  }

  /**
   * Rewrites the graph, gives it to {@code lastEdit}, and submits it. {@link LargeBlobs#ship} takes
   * the {@code client}.
   */
  public static CompletableFuture<JobClient> submit(
      PipelineExecutor executor,
      Pipeline pipeline,
      Configuration settings,
      ClassLoader loader,
      Consumer<StreamGraph> lastEdit,
      BlobRequests client)
      throws Exception {
    StreamGraph graph = (StreamGraph) pipeline;
    JobRewriter.prepareToSubmit(graph, settings, loader);
    lastEdit.accept(graph);
    LargeBlobs blobs = LargeBlobs.ship(graph, settings, client);
    return executor
        .execute(graph, settings, loader)
        .thenApply(job -> TableUses.isAnyUsed() ? holdWhileRunning(graph, job) : job)
        .thenApply(job -> blobs.areReadFromHere() ? holdWhileRunning(blobs, job) : job);
  }

  /** A task opens its tables and files whenever it starts, which may be long after submission. */
  private static JobClient holdWhileRunning(Object needed, JobClient job) {
    HELD.add(needed);
    job.getJobExecutionResult().whenComplete((result, failure) -> HELD.remove(needed));
    return job;
  }

  /** Whether jobs with these settings are rewritten. */
  public static boolean isOn(ReadableConfig settings) {
    requireFindableTarget(settings);
    return settings.toMap().containsKey(INSTALLED) || isNamedIn(settings);
  }

  /** Flink's own error for a target that it cannot find names neither the cause nor the fix. */
  public static void requireFindableTarget(ReadableConfig settings) {
    if (isNamedIn(settings) && !settings.toMap().containsKey(INSTALLED) && !flinkFindsTheTarget()) {
      throw GpuException.setup(
          "Flink looks for a 'gpu-' execution.target on the client's class path, which --jar and ADD"
              + " JAR do not change. Start the client with the jar in HADOOP_CLASSPATH too.");
    }
  }

  private static boolean flinkFindsTheTarget() {
    return ServiceLoader.load(PipelineExecutorFactory.class).stream()
        .anyMatch(factory -> factory.type().getName().equals(RoutedTarget.class.getName()));
  }

  /** A copy of the settings with the target that Flink knows. */
  public static Configuration withRealTarget(Configuration settings) {
    Configuration real = new Configuration(settings);
    if (isNamedIn(settings)) {
      real.set(
          DeploymentOptions.TARGET,
          settings.get(DeploymentOptions.TARGET).substring(PREFIX.length()));
      real.setString(INSTALLED, "true");
    }
    return real;
  }

  static boolean isNamedIn(ReadableConfig settings) {
    return settings.getOptional(DeploymentOptions.TARGET).orElse("").startsWith(PREFIX);
  }

  @Override
  public PipelineExecutorFactory getExecutorFactory(Configuration settings) throws Exception {
    return new RoutedTarget(executors);
  }

  @Override
  public Stream<String> getExecutorNames() {
    return executors.getExecutorNames();
  }
}

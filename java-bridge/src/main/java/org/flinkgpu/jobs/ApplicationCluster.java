package org.flinkgpu.jobs;

import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.UUID;
import java.util.WeakHashMap;
import org.apache.flink.api.common.JobID;
import org.apache.flink.client.cli.ClientOptions;
import org.apache.flink.client.deployment.application.EmbeddedJobClient;
import org.apache.flink.client.deployment.application.executors.EmbeddedExecutor;
import org.apache.flink.client.deployment.application.executors.EmbeddedExecutorServiceLoader;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.DeploymentOptions;
import org.apache.flink.configuration.PipelineOptionsInternal;
import org.apache.flink.core.execution.PipelineExecutor;
import org.apache.flink.core.execution.PipelineExecutorServiceLoader;
import org.apache.flink.runtime.dispatcher.DispatcherGateway;
import org.apache.flink.runtime.execution.ExecutionState;
import org.apache.flink.runtime.executiongraph.AccessExecutionJobVertex;
import org.apache.flink.runtime.executiongraph.AccessExecutionVertex;
import org.apache.flink.runtime.jobmanager.HighAvailabilityMode;
import org.apache.flink.runtime.messages.webmonitor.ClusterOverview;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.util.concurrent.ScheduledExecutor;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.GpuException;

/**
 * The cluster of an application, whose program runs inside the JobManager.
 *
 * <p>A job that is submitted here belongs to the application, but its end does not decide the
 * application's: the program gets the result, and a gang that ends early is cancelled.
 */
final class ApplicationCluster implements Cluster {
  private static final Set<ExecutionState> ACTIVE =
      Set.of(ExecutionState.DEPLOYING, ExecutionState.INITIALIZING, ExecutionState.RUNNING);
  private static final Map<PipelineExecutorServiceLoader, Program> PROGRAMS =
      Collections.synchronizedMap(new WeakHashMap<>());

  private final StreamExecutionEnvironment environment;
  private final PipelineExecutorServiceLoader executors;
  private final Configuration settings;
  private final DispatcherGateway dispatcher;
  private final Duration timeout;
  private final boolean isBorrowed;

  /**
   * One run of the program. High availability runs it again from its start, with the same {@code
   * deployment}.
   */
  private static final class Program {
    final String deployment;
    final Map<String, Long> changes = new HashMap<>();
    boolean hasSubmitted;

    Program(String deployment) {
      this.deployment = deployment;
    }
  }

  ApplicationCluster(
      StreamExecutionEnvironment environment,
      EmbeddedExecutorServiceLoader loader,
      boolean isBorrowed) {
    this.isBorrowed = isBorrowed;
    this.environment = environment;
    executors = loader;
    settings = FlinkInternals.CLUSTER_SETTINGS.of(environment);
    dispatcher = FlinkInternals.DISPATCHER.of(loader);
    timeout = settings.get(ClientOptions.CLIENT_TIMEOUT);
  }

  /** Makes the graph a job of this application, and returns what submits it. */
  PipelineExecutor adopt(StreamGraph graph, Configuration configuration) throws Exception {
    requireSeveralJobs(graph.getJobName());
    Program program = program();
    synchronized (program) {
      if (hasJobIds()) {
        FlinkInternals.SET_APPLICATION.of(
            graph, FlinkInternals.APPLICATION.<Object>of(environment));
        if (settings.contains(PipelineOptionsInternal.PIPELINE_FIXED_JOB_ID)) {
          assignId(graph, program);
        }
        useUploadedJar(graph);
      } else if (!program.hasSubmitted) {
        submitEmptyJob();
      }
      program.hasSubmitted = true;
    }
    ScheduledExecutor retries = FlinkInternals.RETRIES.of(executors);
    return new EmbeddedExecutor(
        new ArrayList<>(),
        dispatcher,
        configuration,
        (job, loader) -> new EmbeddedJobClient(job, dispatcher, retries, timeout, loader));
  }

  /** What a change to {@code table} is known by in every run, where there can be several. */
  Optional<Jobs.Change> nextChange(String table) {
    if (!isHighlyAvailable() || !hasJobIds()) {
      return Optional.empty();
    }
    Program program = program();
    synchronized (program) {
      long number = program.changes.merge(table, 1L, Long::sum);
      return Optional.of(new Jobs.Change("application-" + program.deployment, number));
    }
  }

  @Override
  public Configuration settings() {
    return settings;
  }

  @Override
  public Slots slots() {
    ClusterOverview overview = dispatcher.requestClusterOverview(timeout).join();
    return new Slots(overview.getNumSlotsTotal(), overview.getNumSlotsAvailable());
  }

  @Override
  public List<Tasks> tasks(JobID job) {
    List<Tasks> vertices = new ArrayList<>();
    for (AccessExecutionJobVertex vertex :
        dispatcher.requestJob(job, timeout).join().getVerticesTopologically()) {
      int active = 0;
      int finished = 0;
      long end = 0;
      for (AccessExecutionVertex task : vertex.getTaskVertices()) {
        active += ACTIVE.contains(task.getExecutionState()) ? 1 : 0;
        finished += task.getExecutionState() == ExecutionState.FINISHED ? 1 : 0;
        end = Math.max(end, task.getStateTimestamp(ExecutionState.FINISHED));
      }
      vertices.add(
          new Tasks(
              vertex.getName(), active, finished, end > 0 ? System.currentTimeMillis() - end : -1));
    }
    return vertices;
  }

  @Override
  public void close() {}

  /** Recovery needs ids that are derived from the fixed one, and some job that has that itself. */
  private void assignId(StreamGraph graph, Program program) {
    Object ids = FlinkInternals.JOB_IDS.of(environment);
    String name = graph.getJobName();
    if (isBorrowed || program.hasSubmitted) {
      // Each environment would give its first job the fixed id, which is another's.
      graph.setJobName(random(8));
      FlinkInternals.ASSIGN_JOB_ID.of(ids, graph);
    }
    // Flink would not run a job again that it knows by name, but this one's client is gone by then.
    graph.setJobName(Recovery.marked(name, program.deployment, random(8)));
    FlinkInternals.ASSIGN_JOB_ID.of(ids, graph);
  }

  private Program program() {
    return PROGRAMS.computeIfAbsent(
        executors, unused -> new Program(Recovery.deployment(environment).orElse(random(12))));
  }

  private void requireSeveralJobs(String action) {
    String setting = null;
    if (settings.get(DeploymentOptions.SUBMIT_FAILED_JOB_ON_APPLICATION_ERROR)) {
      setting =
          DeploymentOptions.SUBMIT_FAILED_JOB_ON_APPLICATION_ERROR.key()
              + " allows only one. Set it to false.";
    } else if (!hasJobIds() && isHighlyAvailable()) {
      setting =
          "in Flink 2.2, high-availability.type allows only one. Use Flink 2.3, or a session cluster.";
    } else if (!hasJobIds() && settings.contains(PipelineOptionsInternal.PIPELINE_FIXED_JOB_ID)) {
      setting =
          "in Flink 2.2, a fixed job id (--job-id, or $internal.pipeline.job-id) allows only one."
              + " Remove it, or use Flink 2.3.";
    }
    if (setting != null) {
      throw GpuException.setup(action + " runs as one of an application's jobs, but " + setting);
    }
  }

  /** A jar that was uploaded to a session cluster is in its blob store already. */
  private void useUploadedJar(StreamGraph graph) {
    Object jar = FlinkInternals.UPLOADED_JAR.of(environment);
    if (jar != null) {
      graph.addUserJarBlobKey(FlinkInternals.JAR_KEY.of(jar));
      FlinkInternals.SKIP_JAR.of(graph, FlinkInternals.JAR_NAME.<String>of(jar));
    }
  }

  /** Flink 2.2 fails an application that has submitted nothing in the usual way. */
  private void submitEmptyJob() throws Exception {
    Configuration plain = Jobs.withoutRecovery(settings);
    StreamExecutionEnvironment env =
        new StreamExecutionEnvironment(executors, plain, getClass().getClassLoader());
    env.setParallelism(1).fromSequence(0, 0).sinkTo(new DiscardingSink<>());
    env.execute("flink-gpu");
  }

  private static boolean hasJobIds() {
    return FlinkInternals.JOB_IDS.isExpected();
  }

  private boolean isHighlyAvailable() {
    return HighAvailabilityMode.isHighAvailabilityModeActivated(settings);
  }

  private static String random(int digits) {
    return UUID.randomUUID().toString().replace("-", "").substring(0, digits);
  }
}

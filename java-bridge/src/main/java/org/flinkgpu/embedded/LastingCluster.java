package org.flinkgpu.embedded;

import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.WeakHashMap;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executor;
import org.apache.flink.api.common.JobID;
import org.apache.flink.api.common.JobStatus;
import org.apache.flink.client.ClientUtils;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.TaskManagerOptions;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.runtime.entrypoint.WorkingDirectory;
import org.apache.flink.runtime.entrypoint.component.DispatcherResourceManagerComponentFactory;
import org.apache.flink.runtime.highavailability.HighAvailabilityServices;
import org.apache.flink.runtime.jobmaster.JobResult;
import org.apache.flink.runtime.minicluster.MiniCluster;
import org.apache.flink.runtime.minicluster.MiniClusterJobClient;
import org.apache.flink.runtime.minicluster.MiniClusterJobClient.JobFinalizationBehavior;
import org.apache.flink.runtime.rpc.RpcSystem;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.util.IOUtils;
import org.apache.flink.util.Reference;
import org.apache.flink.util.TemporaryClassLoaderContext;
import org.apache.flink.util.concurrent.FutureUtils;
import org.flinkgpu.FlinkInternals;

/** A MiniCluster for one job after another. */
final class LastingCluster extends MiniCluster {
  private static final long LONGEST_PAUSE_MILLIS = 50;
  private static RpcSystem rpcSystem;

  private final ClusterSettings settings;

  /** The dispatcher forgets a job, but its client may ask for as long as it holds the id. */
  private final Map<JobID, JobStatus> endings = Collections.synchronizedMap(new WeakHashMap<>());

  private volatile CompletableFuture<JobResult> ending;

  private LastingCluster(ClusterSettings settings) {
    super(settings.toFlink(), () -> Reference.borrowed(rpcSystem(settings)));
    this.settings = settings;
  }

  static LastingCluster start(ClusterSettings settings) throws Exception {
    // Its threads inherit the loader, and a job's own may be closed long before they end.
    try (var ignored = TemporaryClassLoaderContext.of(LastingCluster.class.getClassLoader())) {
      LastingCluster cluster = new LastingCluster(settings);
      cluster.start();
      for (Object manager : FlinkInternals.TASK_MANAGERS.<List<?>>of(cluster)) {
        FlinkInternals.USES_SYSTEM_LOADER.set(FlinkInternals.LIBRARIES.of(manager), true);
      }
      return cluster;
    }
  }

  ClusterSettings settings() {
    return settings;
  }

  /**
   * A task that would not stop takes its TaskManager with it, and temporary folders get removed.
   */
  boolean isSound() throws InterruptedException {
    try {
      return isRunning()
          && folder().getTmpDirectory().isDirectory()
          && getResourceOverview().get().getNumberTaskManagers()
              == getConfiguration().get(TaskManagerOptions.MINI_CLUSTER_NUM_TASK_MANAGERS);
    } catch (ExecutionException | IllegalStateException stopped) {
      return false;
    }
  }

  /**
   * Submits the job, and throws where it cannot start. {@code atEnd} runs before its client hears
   * of its end.
   */
  JobClient run(StreamGraph graph, ClassLoader loader, Runnable atEnd) throws Exception {
    JobID id = submitJob(graph).get().getJobID();
    // Flink's own wait begins with 50 ms.
    for (long pause = 1; getJobStatus(id).get() == JobStatus.INITIALIZING; pause++) {
      Thread.sleep(Math.min(pause, LONGEST_PAUSE_MILLIS));
    }
    CompletableFuture<JobResult> result = super.requestJobResult(id);
    ClientUtils.waitUntilJobInitializationFinished(
        () -> getJobStatus(id).get(), result::get, loader);
    CompletableFuture<JobResult> heard = ending = new CompletableFuture<>();
    JobClient client = new MiniClusterJobClient(id, this, loader, JobFinalizationBehavior.NOTHING);
    FutureUtils.forward(
        result.whenComplete(
            (ended, lost) -> {
              if (ended != null) {
                endings.put(id, statusOf(ended));
              }
              ending = null;
              atEnd.run();
            }),
        heard);
    return client;
  }

  /** Only the new client's constructor asks. It must hear of the end after {@code atEnd}. */
  @Override
  public CompletableFuture<JobResult> requestJobResult(JobID id) {
    return ending;
  }

  @Override
  public CompletableFuture<JobStatus> getJobStatus(JobID id) {
    JobStatus last = endings.get(id);
    return last == null ? super.getJobStatus(id) : CompletableFuture.completedFuture(last);
  }

  @Override
  public CompletableFuture<Void> closeAsync() {
    return super.closeAsync().whenComplete((closed, failure) -> NativeMemory.noteClosedCluster());
  }

  @Override
  protected DispatcherResourceManagerComponentFactory
      createDispatcherResourceManagerComponentFactory() {
    return ShortMemory.archiving(super.createDispatcherResourceManagerComponentFactory());
  }

  @Override
  protected HighAvailabilityServices createHighAvailabilityServices(
      Configuration configuration, Executor executor) throws Exception {
    return settings.mayStayIdle()
        ? ShortMemory.services(executor)
        : super.createHighAvailabilityServices(configuration, executor);
  }

  private WorkingDirectory folder() {
    return FlinkInternals.CLUSTER_FOLDER.of(this);
  }

  private static JobStatus statusOf(JobResult ended) {
    if (ended.isSuccess()) {
      return JobStatus.FINISHED;
    }
    return ended.getSerializedThrowable().isPresent() ? JobStatus.FAILED : JobStatus.CANCELED;
  }

  /** Flink would unpack and load it again for every cluster. */
  private static synchronized RpcSystem rpcSystem(ClusterSettings settings) {
    if (rpcSystem == null) {
      rpcSystem = RpcSystem.load(settings.toFlink().getConfiguration());
      Runtime.getRuntime().addShutdownHook(new Thread(LastingCluster::atExit));
    }
    return rpcSystem;
  }

  /** Closing a cluster now would start Flink's logging anew, which empties the log. */
  private static void atExit() {
    for (LastingCluster idle : IdleClusters.takeAll()) {
      IOUtils.closeQuietly(() -> idle.folder().delete());
    }
    ClassArchive.saveIfWanted();
    rpcSystem.close(); // It deletes the unpacked jar.
  }
}

package org.flinkgpu.embedded;

import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.flink.api.dag.Pipeline;
import org.apache.flink.client.deployment.executors.LocalExecutorFactory;
import org.apache.flink.client.deployment.executors.PipelineExecutorUtils;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.CoreOptions;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.core.execution.JobStatusChangedListener;
import org.apache.flink.core.execution.JobStatusChangedListenerUtils;
import org.apache.flink.core.execution.PipelineExecutor;
import org.apache.flink.core.execution.PipelineExecutorFactory;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.util.concurrent.Executors;

/**
 * Runs embedded jobs on clusters that stay up between them. Flink starts one for each job, which is
 * most of a small job's time.
 */
public final class EmbeddedExecutors extends LocalExecutorFactory {

  /** Clusters then stay for as long as the calling thread keeps the JVM alive. */
  public EmbeddedExecutors() {
    IdleClusters.keepForThisThread();
  }

  /** The class path's, where it has this jar: the SQL client loads a copy for each statement. */
  public static PipelineExecutorFactory create() {
    try {
      Class<?> lasting =
          ClassLoader.getSystemClassLoader().loadClass(EmbeddedExecutors.class.getName());
      return (PipelineExecutorFactory) lasting.getConstructor().newInstance();
    } catch (ReflectiveOperationException notOnTheClassPath) {
      return new EmbeddedExecutors();
    }
  }

  /** Starts this JVM's first cluster in the background, for jobs of the default parallelism. */
  public static void prepare(Configuration settings) {
    IdleClusters.keepForThisThread();
    IdleClusters.prepare(
        ClusterSettings.of(settings, settings.get(CoreOptions.DEFAULT_PARALLELISM)));
  }

  /** Whether Flink chose its own factory for embedded jobs. */
  public static boolean replaces(PipelineExecutorFactory chosen) {
    return chosen.getClass() == LocalExecutorFactory.class;
  }

  @Override
  public PipelineExecutor getExecutor(Configuration unused) {
    return EmbeddedExecutors::execute;
  }

  private static CompletableFuture<JobClient> execute(
      Pipeline pipeline, Configuration settings, ClassLoader loader) throws Exception {
    List<JobStatusChangedListener> listeners =
        JobStatusChangedListenerUtils.createJobStatusChangedListeners(
            loader, settings, Executors.directExecutor());
    StreamGraph graph = PipelineExecutorUtils.getStreamGraph(pipeline, settings);
    OwnJar.leaveOutOf(graph);
    // A function that cannot be serialized fails here, before it has cost a cluster.
    graph.serializeUserDefinedInstances();
    LastingCluster cluster =
        IdleClusters.take(ClusterSettings.of(settings, graph.getMaximumParallelism()));
    JobClient job;
    try {
      job = cluster.run(graph, loader, () -> IdleClusters.giveBack(cluster));
    } catch (Exception refused) {
      cluster.closeAsync();
      throw refused;
    }
    ClassArchive.noteJob();
    PipelineExecutorUtils.notifyJobStatusListeners(pipeline, graph, listeners);
    return CompletableFuture.completedFuture(job);
  }
}

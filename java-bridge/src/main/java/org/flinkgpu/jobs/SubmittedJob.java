package org.flinkgpu.jobs;

import java.time.Duration;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.apache.flink.api.common.JobExecutionResult;
import org.apache.flink.api.common.JobID;
import org.apache.flink.client.cli.ClientOptions;
import org.apache.flink.configuration.DeploymentOptions;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.util.concurrent.ExecutorThreadFactory;
import org.apache.flink.util.concurrent.FutureUtils;

/** A job that lasts no longer than its client's interest: closing it cancels it. */
final class SubmittedJob implements AutoCloseable {
  private static final Duration TIME_TO_STOP = Duration.ofSeconds(15);

  private final CompletableFuture<JobClient> client = new CompletableFuture<>();
  private final CompletableFuture<JobExecutionResult> result =
      client.thenCompose(JobClient::getJobExecutionResult);

  /** An interrupted submission could leave a job without an owner, so it has its own thread. */
  SubmittedJob(Callable<JobClient> submission, ReadableConfig configuration) {
    if (configuration.get(DeploymentOptions.SHUTDOWN_IF_ATTACHED)) {
      client.thenAccept(job -> sendHeartbeats(job, configuration));
    }
    new Thread(() -> FutureUtils.completeFromCallable(client, submission), "gpu-submit").start();
  }

  /** Waits until the cluster has the job, and throws its refusal. */
  JobID id() throws ExecutionException, InterruptedException {
    return client().getJobID();
  }

  JobClient client() throws ExecutionException, InterruptedException {
    return client.get();
  }

  /** Whether the job ended, well or badly, within the time. */
  boolean awaitEnd(Duration timeout) throws InterruptedException {
    try {
      result.get(timeout.toMillis(), TimeUnit.MILLISECONDS);
    } catch (TimeoutException | ExecutionException notFinished) {
      return result.isDone();
    }
    return true;
  }

  /** Waits for the job, and throws its failure. */
  JobExecutionResult result() throws ExecutionException, InterruptedException {
    return result.get();
  }

  @Override
  public void close() throws InterruptedException {
    JobClient job = client.exceptionally(refused -> null).join();
    if (job == null || result.isDone()) {
      return;
    }
    boolean wasInterrupted = Thread.interrupted();
    try {
      job.cancel();
      awaitEnd(TIME_TO_STOP);
    } catch (IllegalStateException clusterGone) {
      // An embedded cluster may shut down when its job ends, and then there is nothing to cancel.
    } finally {
      if (wasInterrupted) {
        Thread.currentThread().interrupt();
      }
    }
  }

  private void sendHeartbeats(JobClient job, ReadableConfig configuration) {
    ScheduledExecutorService heartbeats =
        Executors.newSingleThreadScheduledExecutor(new ExecutorThreadFactory("gpu-heartbeat"));
    long timeout = configuration.get(ClientOptions.CLIENT_HEARTBEAT_TIMEOUT).toMillis();
    long interval = configuration.get(ClientOptions.CLIENT_HEARTBEAT_INTERVAL).toMillis();
    interval = Math.min(interval, timeout / 3 + 1);
    heartbeats.scheduleAtFixedRate(
        () -> job.reportHeartbeat(System.currentTimeMillis() + timeout),
        interval,
        interval,
        TimeUnit.MILLISECONDS);
    result.whenComplete((value, failure) -> heartbeats.shutdownNow());
  }
}

package org.flinkgpu.embedded;

import java.lang.reflect.InvocationHandler;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.runtime.minicluster.MiniClusterJobClient;
import org.apache.flink.runtime.operators.coordination.CoordinationRequestGateway;
import org.apache.flink.streaming.api.operators.collect.CollectCoordinationRequest;
import org.apache.flink.table.api.internal.ResultProvider;
import org.apache.flink.table.operations.CollectModifyOperation;
import org.flinkgpu.FlinkInternals;

/**
 * Hands over an embedded query's rows as soon as it ends. Flink sleeps for 100 ms whenever it finds
 * no rows, and here that wait starts short and ends with the job.
 */
public final class PromptResults {
  private static final long FIRST_PAUSE_MILLIS = 10;
  private static final long LONGEST_PAUSE_MILLIS = 100;

  private final JobClient job;
  private final CountDownLatch ended = new CountDownLatch(1);
  private long lastOffset = -1;
  private long pause;

  private PromptResults(JobClient job) {
    this.job = job;
    job.getJobExecutionResult().whenComplete((result, failure) -> ended.countDown());
  }

  /** Takes a query that has been translated. */
  public static void install(CollectModifyOperation query) {
    ResultProvider rows = query.getSelectResultProvider();
    InvocationHandler handler =
        (proxy, method, arguments) -> {
          if (!method.getName().equals("setJobClient")
              || !(arguments[0] instanceof MiniClusterJobClient job)) {
            return Proxies.forward(rows, method, arguments);
          }
          Object iterator = FlinkInternals.COLLECTED.of(FlinkInternals.COLLECT_SINK.of(rows));
          FlinkInternals.FETCH_PAUSE.set(FlinkInternals.FETCHER.of(iterator), 0);
          return rows.setJobClient(new PromptResults(job).pausingClient());
        };
    query.setSelectResultProvider(Proxies.of(handler, ResultProvider.class));
  }

  private JobClient pausingClient() {
    InvocationHandler handler =
        (proxy, method, arguments) -> {
          if (method.getName().equals("sendCoordinationRequest")) {
            pauseIfRepeated(((CollectCoordinationRequest) arguments[1]).getOffset());
          }
          return Proxies.forward(job, method, arguments);
        };
    return Proxies.of(handler, JobClient.class, CoordinationRequestGateway.class);
  }

  private void pauseIfRepeated(long offset) {
    pause =
        offset == lastOffset
            ? Math.min(Math.max(2 * pause, FIRST_PAUSE_MILLIS), LONGEST_PAUSE_MILLIS)
            : 0;
    lastOffset = offset;
    try {
      ended.await(pause, TimeUnit.MILLISECONDS);
    } catch (InterruptedException ignored) {
      // As in Flink's own wait: the caller cancels the job instead.
    }
  }
}

package org.flinkgpu.jobs;

import java.time.Duration;
import java.time.Instant;
import java.util.Collections;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import org.apache.flink.api.common.JobExecutionResult;
import org.apache.flink.api.common.JobID;
import org.apache.flink.util.ExceptionUtils;

/**
 * Bounds a job's wait for slots. A cluster goes by its own {@code slot.request.timeout}, which may
 * be longer or shorter, so the client keeps the time.
 */
final class SlotWait {
  private static final Duration FIRST_PAUSE = Duration.ofSeconds(1);

  private final Cluster cluster;
  private final Duration timeout;

  static final class TooFewSlots extends Exception {
    private static final long serialVersionUID = 1L;
  }

  /** {@code cluster} is null when embedded, where Flink keeps to the job's own timeout. */
  SlotWait(Cluster cluster, Duration timeout) {
    this.cluster = cluster;
    this.timeout = timeout;
  }

  /** Runs the job, whose last vertex needs {@code tasks} slots at once. */
  JobExecutionResult run(Callable<SubmittedJob> submission, int tasks) throws Exception {
    Instant deadline = null;
    for (Duration pause = FIRST_PAUSE; ; pause = pause.multipliedBy(2)) {
      try (SubmittedJob job = submission.call()) {
        if (cluster != null) {
          job.id(); // Sending large constants is no wait for slots.
          deadline = Objects.requireNonNullElse(deadline, Instant.now().plus(timeout));
          awaitSlots(job, tasks, deadline);
        }
        return job.result();
      } catch (ExecutionException failure) {
        if (!ExceptionUtils.stringifyException(failure).contains("NoResourceAvailableException")) {
          throw failure;
        }
      }
      if (deadline == null) {
        throw new TooFewSlots();
      }
      Duration left = Duration.between(Instant.now(), deadline).minus(FIRST_PAUSE);
      if (left.isNegative()) {
        throw new TooFewSlots();
      }
      Thread.sleep(Collections.min(List.of(pause, left)).toMillis());
    }
  }

  /** The time only counts while no task upstream is at work. */
  private void awaitSlots(SubmittedJob job, int tasks, Instant firstDeadline) throws Exception {
    JobID id = job.id();
    Instant deadline = latest(firstDeadline, Instant.now().plus(FIRST_PAUSE));
    while (!job.awaitEnd(Duration.between(Instant.now(), deadline))) {
      List<Cluster.Tasks> vertices = cluster.tasks(id);
      Instant now = Instant.now();
      for (Cluster.Tasks vertex : vertices) {
        if (vertex.name().contains("End: Writer")) {
          if (vertex.active() + vertex.finished() >= tasks) {
            return;
          }
        } else if (vertex.active() > 0) {
          deadline = now.plus(timeout);
        } else if (vertex.millisSinceEnd() >= 0) {
          deadline = latest(deadline, now.minusMillis(vertex.millisSinceEnd()).plus(timeout));
        }
      }
      if (!now.isBefore(deadline)) {
        throw new TooFewSlots();
      }
    }
  }

  private static Instant latest(Instant first, Instant second) {
    return first.isAfter(second) ? first : second;
  }
}

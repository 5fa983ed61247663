package org.flinkgpu.jobs;

import java.time.Duration;
import java.time.Instant;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.flink.api.common.BatchShuffleMode;
import org.apache.flink.api.common.RuntimeExecutionMode;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.ExecutionOptions;
import org.apache.flink.configuration.JobManagerOptions;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.table.data.RowData;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.session.GpuOptions;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Placement;
import org.flinkgpu.sql.calls.Plans;

/**
 * How many ranks a gang has where the caller does not say: one for each GPU, up to the parallelism.
 * Ranks that share a card only take turns on it.
 *
 * @param mayHaveGpus false where the client knows that there are none
 */
public record GangSize(Jobs jobs, Placement placement, boolean mayHaveGpus)
    implements Callable<Integer> {
  // TaskManagers come and go.
  private static final Duration REMEMBERED = Duration.ofMinutes(5);
  private static final Map<Object, Survey> SURVEYS = new ConcurrentHashMap<>();

  private record Survey(int gpus, Instant until) {}

  @Override
  public Integer call() throws Exception {
    Configuration settings = jobs.settings();
    int parallelism = Jobs.parallelism(settings);
    String request =
        placement.device() != null
            ? placement.device()
            : GpuOptions.from(settings).get("gpu.device").strip();
    boolean isOnCpu =
        request.equals("cpu") || (request.equals("auto") && placement.stayOnCpu() != null);
    if (parallelism == 1 || isOnCpu || !mayHaveGpus) {
      return parallelism;
    }
    Map<String, String> question = new TreeMap<>(settings.toMap());
    question.keySet().removeIf(key -> !key.matches("gpu\\..*|rest\\..*|.*cluster-id|yarn.*\\.id"));
    question.put(request, "for " + parallelism);
    Survey survey = SURVEYS.get(question);
    if (survey == null || Instant.now().isAfter(survey.until)) {
      try {
        survey = new Survey(countGpus(request, parallelism), Instant.now().plus(REMEMBERED));
      } catch (SlotWait.TooFewSlots none) {
        return parallelism; // The gang will say how many are missing.
      }
      SURVEYS.put(question, survey);
    }
    return survey.gpus == 0 ? parallelism : Math.min(survey.gpus, parallelism);
  }

  /** Asks the TaskManagers, with a job that reads nothing. Its workers then serve the gang. */
  private int countGpus(String request, int subtasks) throws Exception {
    Configuration settings = jobs.settings();
    Duration timeout = GpuOptions.from(settings).duration("gpu.gang.slot-timeout");
    // Every scheduler takes such a job, and runs it on however few slots.
    settings
        .set(ExecutionOptions.RUNTIME_MODE, RuntimeExecutionMode.BATCH)
        .set(ExecutionOptions.BATCH_SHUFFLE_MODE, BatchShuffleMode.ALL_EXCHANGES_BLOCKING)
        .set(JobManagerOptions.SCHEDULER, JobManagerOptions.SchedulerType.Default)
        .set(JobManagerOptions.SLOT_REQUEST_TIMEOUT, timeout);
    SessionSpec session =
        Plans.session(
            "find GPUs",
            Plans.end("empty", Plans.NO_COLUMNS),
            List.of(),
            Plans.ring(Plans.RECEIPT),
            new Placement(request, false, null),
            settings);
    DataStream<RowData> rows = Sessions.read(jobs.tickets(subtasks, settings), session);
    try (Cluster cluster = jobs.cluster()) {
      Callable<SubmittedJob> submission =
          () -> jobs.submit(jobs.graph(rows, "find GPUs", settings), settings, graph -> {});
      return (int)
          new SlotWait(cluster, timeout)
              .run(submission, 1).getAllAccumulatorResults().keySet().stream()
                  .filter(name -> name.startsWith("gpu.cards."))
                  .count();
    }
  }
}

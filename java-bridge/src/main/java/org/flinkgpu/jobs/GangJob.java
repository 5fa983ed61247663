package org.flinkgpu.jobs;

import java.time.Duration;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.flink.api.common.JobExecutionResult;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.RestartStrategyOptions;
import org.apache.flink.runtime.executiongraph.failover.RestartBackoffTimeStrategy;
import org.apache.flink.runtime.executiongraph.failover.RestartBackoffTimeStrategyFactoryLoader;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.streaming.api.graph.StreamNode;
import org.apache.flink.table.data.RowData;
import org.apache.flink.util.ExceptionUtils;
import org.apache.flink.util.TimeUtils;
import org.flinkgpu.GpuException;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Plans;

/**
 * Launches a gang: a job in which every rank runs the same body at once. Python, SQL and Java all
 * come here. A rank is {@code worker/gang.py}.
 */
public final class GangJob implements Callable<String> {
  private static final Pattern REMEDY = Pattern.compile("\\[flink-gpu remedy] (\\{.*})");
  private static final Pattern LOST =
      Pattern.compile(
          "(The h|H)eartbeat of TaskManager with id .*|TaskManager with id .* is no longer reachable.*"
              + "|(?<=TransportException: ).*|The TaskExecutor is shutting down.*"
              + "|TaskExecutor .* has no more allocated slots.*");

  private final Jobs jobs;
  private final String name;
  private final DataStream<RowData> stream;
  private final int ranks;
  private final Integer restarts;
  private SessionSpec spec;
  private int slots;

  /**
   * @param stream null, or the rows that are dealt to the ranks as they are made
   * @param restarts how often the whole gang starts again after a failure; null follows Flink's
   *     restart strategy
   */
  public GangJob(
      Jobs jobs,
      String name,
      DataStream<RowData> stream,
      SessionSpec spec,
      int ranks,
      Integer restarts) {
    this.jobs = jobs;
    this.name = name;
    this.stream = stream;
    this.spec = spec;
    this.ranks = ranks;
    this.restarts = restarts;
  }

  /** The job's counters and its ranks' {@code receipts}, as JSON. */
  @Override
  public String call() throws Exception {
    JobExecutionResult result = run();
    return Jobs.report(result).set("receipts", Json.of(receiptsOf(result))).toString();
  }

  /** The receipts that the ranks have sent. */
  public List<JsonNode> receipts() throws Exception {
    return receiptsOf(run());
  }

  private static List<JsonNode> receiptsOf(JobExecutionResult result) {
    List<String> sent = result.getAccumulatorResult(Sessions.GANG_RECEIPTS);
    return sent == null ? List.of() : sent.stream().map(Json::parse).toList();
  }

  private JobExecutionResult run() throws Exception {
    Duration timeout = spec.options().duration("gpu.gang.slot-timeout");
    try (Cluster cluster = jobs.cluster()) {
      Configuration ofCluster = cluster == null ? null : cluster.settings();
      Scheduling scheduling = Scheduling.on(ofCluster);
      RestartBackoffTimeStrategy strategy = restartStrategy(ofCluster);
      for (int attempt = 0; ; attempt++) {
        spec = merged(Json.object().set("sink", Json.object().put("attempt", attempt)));
        Exception failure;
        try {
          return new SlotWait(cluster, timeout).run(() -> submit(scheduling, timeout), ranks);
        } catch (SlotWait.TooFewSlots starved) {
          failure = tooFewSlots(cluster, timeout);
          // Later on, a TaskManager that was lost may be on its way back.
          if (attempt == 0) {
            throw failure;
          }
        } catch (ExecutionException failed) {
          if (takesRemedy(failed)) {
            continue;
          }
          if (!hasRun(failed) || wouldFailAgain(failed)) {
            throw failed;
          }
          failure = lostTaskManager(failed).map(Exception.class::cast).orElse(failed);
        }
        strategy.notifyFailure(failure);
        if (!strategy.canRestart()) {
          throw failure;
        }
        Thread.sleep(strategy.getBackoffTime());
      }
    }
  }

  private SubmittedJob submit(Scheduling scheduling, Duration slotTimeout) {
    if (scheduling == Scheduling.IN_STAGES && stream != null && !jobs.isBatch()) {
      throw GpuException.setup(
          name
              + " reads a table of streaming mode, but the cluster's jobmanager.scheduler,"
              + " AdaptiveBatch, runs only batch jobs. Use batch mode.");
    }
    Configuration settings = scheduling.configure(jobs.settings(), slotTimeout);
    DataStream<RowData> input = stream == null ? jobs.tickets(1, settings) : stream;
    if (scheduling == Scheduling.PINNED && Scheduling.hasBlockingExchange(input)) {
      return submit(Scheduling.IN_STAGES, slotTimeout);
    }
    StreamGraph graph = jobs.graph(Sessions.gang(input, spec, ranks), name, settings);
    slots =
        scheduling == Scheduling.IN_STAGES
            ? ranks
            : graph.getStreamNodes().stream().mapToInt(StreamNode::getParallelism).max().orElse(1);
    return jobs.submit(graph, settings, scheduling::finish);
  }

  private RestartBackoffTimeStrategy restartStrategy(Configuration ofCluster) {
    Configuration own = jobs.settings();
    if (restarts != null) {
      own.set(RestartStrategyOptions.RESTART_STRATEGY, "fixed-delay")
          .set(RestartStrategyOptions.RESTART_STRATEGY_FIXED_DELAY_ATTEMPTS, restarts)
          .set(RestartStrategyOptions.RESTART_STRATEGY_FIXED_DELAY_DELAY, Duration.ofSeconds(1));
    }
    return RestartBackoffTimeStrategyFactoryLoader.createRestartBackoffTimeStrategyFactory(
            own, ofCluster == null ? own : ofCluster, false)
        .create();
  }

  /** A rank may name a change to the plan with which it could succeed. Each is tried once. */
  private boolean takesRemedy(ExecutionException failure) {
    Matcher remedy = REMEDY.matcher(ExceptionUtils.stringifyException(failure));
    if (!remedy.find()) {
      return false;
    }
    SessionSpec before = spec;
    spec = merged(Json.parse(remedy.group(1)));
    return !spec.plan().equals(before.plan());
  }

  private SessionSpec merged(JsonNode changes) {
    return Plans.edited(
        spec,
        plan ->
            changes
                .fieldNames()
                .forEachRemaining(
                    part -> ((ObjectNode) plan.get(part)).setAll((ObjectNode) changes.get(part))));
  }

  /** False for a job that was refused or cancelled, which no restart strategy covers. */
  private static boolean hasRun(ExecutionException failure) {
    return ExceptionUtils.stringifyException(failure).contains("Recovery is suppressed by");
  }

  /** A wrong argument, bad data or a diverging loss, which some strategies would retry for ever. */
  private boolean wouldFailAgain(ExecutionException failure) {
    return GpuException.among(failure, name) instanceof GpuException cause
        && List.of("UsageError", "DataError", "NumericalError").contains(cause.kind());
  }

  private Optional<GpuException> lostTaskManager(ExecutionException failure) {
    String text = ExceptionUtils.stringifyException(failure);
    Matcher lost = LOST.matcher(text);
    if (GpuException.isIn(text) || !lost.find()) {
      return Optional.empty();
    }
    return Optional.of(
        new GpuException(
            "GangError",
            String.format(
                "%s lost a TaskManager, and its ranks with it: %s%nRun it again when the cluster has"
                    + " enough slots. Training with an output resumes from its last checkpoint.",
                name, lost.group().strip())));
  }

  private GpuException tooFewSlots(Cluster cluster, Duration timeout) {
    String available = jobs.settings().getString("taskmanager.numberOfTaskSlots", "fewer");
    if (cluster != null) {
      Cluster.Slots found = cluster.slots();
      available = String.format("%d, of which %d are free", found.total(), found.free());
    }
    return new GpuException(
        "GangError",
        String.format(
            "%s needs %d slots at once, but the cluster has %s. Use fewer workers or a lower"
                + " parallelism, add TaskManagers, or raise gpu.gang.slot-timeout (%s).",
            name, slots, available, TimeUtils.formatWithHighestUnit(timeout)));
  }
}

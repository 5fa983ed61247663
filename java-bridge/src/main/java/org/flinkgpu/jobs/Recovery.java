package org.flinkgpu.jobs;

import java.util.Collection;
import java.util.Map;
import java.util.Optional;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.flink.api.common.JobID;
import org.apache.flink.client.deployment.application.executors.EmbeddedExecutorServiceLoader;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.routing.Routing;

/**
 * What a highly available application knows of its earlier runs: their jobs' names and ids. Flink
 * runs the program again from its start, and skips each job that it knows by name.
 */
public final class Recovery {
  private static final Pattern MARKED = Pattern.compile("(?s).* \\[(\\p{XDigit}{12})\\.\\w{8}]");

  private Recovery() {}

  /**
   * Whether an earlier run got further than this one has. What the program removes now was removed
   * then, and a job that Flink is going to skip may have written it anew.
   */
  public static boolean isRepeating() {
    StreamExecutionEnvironment env = StreamExecutionEnvironment.getExecutionEnvironment();
    if (!(Routing.executorsOf(env) instanceof EmbeddedExecutorServiceLoader executors)) {
      return false;
    }
    return jobsOf(env).entrySet().stream()
        .filter(named -> !MARKED.matcher(named.getKey()).matches())
        .anyMatch(
            named ->
                !FlinkInternals.SUBMITTED_JOBS
                    .<Collection<?>>of(executors)
                    .containsAll(named.getValue()));
  }

  /** A name that no job has had, and that tells a later run of the {@code deployment}. */
  static String marked(String name, String deployment, String unique) {
    return String.format("%s [%s.%s]", name, deployment, unique);
  }

  /** The cluster's own ids would not do: they stay the same when it is deployed anew. */
  static Optional<String> deployment(StreamExecutionEnvironment env) {
    return jobsOf(env).keySet().stream()
        .map(MARKED::matcher)
        .filter(Matcher::matches)
        .map(name -> name.group(1))
        .findFirst();
  }

  private static Map<String, Collection<JobID>> jobsOf(StreamExecutionEnvironment env) {
    Object ids = FlinkInternals.JOB_IDS.isExpected() ? FlinkInternals.JOB_IDS.of(env) : null;
    return ids != null && FlinkInternals.RECOVERED_JOBS.isOn(ids)
        ? FlinkInternals.RECOVERED_JOBS.of(ids)
        : Map.of();
  }
}

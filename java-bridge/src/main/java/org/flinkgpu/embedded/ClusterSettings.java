package org.flinkgpu.embedded;

import java.time.Duration;
import java.util.Map;
import java.util.TreeMap;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.CoreOptions;
import org.apache.flink.configuration.PipelineOptions;
import org.apache.flink.configuration.ResourceManagerOptions;
import org.apache.flink.configuration.RestOptions;
import org.apache.flink.configuration.TaskManagerOptions;
import org.apache.flink.runtime.jobmanager.HighAvailabilityMode;
import org.apache.flink.runtime.minicluster.MiniClusterConfiguration;
import org.apache.flink.runtime.minicluster.RpcServiceSharing;
import org.apache.flink.util.MathUtils;

/**
 * The cluster that Flink would start for a job. Only jobs that agree on it share one, so each gets
 * the slots, the memory and the scheduler that its own settings ask for.
 */
record ClusterSettings(Map<String, String> options) {
  /** Options that only the planner or the job's graph reads. Any other may shape the cluster. */
  private static final Pattern OF_THE_JOB =
      Pattern.compile(
          "(__)?table\\..*|\\$internal\\.flink-gpu\\..*|pipeline\\.(name|jars|object-reuse)"
              + "|execution\\.runtime-mode|parallelism\\.default");

  private static final Pattern SEEN_FROM_OUTSIDE =
      Pattern.compile("(metrics|traces|events)\\.reporter.*|\\$internal\\.pipeline\\.job-id");
  private static final Pattern PORT =
      Pattern.compile("rest\\.bind-port|blob\\.server\\.port|taskmanager\\..*port");

  static ClusterSettings of(Configuration job, int parallelism) {
    Configuration own = new Configuration(job);
    own.set(RestOptions.BIND_PORT, own.getOptional(RestOptions.BIND_PORT).orElse("0"));
    if (!own.contains(TaskManagerOptions.NUM_TASK_SLOTS)) {
      int most =
          own.get(PipelineOptions.PARALLELISM_OVERRIDES).values().stream()
              .mapToInt(Integer::parseInt)
              .reduce(Math.max(1, parallelism), Math::max);
      int managers = own.get(TaskManagerOptions.MINI_CLUSTER_NUM_TASK_MANAGERS);
      own.set(TaskManagerOptions.NUM_TASK_SLOTS, MathUtils.divideRoundUp(most, managers));
    }
    Map<String, String> options = new TreeMap<>(own.toMap());
    options.keySet().removeIf(OF_THE_JOB.asMatchPredicate());
    return new ClusterSettings(options);
  }

  /** An idle cluster must hold no port, leadership or name that the next one needs. */
  boolean mayStayIdle() {
    return HighAvailabilityMode.fromConfig(Configuration.fromMap(options))
            == HighAvailabilityMode.NONE
        && options.entrySet().stream()
            .noneMatch(
                option ->
                    SEEN_FROM_OUTSIDE.matcher(option.getKey()).matches()
                        || (PORT.matcher(option.getKey()).matches()
                            && !option.getValue().equals("0")));
  }

  MiniClusterConfiguration toFlink() {
    Configuration settings = Configuration.fromMap(options);
    if (OwnJar.IS_ON_CLASS_PATH) {
      var first = CoreOptions.ALWAYS_PARENT_FIRST_LOADER_PATTERNS_ADDITIONAL;
      settings.set(
          first, Stream.concat(settings.get(first).stream(), Stream.of("org.flinkgpu.")).toList());
    }
    // The delay gathers the requests of many jobs, and there is only one.
    zeroUnlessSet(settings, ResourceManagerOptions.REQUIREMENTS_CHECK_DELAY);
    // After that time, a job would be refused while the last one's slots are on their way back.
    zeroUnlessSet(settings, ResourceManagerOptions.STANDALONE_CLUSTER_STARTUP_PERIOD_TIME);
    return new MiniClusterConfiguration.Builder()
        .setConfiguration(settings)
        .setNumTaskManagers(settings.get(TaskManagerOptions.MINI_CLUSTER_NUM_TASK_MANAGERS))
        .setNumSlotsPerTaskManager(settings.get(TaskManagerOptions.NUM_TASK_SLOTS))
        .setRpcServiceSharing(RpcServiceSharing.SHARED)
        .build();
  }

  private static void zeroUnlessSet(Configuration settings, ConfigOption<Duration> option) {
    settings.set(option, settings.getOptional(option).orElse(Duration.ZERO));
  }
}

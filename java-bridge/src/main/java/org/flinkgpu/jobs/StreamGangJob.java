package org.flinkgpu.jobs;

import java.time.Duration;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import org.apache.flink.configuration.CheckpointingOptions;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.core.execution.CheckpointingMode;
import org.apache.flink.core.execution.SavepointFormatType;
import org.apache.flink.runtime.client.JobCancellationException;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.table.data.RowData;
import org.apache.flink.util.ExceptionUtils;
import org.flinkgpu.GpuException;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.session.SessionSpec;

/**
 * A gang that learns from a stream. Unlike other gangs it takes checkpoints, Flink restarts it, and
 * on a cluster it may outlive its client.
 */
public final class StreamGangJob {
  private final SubmittedJob job;

  /** The {@code defaults} count where neither the job nor its cluster has the option. */
  public StreamGangJob(
      Jobs jobs,
      String name,
      DataStream<RowData> stream,
      SessionSpec spec,
      int ranks,
      boolean outlivesClient,
      Map<String, String> defaults,
      Map<String, String> overrides) {
    Configuration settings = jobs.lastingSettings();
    if (!outlivesClient) {
      settings.addAll(jobs.settings());
    }
    try (Cluster cluster = jobs.cluster()) {
      Configuration ofCluster = cluster == null ? settings : cluster.settings();
      defaults.forEach(
          (key, value) ->
              settings.setString(key, settings.getString(key, ofCluster.getString(key, value))));
    }
    overrides.forEach(settings::setString);
    if (!CheckpointingOptions.isCheckpointingEnabled(settings)) {
      throw GpuException.usage(
          name + " needs checkpoints. Set execution.checkpointing.interval above 0.");
    }
    if (settings.get(CheckpointingOptions.CHECKPOINTING_CONSISTENCY_MODE)
        != CheckpointingMode.EXACTLY_ONCE) {
      throw GpuException.usage(
          name + " learns each event once, so execution.checkpointing.mode must be EXACTLY_ONCE.");
    }
    if (!settings.contains(CheckpointingOptions.CHECKPOINTS_DIRECTORY)) {
      throw GpuException.usage(
          name
              + " keeps its model in Flink's checkpoints. Set execution.checkpointing.dir to a folder that"
              + " every TaskManager sees.");
    }
    DataStream<RowData> ranked = Sessions.streamGang(stream, spec, ranks);
    job = jobs.submit(jobs.graph(ranked, name, settings), settings, graph -> {});
  }

  /** Waits until the cluster has the job. */
  public Callable<String> id() {
    return () -> job.id().toString();
  }

  public boolean hasEnded() throws InterruptedException {
    return job.awaitEnd(Duration.ZERO);
  }

  /** Waits for the end, and throws the job's failure. To be cancelled is none. */
  public Callable<Void> end() {
    return () -> {
      try {
        job.result();
      } catch (ExecutionException failure) {
        if (ExceptionUtils.findThrowable(failure, JobCancellationException.class).isEmpty()) {
          throw failure;
        }
      }
      return null;
    };
  }

  /** Gives the savepoint's path. A null {@code folder} stands for Flink's own setting. */
  public Callable<String> savepoint(String folder, boolean stops) {
    SavepointFormatType format = SavepointFormatType.CANONICAL;
    return () ->
        stops
            ? job.client().stopWithSavepoint(false, folder, format).get()
            : job.client().triggerSavepoint(folder, format).get();
  }

  public void cancel() throws InterruptedException {
    job.close();
  }
}

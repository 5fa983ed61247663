package org.flinkgpu.jobs;

import java.util.List;
import org.apache.flink.api.common.JobID;
import org.apache.flink.configuration.Configuration;

/** What a client can learn of the cluster that runs its jobs. */
interface Cluster extends AutoCloseable {
  record Slots(int total, int free) {}

  /**
   * The tasks of one vertex.
   *
   * @param active those that hold a slot
   * @param millisSinceEnd the time since the last of them ended, or negative before that
   */
  record Tasks(String name, int active, int finished, long millisSinceEnd) {}

  /** The JobManager's own configuration, which chooses the scheduler whatever a job asks for. */
  Configuration settings();

  Slots slots();

  /** A job's vertices, as far as its scheduler has made them. */
  List<Tasks> tasks(JobID job);

  @Override
  void close();
}

package org.flinkgpu.embedded;

import java.time.Duration;
import java.util.Arrays;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import org.apache.flink.api.common.JobID;
import org.apache.flink.runtime.entrypoint.component.DispatcherResourceManagerComponentFactory;
import org.apache.flink.runtime.highavailability.HighAvailabilityServices;
import org.apache.flink.runtime.highavailability.JobResultStore;
import org.apache.flink.runtime.highavailability.nonha.embedded.EmbeddedHaServices;
import org.apache.flink.runtime.highavailability.nonha.embedded.EmbeddedJobResultStore;
import org.flinkgpu.Flink22;
import org.flinkgpu.FlinkInternals;

/** Parts for a MiniCluster that forgets its jobs. Flink's own keep each one's graph and results. */
final class ShortMemory {
  private ShortMemory() {}

  /** The same components, with an archive of the last job alone. */
  static DispatcherResourceManagerComponentFactory archiving(
      DispatcherResourceManagerComponentFactory components) {
    return Proxies.of(
        (proxy, method, arguments) ->
            Proxies.forward(
                components, method, Arrays.stream(arguments).map(ShortMemory::bounded).toArray()),
        DispatcherResourceManagerComponentFactory.class);
  }

  /** Services for one JVM, which drop a job's records once it has been cleaned up. */
  static HighAvailabilityServices services(Executor executor) {
    JobResultStore results =
        new EmbeddedJobResultStore() {
          @Override
          public void markResultAsCleanInternal(JobID job) {
            FlinkInternals.CLEAN_RESULTS.<Map<?, ?>>of(this).clear();
            super.markResultAsCleanInternal(job);
          }
        };
    return new EmbeddedHaServices(executor) {
      @Override
      public JobResultStore getJobResultStore() {
        return results;
      }

      @Override
      public CompletableFuture<Void> globalCleanupAsync(JobID job, Executor unused) {
        synchronized (lock) {
          FlinkInternals.JOB_LEADERS.<Map<?, ?>>of(this).remove(job);
        }
        if (!Flink22.isRunning()) {
          Object applications = FlinkInternals.APPLICATION_RESULTS.of(this);
          FlinkInternals.CLEAN_APPLICATIONS.<Map<?, ?>>of(applications).clear();
        }
        return CompletableFuture.completedFuture(null);
      }
    };
  }

  private static Object bounded(Object argument) {
    FlinkInternals archive = FlinkInternals.NEW_ARCHIVE;
    return archive.isOn(argument)
        ? archive.beside(argument, Duration.ZERO, 1, null, null)
        : argument;
  }
}

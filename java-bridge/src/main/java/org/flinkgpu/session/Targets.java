package org.flinkgpu.session;

import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.DeploymentOptions;

/** Where a job's settings send it. */
public final class Targets {
  private Targets() {}

  /** Whether jobs with these settings run inside the client's JVM. */
  public static boolean isEmbedded(Configuration settings) {
    return "local".equals(settings.get(DeploymentOptions.TARGET));
  }
}

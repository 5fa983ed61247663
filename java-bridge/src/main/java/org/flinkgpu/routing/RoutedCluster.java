package org.flinkgpu.routing;

import org.apache.flink.client.deployment.ClusterClientFactory;
import org.apache.flink.client.deployment.ClusterDescriptor;
import org.apache.flink.client.deployment.ClusterSpecification;
import org.apache.flink.client.deployment.DefaultClusterClientServiceLoader;
import org.apache.flink.configuration.Configuration;

/** Lets {@code SHOW JOBS} and {@code STOP JOB} find the cluster behind a {@code gpu-} target. */
public final class RoutedCluster implements ClusterClientFactory<Object> {
  @Override
  public boolean isCompatibleWith(Configuration settings) {
    return Routing.isNamedIn(settings);
  }

  @Override
  public ClusterDescriptor<Object> createClusterDescriptor(Configuration settings) {
    return real(settings).createClusterDescriptor(Routing.withRealTarget(settings));
  }

  @Override
  public Object getClusterId(Configuration settings) {
    return real(settings).getClusterId(Routing.withRealTarget(settings));
  }

  @Override
  public ClusterSpecification getClusterSpecification(Configuration settings) {
    return real(settings).getClusterSpecification(Routing.withRealTarget(settings));
  }

  private static ClusterClientFactory<Object> real(Configuration settings) {
    return new DefaultClusterClientServiceLoader()
        .getClusterClientFactory(Routing.withRealTarget(settings));
  }
}

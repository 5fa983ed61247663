package org.flinkgpu.routing;

import org.apache.flink.client.deployment.executors.LocalExecutor;
import org.apache.flink.client.deployment.executors.LocalExecutorFactory;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.core.execution.PipelineExecutor;
import org.apache.flink.core.execution.PipelineExecutorFactory;
import org.apache.flink.runtime.minicluster.MiniCluster;
import org.apache.flink.runtime.rpc.RpcSystem;
import org.apache.flink.util.Reference;

/**
 * Runs each embedded job on a cluster of its own, as Flink does, but loads the RPC library once.
 * Flink unpacks and loads it again for every cluster, which is most of a small job's time.
 */
final class EmbeddedExecutors extends LocalExecutorFactory {
  private static RpcSystem rpcSystem;

  /** This factory where Flink chose its own for embedded jobs, and else the one that it chose. */
  static PipelineExecutorFactory inPlaceOf(PipelineExecutorFactory chosen) {
    return chosen.getClass() == LocalExecutorFactory.class ? new EmbeddedExecutors() : chosen;
  }

  @Override
  public PipelineExecutor getExecutor(Configuration configuration) {
    return LocalExecutor.createWithFactory(
        configuration,
        cluster -> new MiniCluster(cluster, () -> Reference.borrowed(rpcSystem(configuration))));
  }

  private static synchronized RpcSystem rpcSystem(Configuration configuration) {
    if (rpcSystem == null) {
      rpcSystem = RpcSystem.load(configuration);
      // Closing it deletes the unpacked jar.
      Runtime.getRuntime().addShutdownHook(new Thread(rpcSystem::close));
    }
    return rpcSystem;
  }
}

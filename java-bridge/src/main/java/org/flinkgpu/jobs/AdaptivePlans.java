package org.flinkgpu.jobs;

import org.apache.flink.api.common.typeutils.TypeSerializer;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.streaming.api.graph.StreamEdge;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.streaming.api.graph.StreamNode;
import org.apache.flink.streaming.runtime.partitioner.ForwardForConsecutiveHashPartitioner;
import org.apache.flink.streaming.runtime.partitioner.ForwardForUnspecifiedPartitioner;
import org.apache.flink.streaming.runtime.partitioner.ForwardPartitioner;
import org.apache.flink.streaming.runtime.partitioner.RebalancePartitioner;
import org.apache.flink.table.runtime.operators.join.adaptive.AdaptiveJoin;

/**
 * Flink plans batch joins and some exchanges as placeholders, which its adaptive scheduler settles
 * as the job runs. A gang needs the default scheduler, so its plan is settled before submission.
 */
final class AdaptivePlans {
  private AdaptivePlans() {}

  static void settle(StreamGraph graph, ClassLoader loader, Configuration configuration) {
    for (StreamNode node : graph.getStreamNodes()) {
      node.getInEdges().forEach(edge -> settleExchange(graph, edge));
      if (node.getOperatorFactory() instanceof AdaptiveJoin join) {
        if (join.shouldReorderInputs()) {
          swapInputs(node);
        }
        join.genOperatorFactory(loader, configuration);
      }
    }
  }

  private static void settleExchange(StreamGraph graph, StreamEdge edge) {
    boolean aligned =
        graph.getSourceVertex(edge).getParallelism()
            == graph.getTargetVertex(edge).getParallelism();
    if (edge.getPartitioner() instanceof ForwardForConsecutiveHashPartitioner<?> hashed) {
      edge.setPartitioner(aligned ? new ForwardPartitioner<>() : hashed.getHashPartitioner());
    } else if (edge.getPartitioner() instanceof ForwardForUnspecifiedPartitioner) {
      edge.setPartitioner(aligned ? new ForwardPartitioner<>() : new RebalancePartitioner<>());
    }
  }

  /** A hash join builds its table from its first input. */
  private static void swapInputs(StreamNode node) {
    for (StreamEdge edge : node.getInEdges()) {
      edge.setTypeNumber(3 - edge.getTypeNumber());
    }
    TypeSerializer<?>[] serializers = node.getTypeSerializersIn();
    node.setSerializersIn(serializers[1], serializers[0]);
  }
}

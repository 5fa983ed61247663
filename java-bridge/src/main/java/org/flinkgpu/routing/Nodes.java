package org.flinkgpu.routing;

import java.util.Optional;
import org.apache.flink.streaming.api.graph.StreamNode;
import org.apache.flink.streaming.api.operators.SimpleOperatorFactory;
import org.apache.flink.streaming.api.operators.StreamOperatorFactory;
import org.apache.flink.table.runtime.generated.GeneratedClass;
import org.apache.flink.table.runtime.operators.CodeGenOperatorFactory;

/** What a node of a job's graph runs. */
final class Nodes {
  private Nodes() {}

  /** Null where the operator is only made when the job starts. */
  static Object operatorOf(StreamOperatorFactory<?> factory) {
    return factory instanceof SimpleOperatorFactory<?> simple ? simple.getOperator() : null;
  }

  /** The generated class of a Calc: Flink's operator for projections and filters. */
  static Optional<GeneratedClass<?>> calcIn(StreamNode node) {
    return node.getOperatorFactory() instanceof CodeGenOperatorFactory<?> generated
            && generated.getGeneratedClass().getClassName().contains("ExecCalc")
        ? Optional.of(generated.getGeneratedClass())
        : Optional.empty();
  }
}

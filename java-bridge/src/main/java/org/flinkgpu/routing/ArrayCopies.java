package org.flinkgpu.routing;

import java.util.Arrays;
import java.util.List;
import java.util.stream.Stream;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.streaming.api.graph.StreamNode;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.functions.UserDefinedFunction;
import org.apache.flink.table.runtime.generated.GeneratedClass;
import org.apache.flink.table.runtime.typeutils.ArrayDataSerializer;
import org.apache.flink.table.types.logical.LogicalType;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.operators.GpuOperator;
import org.flinkgpu.sql.vectors.VectorFunction;

/**
 * Flink's Calc copies each array that it reads, though it holds none beyond its row. Beside a GPU
 * operator or around a {@code VEC_} function, that is a large part of a job's time.
 *
 * <p>The next operator cannot count on those copies, since a Calc that only filters makes none. A
 * user's function might, so a Calc that calls one is left alone.
 */
final class ArrayCopies {
  private ArrayCopies() {}

  static void spareIn(StreamNode node, StreamGraph graph) {
    Object[] references =
        Nodes.calcIn(node).map(GeneratedClass::getReferences).orElse(new Object[0]);
    List<Object> functions =
        Arrays.stream(references).filter(UserDefinedFunction.class::isInstance).toList();
    boolean isOurs = !functions.isEmpty() || isBesideGpuOperator(node, graph);
    if (isOurs && functions.stream().allMatch(VectorFunction.class::isInstance)) {
      Arrays.setAll(
          references,
          at ->
              references[at] instanceof ArrayDataSerializer copier
                  ? new Lender(FlinkInternals.ARRAY_ELEMENT.of(copier))
                  : references[at]);
    }
  }

  private static boolean isBesideGpuOperator(StreamNode node, StreamGraph graph) {
    return Stream.concat(
            node.getInEdges().stream().map(graph::getSourceVertex),
            node.getOutEdges().stream().map(graph::getTargetVertex))
        .anyMatch(
            neighbour -> Nodes.operatorOf(neighbour.getOperatorFactory()) instanceof GpuOperator);
  }

  private static final class Lender extends ArrayDataSerializer {
    private static final long serialVersionUID = 1L;

    Lender(LogicalType element) {
      super(element);
    }

    @Override
    public ArrayData copy(ArrayData array) {
      return array;
    }
  }
}

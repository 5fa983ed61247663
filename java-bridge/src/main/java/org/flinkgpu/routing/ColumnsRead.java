package org.flinkgpu.routing;

import java.util.HashSet;
import java.util.Optional;
import java.util.Set;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.flink.streaming.api.graph.StreamEdge;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.streaming.api.graph.StreamNode;
import org.apache.flink.streaming.api.graph.StreamingJobGraphGenerator;
import org.apache.flink.table.runtime.generated.GeneratedClass;

/**
 * Which columns of an operator's output are read. Flink pushes no projection into {@code
 * ML_PREDICT}, so each input vector would be held for a Calc that drops it.
 */
final class ColumnsRead {
  /** Generated code calls its input row {@code in1}. Any use of another form may read all of it. */
  private static final Pattern USE =
      Pattern.compile(
          "\\bin1\\b(?:\\.(?:isNullAt|get\\w+)\\((\\d+)[,)]|(\\.getRowKind\\(\\)|\\s*=[^=]))?");

  private ColumnsRead() {}

  /** Empty where that is not known. */
  static Optional<Set<Integer>> after(StreamNode node, StreamGraph graph) {
    if (node.getOutEdges().size() != 1) {
      return Optional.empty();
    }
    StreamEdge edge = node.getOutEdges().get(0);
    Optional<GeneratedClass<?>> calc = Nodes.calcIn(graph.getTargetVertex(edge));
    if (calc.isEmpty()
        || !graph.isChainingEnabled()
        || !StreamingJobGraphGenerator.isChainable(edge, graph)) {
      return Optional.empty();
    }
    Set<Integer> read = new HashSet<>();
    Matcher use = USE.matcher(calc.get().getCode());
    boolean isFound = false;
    while (use.find()) {
      isFound = true;
      if (use.group(1) != null) {
        read.add(Integer.valueOf(use.group(1)));
      } else if (use.group(2) == null) {
        return Optional.empty();
      }
    }
    return isFound ? Optional.of(read) : Optional.empty();
  }
}

package org.flinkgpu.routing;

import java.util.Comparator;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import org.apache.flink.streaming.api.graph.StreamEdge;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.streaming.api.graph.StreamNode;
import org.flinkgpu.FlinkInternals;

/** An order of a job's operators that does not depend on when each was planned. */
final class OperatorOrder {
  private static final Pattern NUMBER = Pattern.compile("\\[(\\d{1,9})]");

  /** A table without a name is called {@code *anonymous_datagen$3*}, by a counter. */
  private static final Pattern COUNTERS = Pattern.compile("\\[\\d+]|\\$\\d+\\*");

  private OperatorOrder() {}

  /** Each operator after its inputs, from the first to the last, as the planner numbers them. */
  static List<StreamNode> of(StreamGraph graph) {
    Set<StreamNode> ordered = new LinkedHashSet<>();
    graph.getStreamNodes().stream()
        .filter(node -> node.getOutEdges().isEmpty())
        .sorted(Comparator.comparing(StreamNode::getId))
        .forEach(sink -> visit(sink, graph, ordered));
    return List.copyOf(ordered);
  }

  /** The operators of each kind, in order. */
  static Map<String, List<StreamNode>> byKind(StreamGraph graph) {
    return of(graph).stream()
        .collect(Collectors.groupingBy(node -> kindOf(node.getOperatorName())));
  }

  /**
   * Makes the numbers in the names of each kind ascend in that order. They are all that a savepoint
   * tells of it, and the input of a GPU call is planned apart from the rest.
   */
  static void renumber(StreamGraph graph) {
    for (List<StreamNode> nodes : byKind(graph).values()) {
      List<Integer> numbers =
          nodes.stream().map(node -> numberOf(node.getOperatorName())).sorted().toList();
      for (int rank = 0; rank < nodes.size() && numbers.get(0) >= 0; rank++) {
        StreamNode node = nodes.get(rank);
        String number = "[" + numbers.get(rank) + "]";
        FlinkInternals.NODE_NAME.set(
            node, NUMBER.matcher(node.getOperatorName()).replaceFirst(number));
        node.setOperatorDescription(
            NUMBER.matcher(node.getOperatorDescription()).replaceFirst(number));
      }
    }
  }

  /** Such as {@code GroupAggregate} for {@code GroupAggregate[7]}. */
  static String kindOf(String name) {
    return COUNTERS.matcher(name).replaceAll("");
  }

  /** The planner's number in the name, or -1. */
  static int numberOf(String name) {
    Matcher number = NUMBER.matcher(name);
    return number.find() ? Integer.parseInt(number.group(1)) : -1;
  }

  private static void visit(StreamNode node, StreamGraph graph, Set<StreamNode> ordered) {
    if (!ordered.contains(node)) {
      node.getInEdges().stream()
          .sorted(Comparator.comparing(StreamEdge::getTypeNumber))
          .forEach(edge -> visit(graph.getSourceVertex(edge), graph, ordered));
      ordered.add(node);
    }
  }
}

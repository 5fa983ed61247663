package org.flinkgpu.sql.functions;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.flinkgpu.FlinkInternals;

/** The operands of Calcite's call, which Flink itself edits during validation to insert casts. */
record SqlOperands(Object binding) implements ArgumentNotes.Operands {
  @Override
  public boolean readsColumn(int position) {
    return nodesIn(operands().get(position))
        .anyMatch(node -> is(node, "IDENTIFIER") || is(node, "SELECT"));
  }

  @Override
  public void wrap(int position) {
    List<Object> operands = operands();
    Object array = FlinkInternals.SQL_ARRAY.beside(call());
    Object wrapped =
        FlinkInternals.SQL_NEW_CALL.of(array, place(), List.of(operands.get(position)));
    operands.set(position, validated(wrapped));
    FlinkInternals.SQL_OPERANDS.set(call(), operands);
  }

  @Override
  public void endWith(int count, String text) {
    List<Object> operands = new ArrayList<>(operands().subList(0, count));
    operands.add(validated(FlinkInternals.SQL_TEXT.beside(call(), text, place())));
    FlinkInternals.SQL_OPERANDS.set(call(), operands);
    editHaving();
  }

  /** Calcite compares the calls in HAVING with those in GROUP BY before it validates them. */
  private void editHaving() {
    Object scope = FlinkInternals.SQL_SCOPE.of(binding);
    if (!FlinkInternals.SQL_SELECT.isOn(scope)) {
      return;
    }
    Object having = FlinkInternals.SQL_HAVING.of(FlinkInternals.SQL_SELECT.of(scope));
    for (Object node : nodesIn(having).toList()) {
      if (FlinkInternals.SQL_OPERANDS.isOn(node) && nameOf(node).equalsIgnoreCase(nameOf(call()))) {
        try {
          validated(node);
        } catch (RuntimeException notAGroupingCall) {
          // If it is wrong in HAVING too, its validation there will say so.
        }
      }
    }
  }

  private Object call() {
    return FlinkInternals.SQL_CALL.of(binding);
  }

  private Object place() {
    return FlinkInternals.SQL_POSITION.of(call());
  }

  private List<Object> operands() {
    return new ArrayList<>(FlinkInternals.SQL_GET_OPERANDS.<List<?>>of(call()));
  }

  private Object validated(Object node) {
    Object scope = FlinkInternals.SQL_SCOPE.of(binding);
    FlinkInternals.SQL_DERIVE_TYPE.of(FlinkInternals.SQL_VALIDATOR.of(binding), scope, node);
    return node;
  }

  /** The node and all below it. A subquery is not entered. */
  private static Stream<Object> nodesIn(Object node) {
    if (node instanceof List<?> nodes) {
      return nodes.stream().flatMap(SqlOperands::nodesIn);
    }
    if (node == null) {
      return Stream.empty();
    }
    boolean isCall = FlinkInternals.SQL_GET_OPERANDS.isOn(node) && !is(node, "SELECT");
    return Stream.concat(
        Stream.of(node),
        isCall ? nodesIn(FlinkInternals.SQL_GET_OPERANDS.of(node)) : Stream.empty());
  }

  private static String nameOf(Object call) {
    return FlinkInternals.SQL_OPERATOR.of(call).toString();
  }

  private static boolean is(Object node, String kind) {
    return FlinkInternals.SQL_KIND.of(node).toString().equals(kind);
  }
}

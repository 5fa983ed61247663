package org.flinkgpu.planning;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.Set;
import org.apache.flink.table.expressions.ApiExpressionUtils;
import org.apache.flink.table.expressions.CallExpression;
import org.apache.flink.table.expressions.Expression;
import org.apache.flink.table.expressions.FieldReferenceExpression;
import org.apache.flink.table.expressions.ResolvedExpression;
import org.apache.flink.table.expressions.TypeLiteralExpression;
import org.apache.flink.table.expressions.ValueLiteralExpression;
import org.apache.flink.table.functions.BuiltInFunctionDefinitions;
import org.apache.flink.table.functions.FunctionDefinition;

/** Rewrites a filter that Flink offers to a {@link MappedTable} as one on the table's input. */
final class PushedFilters {
  /** Those that Flink's round trip through its own expressions leaves as they were. */
  private static final Set<FunctionDefinition> FUNCTIONS =
      Set.of(
          BuiltInFunctionDefinitions.AND,
          BuiltInFunctionDefinitions.OR,
          BuiltInFunctionDefinitions.NOT,
          BuiltInFunctionDefinitions.EQUALS,
          BuiltInFunctionDefinitions.NOT_EQUALS,
          BuiltInFunctionDefinitions.LESS_THAN,
          BuiltInFunctionDefinitions.LESS_THAN_OR_EQUAL,
          BuiltInFunctionDefinitions.GREATER_THAN,
          BuiltInFunctionDefinitions.GREATER_THAN_OR_EQUAL,
          BuiltInFunctionDefinitions.IS_NULL,
          BuiltInFunctionDefinitions.IS_NOT_NULL,
          BuiltInFunctionDefinitions.IS_TRUE,
          BuiltInFunctionDefinitions.IS_FALSE,
          BuiltInFunctionDefinitions.IS_NOT_TRUE,
          BuiltInFunctionDefinitions.IS_NOT_FALSE,
          BuiltInFunctionDefinitions.LIKE,
          BuiltInFunctionDefinitions.PLUS,
          BuiltInFunctionDefinitions.MINUS,
          BuiltInFunctionDefinitions.TIMES,
          BuiltInFunctionDefinitions.MOD,
          BuiltInFunctionDefinitions.ABS,
          BuiltInFunctionDefinitions.LOWER,
          BuiltInFunctionDefinitions.UPPER,
          BuiltInFunctionDefinitions.CHAR_LENGTH,
          BuiltInFunctionDefinitions.CARDINALITY,
          BuiltInFunctionDefinitions.CAST);

  private PushedFilters() {}

  /** Empty where the filter reads one of the {@code outputs}, or is not of a simple form. */
  static Optional<Expression> onInput(ResolvedExpression filter, Set<String> outputs) {
    if (filter instanceof FieldReferenceExpression column) {
      String name = column.getName();
      return outputs.contains(name) || name.equals("*")
          ? Optional.empty()
          : Optional.of(ApiExpressionUtils.unresolvedRef(name));
    }
    if (filter instanceof ValueLiteralExpression || filter instanceof TypeLiteralExpression) {
      return Optional.of(filter);
    }
    if (!(filter instanceof CallExpression call
        && FUNCTIONS.contains(call.getFunctionDefinition()))) {
      return Optional.empty();
    }
    List<Expression> arguments = new ArrayList<>();
    for (ResolvedExpression argument : call.getResolvedChildren()) {
      onInput(argument, outputs).ifPresent(arguments::add);
    }
    return arguments.size() < call.getChildren().size()
        ? Optional.empty()
        : Optional.of(ApiExpressionUtils.unresolvedCall(call.getFunctionDefinition(), arguments));
  }
}

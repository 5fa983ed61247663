package org.flinkgpu.sql.functions;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ArrayNode;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.expressions.CallExpression;
import org.apache.flink.table.expressions.Expression;
import org.apache.flink.table.expressions.ResolvedExpression;
import org.apache.flink.table.expressions.TypeLiteralExpression;
import org.apache.flink.table.expressions.ValueLiteralExpression;
import org.apache.flink.table.functions.BuiltInFunctionDefinitions;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.inference.CallContext;
import org.apache.flink.table.types.logical.ArrayType;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.LogicalTypeFamily;
import org.apache.flink.table.types.logical.LogicalTypeRoot;
import org.apache.flink.table.types.logical.TimestampType;
import org.apache.flink.table.types.logical.utils.LogicalTypeChecks;
import org.apache.flink.table.types.logical.utils.LogicalTypeParser;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.session.Json;

/**
 * Keeps what Flink's plan for a Python call would lose of its arguments.
 *
 * <p>The planner pickles a literal without its type, cuts a timestamp to milliseconds, refuses
 * instants, intervals and bytes, and makes a literal of a column that a filter fixes. So as a call
 * is validated, it gets a last argument that notes the types of the others, and an argument that
 * might not survive is wrapped in an array, which Flink always computes itself.
 */
public final class ArgumentNotes {
  /** A view's stored SQL holds these notes, so their form must stay readable. */
  private static final String MARK = "flink-gpu ";

  /**
   * @param isConstant whether the argument, as written, reads no column
   * @param isWrapped whether the call's operand is an array of just the argument
   */
  public record Note(LogicalType type, boolean isConstant, boolean isWrapped) {}

  private ArgumentNotes() {}

  /** The notes in a call's last argument. Empty where Flink edited a copy, as it does in UNNEST. */
  public static Optional<List<Note>> read(Object text) {
    if (!(text instanceof String marked && marked.startsWith(MARK + "[["))) {
      return Optional.empty();
    }
    ClassLoader loader = Thread.currentThread().getContextClassLoader();
    List<Note> notes = new ArrayList<>();
    for (JsonNode note : parse(marked)) {
      LogicalType type = LogicalTypeParser.parse(note.get(0).asText(), loader);
      notes.add(new Note(type, note.get(1).asBoolean(), note.get(2).asBoolean()));
    }
    return Optional.of(notes);
  }

  /** How many arguments the user wrote. */
  static int countWritten(CallContext call) {
    int count = call.getArgumentDataTypes().size();
    return hasNotes(call) ? count - 1 : count;
  }

  /** Edits a call of SQL or the Table API whose result type is being inferred. */
  static void add(CallContext call) {
    if (FlinkInternals.SQL_BINDING.isOn(call.getArgumentDataTypes())) {
      edit(call, new SqlOperands(FlinkInternals.SQL_BINDING.of(call.getArgumentDataTypes())));
    } else if (FlinkInternals.CAST_CONTEXT.isOn(call)) {
      CallContext written = FlinkInternals.CAST_CONTEXT.of(call);
      if (FlinkInternals.API_ARGUMENTS.isOn(written)) {
        edit(written, new Expressions(FlinkInternals.API_ARGUMENTS.of(written)));
        // Flink casts the arguments to these types next.
        call.getArgumentDataTypes().clear();
        call.getArgumentDataTypes().addAll(written.getArgumentDataTypes());
      }
    }
  }

  private static boolean hasNotes(CallContext call) {
    List<DataType> types = call.getArgumentDataTypes();
    int last = types.size() - 1;
    return last >= 0
        && types.get(last).getLogicalType().is(LogicalTypeFamily.CHARACTER_STRING)
        && call.isArgumentLiteral(last)
        && call.getArgumentValue(last, String.class).orElse("").startsWith(MARK + "[[");
  }

  /** A view's stored SQL has notes already, but its tables may have changed since. */
  private static void edit(CallContext call, Operands operands) {
    int count = countWritten(call);
    List<DataType> types = List.copyOf(call.getArgumentDataTypes());
    String before =
        hasNotes(call) ? call.getArgumentValue(count, String.class).orElseThrow() : null;
    ArrayNode notes = Json.object().arrayNode();
    for (int position = 0; position < count; position++) {
      LogicalType type = types.get(position).getLogicalType();
      boolean isWrapped = before != null && parse(before).path(position).path(2).asBoolean();
      if (isWrapped) {
        type = ((ArrayType) type).getElementType();
      } else if (needsWrapping(type) && !isTimeAttribute(type)) {
        operands.wrap(position);
        isWrapped = true;
      }
      notes
          .addArray()
          .add(type.copy(true).asSerializableString())
          .add(!operands.readsColumn(position))
          .add(isWrapped);
    }
    if (!(MARK + notes).equals(before)) {
      operands.endWith(count, MARK + notes);
    }
  }

  private static JsonNode parse(String notes) {
    return Json.parse(notes.substring(MARK.length()));
  }

  private static boolean needsWrapping(LogicalType type) {
    return type.isAnyOf(LogicalTypeFamily.BINARY_STRING, LogicalTypeFamily.INTERVAL)
        || type.is(LogicalTypeRoot.TIMESTAMP_WITH_LOCAL_TIME_ZONE)
        || type instanceof TimestampType timestamp && timestamp.getPrecision() > 3;
  }

  private static boolean isTimeAttribute(LogicalType type) {
    return LogicalTypeChecks.canBeTimeAttributeType(type)
        && LogicalTypeChecks.isTimeAttribute(type);
  }

  /** A call's arguments, as SQL or the Table API holds them. */
  interface Operands {
    boolean readsColumn(int position);

    void wrap(int position);

    /** Makes {@code text} the one operand after the first {@code count}. */
    void endWith(int count, String text);
  }

  private record Expressions(List<ResolvedExpression> arguments) implements Operands {
    @Override
    public boolean readsColumn(int position) {
      return readsColumn(arguments.get(position));
    }

    @Override
    public void wrap(int position) {
      ResolvedExpression argument = arguments.get(position);
      DataType array = DataTypes.ARRAY(argument.getOutputDataType()).notNull();
      arguments.set(
          position,
          CallExpression.permanent(BuiltInFunctionDefinitions.ARRAY, List.of(argument), array));
    }

    @Override
    public void endWith(int count, String text) {
      arguments.subList(count, arguments.size()).clear();
      arguments.add(new ValueLiteralExpression(text));
    }

    private static boolean readsColumn(Expression expression) {
      return expression.getChildren().isEmpty()
          ? !(expression instanceof ValueLiteralExpression
              || expression instanceof TypeLiteralExpression
              || expression instanceof CallExpression)
          : expression.getChildren().stream().anyMatch(Expressions::readsColumn);
    }
  }
}

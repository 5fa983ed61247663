package org.flinkgpu.routing;

import java.math.BigDecimal;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Base64;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.function.Predicate;
import java.util.stream.Stream;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ArrayNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.data.DecimalData;
import org.apache.flink.table.data.StringData;
import org.apache.flink.table.data.TimestampData;
import org.apache.flink.table.functions.python.PythonFunctionInfo;
import org.apache.flink.table.functions.python.PythonFunctionKind;
import org.apache.flink.table.runtime.generated.GeneratedProjection;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.BigIntType;
import org.apache.flink.table.types.logical.IntType;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.LogicalTypeFamily;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.utils.LogicalTypeCasts;
import org.apache.flink.table.types.logical.utils.LogicalTypeChecks;
import org.apache.flink.table.types.utils.ValueDataTypeConverter;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.operators.CallOperator;
import org.flinkgpu.operators.Calls;
import org.flinkgpu.session.GpuOptions;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Plans;
import org.flinkgpu.sql.calls.Stage;
import org.flinkgpu.sql.functions.ArgumentNotes;
import org.flinkgpu.sql.functions.GpuScalarFunction;

/** Turns the calls of an operator that Flink planned for pandas UDFs into sessions. */
final class PythonCalls {
  private static final byte PLAIN_LITERAL = 0;

  /** One of a row's values. A {@code literal} number arrives as an array of length one. */
  private record Value(String name, LogicalType type, boolean literal) {}

  private final Object planned;
  private final Configuration settings;
  private final RowType input;
  private final RowType columns;
  private final SessionChain sessions;
  private final Map<List<Object>, Value> known = new HashMap<>();
  private final Map<Value, List<String>> fields = new HashMap<>();

  private PythonCalls(Object planned, Configuration settings) {
    this.planned = planned;
    this.settings = settings;
    input = FlinkInternals.PYTHON_INPUT.of(planned);
    columns = FlinkInternals.PYTHON_ARGUMENTS.of(planned);
    sessions = new SessionChain(settings);
  }

  /** Empty where the operator stays PyFlink's. */
  static Optional<CallOperator> replacement(
      Object planned, Configuration settings, boolean streaming) {
    PythonFunctionInfo[] calls = FlinkInternals.PYTHON_CALLS.of(planned);
    if (anyFunction(calls, OwnClasses::isOfAnotherCopy)) {
      calls = OwnClasses.copy(calls);
    }
    boolean isPandas =
        calls[0].getPythonFunction().getPythonFunctionKind() == PythonFunctionKind.PANDAS;
    // PyFlink cannot run this package's functions, so the pandas UDFs beside one come along.
    if (!isPandas
        || !anyFunction(calls, GpuScalarFunction.class::isInstance)
            && !GpuOptions.from(settings).flag("gpu.pandas-udfs.enabled")) {
      return Optional.empty();
    }
    GeneratedProjection forwarded = FlinkInternals.PYTHON_FORWARDED.of(planned);
    return Optional.of(
        CallOperator.keeping(forwarded, new PythonCalls(planned, settings).of(calls), streaming));
  }

  private Calls of(PythonFunctionInfo[] calls) {
    RowType types = FlinkInternals.PYTHON_RESULTS.of(planned);
    List<List<String>> results = new ArrayList<>();
    for (int call = 0; call < calls.length; call++) {
      Value result = call(calls[call], types.getTypeAt(call));
      results.add(fields.getOrDefault(result, List.of(result.name())));
    }
    return sessions.calls(results);
  }

  private Value call(PythonFunctionInfo call, LogicalType type) {
    return call.getPythonFunction() instanceof GpuScalarFunction function
        ? gpuCall(function, call.getInputs())
        : pandasCall(call, type);
  }

  private Value gpuCall(GpuScalarFunction function, Object[] operands) {
    List<ArgumentNotes.Note> notes =
        ArgumentNotes.read(unpickled(operands[operands.length - 1]))
            .orElseGet(() -> Stream.of(operands).map(each -> evident(each, function)).toList());
    List<Value> arguments = new ArrayList<>();
    for (int position = 0; position < notes.size(); position++) {
      Value argument = argument(operands[position], notes.get(position));
      arguments.add(converted(argument, function.declaredType(position)));
    }
    List<Object> key = List.of(function.isDeterministic() ? function : new Object(), arguments);
    if (known.containsKey(key)) {
      return known.get(key);
    }
    // With nothing but literals, their length is all that tells the function how many rows it has.
    boolean allLiteral = arguments.stream().allMatch(Value::literal);
    List<String> literals =
        arguments.stream().filter(each -> each.literal() && !allLiteral).map(Value::name).toList();
    List<String> outputs = sessions.add(function.template(), namesOf(arguments), literals);
    Value result =
        new Value(outputs.get(0), function.resultType(), allLiteral && function.isDeterministic());
    fields.put(result, outputs);
    known.put(key, result);
    return result;
  }

  /** What an operand shows of itself. That is not enough for every literal, or for a pandas UDF. */
  private ArgumentNotes.Note evident(Object operand, GpuScalarFunction function) {
    Optional<LogicalType> type = Optional.empty();
    if (operand instanceof Integer offset) {
      type = Optional.of(columns.getTypeAt(offset));
    } else if (operand instanceof PythonFunctionInfo call
        && call.getPythonFunction() instanceof GpuScalarFunction inner) {
      type = Optional.of(inner.resultType());
    } else if (operand instanceof byte[] literal && literal[0] == PLAIN_LITERAL) {
      type =
          ValueDataTypeConverter.extractDataType(unpickled(literal)).map(DataType::getLogicalType);
    }
    return type.map(known -> new ArgumentNotes.Note(known, operand instanceof byte[], false))
        .orElseThrow(() -> function.misplaced());
  }

  private Value argument(Object operand, ArgumentNotes.Note note) {
    if (operand instanceof PythonFunctionInfo inner) {
      return whole(call(inner, note.type()));
    }
    if (operand instanceof Integer offset) {
      return column(offset, note.isWrapped() ? note.type() : null);
    }
    // Flink also makes a literal of a column that a filter fixes, which must still look like one.
    Object value = unpickled(operand);
    boolean literal = note.isConstant() && value != null;
    LogicalType type =
        literal && note.type().is(LogicalTypeFamily.INTEGER_NUMERIC)
            ? new BigIntType()
            : note.type();
    return known.computeIfAbsent(
        Arrays.asList(value, type, literal),
        key -> {
          var argument = Calls.Argument.constant(type, () -> internal(value, type));
          return new Value(sessions.addArgument("literal", argument), type, literal);
        });
  }

  /** A column of the input, or the one element of a column that {@link ArgumentNotes} wrapped. */
  private Value column(int offset, LogicalType element) {
    String name = columns.getFieldNames().get(offset);
    int position = input.getFieldIndex(name);
    Calls.Argument argument =
        element == null
            ? Calls.Argument.column(columns.getTypeAt(offset), position)
            : Calls.Argument.element(element, position);
    return known.computeIfAbsent(
        List.of(offset, argument.type()),
        key -> new Value(sessions.addArgument(name, argument), argument.type(), false));
  }

  /** A function with several outputs gives them apart, and another function takes them as a row. */
  private Value whole(Value result) {
    List<String> outputs = fields.getOrDefault(result, List.of());
    return outputs.size() < 2
        ? result
        : derived(result, result.type(), "flink_gpu.worker.arguments:as_struct", outputs);
  }

  private Value converted(Value argument, LogicalType declared) {
    return declared == null || LogicalTypeCasts.supportsAvoidingCast(argument.type(), declared)
        ? argument
        : derived(argument, declared, Plans.CONVERSION, List.of(argument.name()));
  }

  private Value derived(Value source, LogicalType type, String function, List<String> inputs) {
    Stage stage = Plans.argumentStage(function, Plans.row(List.of(source.name()), type));
    return new Value(sessions.addHelper(stage, inputs).get(0), type, source.literal());
  }

  /** Pandas UDFs that call one another are one stage, since they hand on what pandas gave. */
  private Value pandasCall(PythonFunctionInfo call, LogicalType type) {
    List<Value> arguments = new ArrayList<>();
    Map<String, byte[]> blobs = new LinkedHashMap<>();
    JsonNode expression = pandasExpression(call, arguments, blobs);
    if (arguments.isEmpty()) {
      Calls.Argument anything = Calls.Argument.constant(new IntType(), () -> 0);
      arguments.add(new Value(sessions.addArgument("rows", anything), anything.type(), false));
    }
    SessionSpec spec =
        PandasUdfs.session(call.getPythonFunction(), expression, blobs, type, settings);
    return new Value(sessions.add(spec, namesOf(arguments), List.of()).get(0), type, false);
  }

  private JsonNode pandasExpression(
      Object operand, List<Value> arguments, Map<String, byte[]> blobs) {
    if (operand instanceof byte[] literal) {
      return Json.object().put("literal", Base64.getEncoder().encodeToString(literal));
    }
    if (operand instanceof PythonFunctionInfo call
        && !(call.getPythonFunction() instanceof GpuScalarFunction)) {
      String blob = "function" + blobs.size();
      blobs.put(blob, call.getPythonFunction().getSerializedPythonFunction());
      ObjectNode expression =
          Json.object()
              .put("function", blob)
              .put("takes_row", call.getPythonFunction().takesRowAsInput());
      ArrayNode operands = expression.putArray("arguments");
      for (Object inner : call.getInputs()) {
        operands.add(pandasExpression(inner, arguments, blobs));
      }
      return expression;
    }
    Value value =
        operand instanceof PythonFunctionInfo call
            ? whole(call(call, null))
            : column((Integer) operand, null);
    arguments.add(value);
    return Json.object()
        .put("column", arguments.size() - 1)
        .put("name", value.name())
        .put("type", value.type().asSerializableString());
  }

  /** The planner pickles a literal, after a byte for its kind. Null for any other operand. */
  private Object unpickled(Object operand) {
    if (!(operand instanceof byte[] literal)) {
      return null;
    }
    Object pickle = Arrays.copyOfRange(literal, 1, literal.length);
    return FlinkInternals.UNPICKLE.of(FlinkInternals.NEW_UNPICKLER.beside(planned), pickle);
  }

  private static Object internal(Object value, LogicalType type) {
    if (value instanceof String text) {
      return StringData.fromString(text);
    }
    if (!(value instanceof Number number)) {
      return value;
    }
    return switch (type.getTypeRoot()) {
      case TINYINT -> number.byteValue();
      case SMALLINT -> number.shortValue();
      case INTEGER, DATE, TIME_WITHOUT_TIME_ZONE -> number.intValue();
      case BIGINT -> number.longValue();
      case FLOAT -> number.floatValue();
      case DOUBLE -> number.doubleValue();
      case TIMESTAMP_WITHOUT_TIME_ZONE -> TimestampData.fromEpochMillis(number.longValue());
      default ->
          DecimalData.fromBigDecimal(
              new BigDecimal(number.toString()),
              LogicalTypeChecks.getPrecision(type),
              LogicalTypeChecks.getScale(type));
    };
  }

  private static boolean anyFunction(Object[] operands, Predicate<Object> test) {
    return Arrays.stream(operands)
        .anyMatch(
            operand ->
                operand instanceof PythonFunctionInfo call
                    && (test.test(call.getPythonFunction())
                        || anyFunction(call.getInputs(), test)));
  }

  private static List<String> namesOf(List<Value> values) {
    return values.stream().map(Value::name).toList();
  }
}

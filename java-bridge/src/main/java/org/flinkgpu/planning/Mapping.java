package org.flinkgpu.planning;

import java.util.HashSet;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;
import java.util.function.Function;
import java.util.stream.Stream;
import java.util.stream.StreamSupport;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Plans;

/**
 * Sessions that give one result for each row, in order. Each one's plan lists the columns that it
 * passes on as its sink's {@code result}.
 *
 * @param parallelisms what each session's rows are dealt to, as {@link Sessions#feed} takes it
 */
public record Mapping(List<SessionSpec> sessions, List<Integer> parallelisms) {

  /** The columns after the last session, for rows of the type {@code input}. */
  RowType resultType(RowType input) {
    RowType type = input;
    for (SessionSpec session : sessions) {
      type = Sessions.resultType(type, session);
    }
    return type;
  }

  boolean dealsRows() {
    return parallelisms.stream().anyMatch(each -> each != Sessions.SAME_PARALLELISM);
  }

  Stream<String> functions() {
    return sessions.stream()
        .flatMap(session -> StreamSupport.stream(session.plan().get("stages").spliterator(), false))
        .map(stage -> stage.get("name").asText());
  }

  Set<String> outputs() {
    Set<String> names = new HashSet<>();
    sessions.forEach(session -> names.addAll(session.receivedType().getFieldNames()));
    return names;
  }

  /** The rows, with only the {@code wanted} columns. {@code input} gives rows of some columns. */
  DataStream<RowData> apply(
      Function<List<String>, DataStream<RowData>> input, List<String> wanted) {
    if (sessions.isEmpty()) {
      return input.apply(wanted);
    }
    int last = sessions.size() - 1;
    SessionSpec session = sessions.get(last);
    Set<String> needed = new LinkedHashSet<>(wanted);
    needed.removeAll(session.receivedType().getFieldNames());
    needed.addAll(session.sentType().getFieldNames());
    DataStream<RowData> rows =
        new Mapping(sessions.subList(0, last), parallelisms).apply(input, List.copyOf(needed));
    SessionSpec narrowed =
        Plans.edited(
            session,
            plan -> {
              ObjectNode sink = Plans.ring(among(session.receivedType(), wanted));
              plan.put("planned", true).set("sink", sink.set("result", Json.of(wanted)));
            });
    return Sessions.feed(rows, narrowed, parallelisms.get(last));
  }

  /** The rows, with every column. */
  DataStream<RowData> apply(DataStream<RowData> input) {
    DataStream<RowData> rows = input;
    for (int index = 0; index < sessions.size(); index++) {
      rows = Sessions.feed(rows, sessions.get(index), parallelisms.get(index));
    }
    return rows;
  }

  private static RowType among(RowType type, List<String> names) {
    return Plans.select(type, type.getFieldNames().stream().filter(names::contains).toList());
  }
}

package org.flinkgpu.sql.cache;

import java.util.List;
import java.util.UUID;
import org.apache.flink.api.common.functions.Partitioner;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.java.functions.KeySelector;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.datastream.DataStreamSink;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.VarCharType;
import org.flinkgpu.GpuException;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.planning.TableBridge;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Placement;
import org.flinkgpu.sql.calls.Plans;

/**
 * A persisted table, by name. Only workers touch its files, when the job runs.
 *
 * @param columns what the user declared, which may be a part of what is stored
 * @param settings the job's options
 */
public record CachedTable(String name, RowType columns, ReadableConfig settings) {
  private static final RowType RECEIPT = Plans.row(List.of("receipt"), VarCharType.STRING_TYPE);

  public CachedTable {
    if (name == null || name.isEmpty()) {
      throw GpuException.usage("A persisted table needs a name that is not empty.");
    }
  }

  /** The {@code selected} columns of one generation, read by {@code shares} subtasks. */
  public DataStream<RowData> read(StreamExecutionEnvironment env, RowType selected, int shares) {
    DataStream<RowData> tickets =
        Sessions.read(Sessions.tickets(env, 1), resolver(shares))
            .partitionCustom(new ByShare(), new ByShare())
            .map(ticket -> ticket, InternalTypeInfo.of(Sessions.TICKET))
            .name("Tickets")
            .setParallelism(shares);
    ObjectNode source = Plans.end("blocks", selected);
    return Sessions.read(
        tickets, session("read " + name, source, Plans.ring(selected), Placement.CPU));
  }

  /** Replaces the table by {@code rows} when they end. Their columns count by position. */
  public DataStreamSink<?> write(
      DataStream<RowData> rows, String level, Placement placement, int parallelism) {
    checkLevel(level);
    TableBridge.requireBounded(rows, "Persisting '" + name + "'");
    ObjectNode target =
        Json.object()
            .put("salt", UUID.randomUUID().toString())
            .put("level", level)
            .put("name", name);
    ObjectNode blocks = Plans.end("blocks", RECEIPT).setAll(target);
    blocks.set("takes", Plans.columns(columns));
    ObjectNode commit = Plans.end("commit-blocks", new RowType(List.of())).setAll(target);
    commit.set("takes", Plans.columns(RECEIPT));
    commit.set("table", Plans.columns(columns));

    // Rows that only pass through are not worth a CUDA context, unless they are to be cached.
    Placement writers = level.equals("disk") ? Placement.CPU : placement;
    SessionSpec writer = session("persist " + name, Plans.ring(columns), blocks, writers);
    SessionSpec committer = session("commit", Plans.ring(RECEIPT), commit, Placement.CPU);
    return Sessions.commit(Sessions.feed(renamed(rows), writer, parallelism), committer)
        .sinkTo(new DiscardingSink<>())
        .name("End")
        .setParallelism(1);
  }

  static String checkLevel(String level) {
    if (!List.of("device", "host", "disk").contains(level)) {
      throw GpuException.usage("Unknown level '" + level + "'. Use 'device', 'host' or 'disk'.");
    }
    return level;
  }

  /** A session that looks the name up, and gives a ticket for each share of what it finds. */
  SessionSpec resolver(int shares) {
    ObjectNode source = Plans.end("named", Sessions.TICKET).put("name", name).put("shares", shares);
    source.set("declared", Plans.columns(columns));
    return session("find " + name, source, Plans.ring(Sessions.TICKET), Placement.CPU);
  }

  private SessionSpec session(
      String title, ObjectNode source, ObjectNode sink, Placement placement) {
    return Plans.session(title, source, List.of(), sink, placement, settings);
  }

  /** The same rows under this table's column names, without an operator that would copy them. */
  private DataStream<RowData> renamed(DataStream<RowData> rows) {
    return new DataStream<>(rows.getExecutionEnvironment(), rows.getTransformation()) {
      @Override
      public TypeInformation<RowData> getType() {
        return InternalTypeInfo.of(columns);
      }
    };
  }

  /** Gives share N to subtask N, so that a copy of the table keeps its order. */
  private static final class ByShare
      implements Partitioner<Integer>, KeySelector<RowData, Integer> {
    private static final long serialVersionUID = 1L;

    @Override
    public Integer getKey(RowData ticket) {
      return Json.parse(ticket.getString(0).toString()).get("share").asInt();
    }

    @Override
    public int partition(Integer share, int subtasks) {
      return share % subtasks;
    }
  }
}

package org.flinkgpu.algorithms;

import java.util.List;
import java.util.UUID;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.jobs.Jobs;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.planning.TableBridge;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.cache.TableFolder;
import org.flinkgpu.sql.calls.Placement;
import org.flinkgpu.sql.calls.Plans;

/**
 * An algorithm's input that is persisted without a name. This client cannot hold a lease, so the
 * table is reserved until its gang has finished, or else for {@code gpu.persist.grace}.
 */
public final class StagedTable {
  private StagedTable() {}

  /** Runs the rows now, and returns a plan's reference to them. */
  public static JsonNode write(DataStream<RowData> rows, Jobs jobs) throws Exception {
    TableBridge.requireBounded(rows, "An algorithm");
    RowType type = Sessions.rowType(rows);
    ObjectNode staged = Json.object().put("staged", UUID.randomUUID().toString());
    ObjectNode blocks = Plans.end("blocks", Plans.RECEIPT).put("level", "disk").setAll(staged);
    blocks.set("takes", Plans.columns(type));
    ObjectNode commit = Plans.end("commit-staged", Plans.NO_COLUMNS).setAll(staged);
    commit.set("takes", Plans.columns(Plans.RECEIPT));
    commit.set("table", Plans.columns(type));
    SessionSpec writer = session("persist", type, blocks, jobs.settings());
    DataStream<RowData> receipts = Sessions.write(rows, writer, null, Sessions.SAME_PARALLELISM);
    SessionSpec committer = session("commit", Plans.RECEIPT, commit, jobs.settings());
    jobs.job(Sessions.commit(receipts, committer), "persist").call();
    return staged;
  }

  private static SessionSpec session(
      String name, RowType input, ObjectNode sink, Configuration settings) {
    return new TableFolder(settings)
        .identifiedIn(
            Plans.session(name, Plans.ring(input), List.of(), sink, Placement.CPU, settings));
  }
}

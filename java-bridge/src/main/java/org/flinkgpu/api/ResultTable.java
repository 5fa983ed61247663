package org.flinkgpu.api;

import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.table.api.Table;
import org.flinkgpu.sql.cache.StoredTables;

/** The persisted table that an algorithm has made, and its figures. */
public final class ResultTable extends Figures {
  private final Table table;

  ResultTable(Gpu gpu, String name, JsonNode receipt) {
    super(receipt);
    table = gpu.persisted(name, StoredTables.schemaIn(receipt));
  }

  public Table table() {
    return table;
  }
}

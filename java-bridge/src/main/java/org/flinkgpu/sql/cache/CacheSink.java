package org.flinkgpu.sql.cache;

import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.connector.sink.DataStreamSinkProvider;
import org.apache.flink.table.connector.sink.DynamicTableSink;
import org.apache.flink.table.connector.sink.abilities.SupportsOverwrite;
import org.flinkgpu.sql.calls.Placement;

/** Replaces a persisted table by a query's rows. */
record CacheSink(CachedTable table, String level, Placement placement, int parallelism)
    implements DynamicTableSink, SupportsOverwrite {

  @Override
  public ChangelogMode getChangelogMode(ChangelogMode requested) {
    return ChangelogMode.insertOnly();
  }

  @Override
  public SinkRuntimeProvider getSinkRuntimeProvider(Context context) {
    return (DataStreamSinkProvider)
        (provider, rows) -> table.write(rows, level, placement, parallelism);
  }

  /** A persisted table is immutable, so INSERT INTO replaces it just as INSERT OVERWRITE does. */
  @Override
  public void applyOverwrite(boolean overwrite) {}

  @Override
  public DynamicTableSink copy() {
    return this;
  }

  @Override
  public String asSummaryString() {
    return GpuCacheFactory.IDENTIFIER;
  }
}

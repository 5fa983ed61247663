package org.flinkgpu.api;

import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.streaming.api.functions.async.ResultFuture;
import org.apache.flink.streaming.api.functions.async.RichAsyncFunction;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.utils.JoinedRowData;
import org.flinkgpu.sql.cache.Search;
import org.flinkgpu.sql.calls.Batcher;
import org.flinkgpu.sql.calls.Subtask;

/** Repeats each query for each of its matches, with the match's id, score and rank. */
final class NeighborFunction extends RichAsyncFunction<RowData, RowData> {
  private static final long serialVersionUID = 1L;

  private final Search search;
  private final int k;
  private final int position;
  private transient Batcher batcher;

  NeighborFunction(Search search, int k, int position) {
    this.search = search;
    this.k = k;
    this.position = position;
  }

  @Override
  public void open(OpenContext context) throws Exception {
    batcher = search.open(Subtask.of(getRuntimeContext()));
  }

  @Override
  public void asyncInvoke(RowData query, ResultFuture<RowData> result) {
    CompletableFuture<Collection<RowData>> matches = new CompletableFuture<>();
    matches.whenComplete(
        (found, failure) -> {
          if (failure == null) {
            result.complete(joined(query, found));
          } else {
            result.completeExceptionally(failure);
          }
        });
    Object vector = query.isNullAt(position) ? null : query.getArray(position);
    batcher.submit(GenericRowData.of(k, vector), matches);
  }

  @Override
  public void close() throws Exception {
    if (batcher != null) {
      batcher.close();
    }
  }

  private static List<RowData> joined(RowData query, Collection<RowData> matches) {
    List<RowData> rows = new ArrayList<>();
    for (RowData match : matches) {
      GenericRowData found = (GenericRowData) match;
      RowData neighbor = GenericRowData.of(found.getField(0), found.getField(1), rows.size() + 1);
      rows.add(new JoinedRowData(query.getRowKind(), query, neighbor));
    }
    if (rows.isEmpty()) {
      rows.add(new JoinedRowData(query.getRowKind(), query, new GenericRowData(3)));
    }
    return rows;
  }
}

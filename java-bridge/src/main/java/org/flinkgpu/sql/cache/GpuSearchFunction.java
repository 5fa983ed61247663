package org.flinkgpu.sql.cache;

import java.util.Collection;
import java.util.concurrent.CompletableFuture;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.functions.AsyncVectorSearchFunction;
import org.apache.flink.table.functions.FunctionContext;
import org.apache.flink.table.functions.SpecializedFunction;
import org.apache.flink.table.functions.UserDefinedFunction;
import org.apache.flink.table.types.DataType;
import org.flinkgpu.sql.calls.Batcher;
import org.flinkgpu.sql.calls.Subtask;

/** {@code VECTOR_SEARCH} through the device worker. */
public final class GpuSearchFunction extends AsyncVectorSearchFunction
    implements SpecializedFunction {
  private static final long serialVersionUID = 1L;

  private final Search search;
  private transient Batcher batcher;

  GpuSearchFunction(Search search) {
    this.search = search;
  }

  @Override
  public UserDefinedFunction specialize(SpecializedContext context) {
    DataType queries = context.getCallContext().getArgumentDataTypes().get(1);
    return new GpuSearchFunction(search.withQueries(queries.getLogicalType()));
  }

  @Override
  public void open(FunctionContext context) throws Exception {
    batcher = search.open(Subtask.of(context));
  }

  /** Overridden to spare each query a second future, and each error a dump of its query. */
  @Override
  public void eval(CompletableFuture<Collection<RowData>> result, Object... topKAndQuery) {
    batcher.submit(GenericRowData.of(topKAndQuery), result);
  }

  @Override
  public CompletableFuture<Collection<RowData>> asyncVectorSearch(int topK, RowData query) {
    CompletableFuture<Collection<RowData>> result = new CompletableFuture<>();
    eval(result, topK, query.isNullAt(0) ? null : query.getArray(0));
    return result;
  }

  @Override
  public void close() throws Exception {
    if (batcher != null) {
      batcher.close();
    }
  }
}

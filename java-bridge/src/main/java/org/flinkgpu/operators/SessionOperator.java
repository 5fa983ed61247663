package org.flinkgpu.operators;

import org.apache.flink.streaming.api.operators.AbstractStreamOperator;
import org.apache.flink.streaming.api.operators.BoundedOneInput;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.arrow.BatchReader;
import org.flinkgpu.session.Session;
import org.flinkgpu.session.SessionMetrics;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.session.TaskIdentity;

/** An operator that holds one session, and emits the rows that the worker sends. */
abstract class SessionOperator extends AbstractStreamOperator<RowData>
    implements OneInputStreamOperator<RowData, RowData>,
        BoundedOneInput,
        Session.Listener,
        GpuOperator {
  private static final long serialVersionUID = 1L;

  final SessionSpec spec;
  final RowType inputType;
  transient Session session;

  SessionOperator(SessionSpec spec, RowType inputType) {
    this.spec = spec;
    this.inputType = inputType;
  }

  @Override
  public String label() {
    return spec.plan().path("name").asText("GPU");
  }

  @Override
  public String uid() {
    return spec.plan().path("uid").asText(null);
  }

  @Override
  public boolean isPlanned() {
    return spec.plan().path("planned").asBoolean();
  }

  @Override
  public void open() throws Exception {
    super.open();
    session = Session.open(opened(), inputType, TaskIdentity.of(getRuntimeContext()), this);
    SessionMetrics.register(getMetricGroup(), session);
  }

  /** The spec of this subtask's session. */
  SessionSpec opened() {
    return spec;
  }

  @Override
  public final void onBatch(BatchReader batch) {
    if (getExecutionConfig().isObjectReuseEnabled()) {
      batch.reuseVectors();
    }
    emit(batch);
  }

  void emit(BatchReader batch) {
    StreamRecord<RowData> record = new StreamRecord<>(null);
    for (int row = 0; row < batch.rows(); row++) {
      output.collect(record.replace(batch.row(row)));
    }
  }

  @Override
  public void endInput() throws Exception {
    session.finish();
    SessionMetrics.accumulate(getRuntimeContext(), session);
    // The worker is free for the next operator of a chain, which may only now get its rows.
    session.close();
  }

  @Override
  public void close() throws Exception {
    if (session != null) {
      session.close();
    }
    super.close();
  }
}

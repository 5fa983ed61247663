package org.flinkgpu.operators;

import org.apache.flink.streaming.api.watermark.Watermark;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.streaming.runtime.watermarkstatus.WatermarkStatus;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.types.RowKind;
import org.flinkgpu.GpuException;
import org.flinkgpu.session.SessionSpec;

/** Feeds rows to a session. No row is in flight when a barrier or watermark passes. */
class FeedOperator extends SessionOperator {
  private static final long serialVersionUID = 1L;

  private final boolean boundsDelay;
  transient Feed feed;

  /** With {@code boundsDelay}, a batch leaves after {@code gpu.batch.max-delay}, full or not. */
  FeedOperator(SessionSpec spec, RowType inputType, boolean boundsDelay) {
    super(spec, inputType);
    this.boundsDelay = boundsDelay;
  }

  @Override
  public void open() throws Exception {
    super.open();
    feed = new Feed(session, getProcessingTimeService(), boundsDelay);
  }

  @Override
  public void processElement(StreamRecord<RowData> element) throws Exception {
    if (element.getValue().getRowKind() != RowKind.INSERT) {
      throw GpuException.usage(
          "The input holds updates or deletions, which only a call with one result for each row"
              + " takes.");
    }
    feed.append(element.getValue());
  }

  @Override
  public void processWatermark(Watermark mark) throws Exception {
    session.drain();
    super.processWatermark(mark);
  }

  @Override
  public void processWatermarkStatus(WatermarkStatus status) throws Exception {
    session.drain();
    super.processWatermarkStatus(status);
  }

  @Override
  public void prepareSnapshotPreBarrier(long checkpointId) throws Exception {
    session.flush();
  }
}

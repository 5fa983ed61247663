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
  private static final long TICK_MILLIS = 5;

  private final boolean boundsDelay;
  private transient long maxDelayMillis;
  private transient long batchBegan;
  private transient boolean ticking;

  /** With {@code boundsDelay}, a batch leaves after {@code gpu.batch.max-delay}, full or not. */
  FeedOperator(SessionSpec spec, RowType inputType, boolean boundsDelay) {
    super(spec, inputType);
    this.boundsDelay = boundsDelay;
  }

  @Override
  public void open() throws Exception {
    super.open();
    maxDelayMillis = session.options().duration("gpu.batch.max-delay").toMillis();
  }

  @Override
  public void processElement(StreamRecord<RowData> element) throws Exception {
    if (element.getValue().getRowKind() != RowKind.INSERT) {
      throw GpuException.usage(
          "The input holds updates or deletions, but GPU operators take inserts only.");
    }
    if (!session.isFilling() && !session.isFinished()) {
      batchBegan = getProcessingTimeService().getCurrentProcessingTime();
      scheduleTick();
    }
    session.append(element.getValue());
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

  /** Whether the worker may speak without more input arriving. */
  boolean needsAttention() {
    return session.isAwaitingResults() || boundsDelay && session.isFilling();
  }

  final void scheduleTick() {
    if (!ticking) {
      ticking = true;
      long now = getProcessingTimeService().getCurrentProcessingTime();
      long due = batchBegan + maxDelayMillis;
      long next = boundsDelay && due > now ? Math.min(due, now + TICK_MILLIS) : now + TICK_MILLIS;
      getProcessingTimeService().registerTimer(next, time -> tick());
    }
  }

  /** Keeps results and errors moving while the input is quiet. */
  private void tick() throws Exception {
    ticking = false;
    long now = getProcessingTimeService().getCurrentProcessingTime();
    if (boundsDelay && now - batchBegan >= maxDelayMillis) {
      session.sendBatch();
    } else {
      session.poll(0);
    }
    if (!session.isFinished() && needsAttention()) {
      scheduleTick();
    }
  }
}

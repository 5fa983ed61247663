package org.flinkgpu.operators;

import org.apache.flink.streaming.runtime.tasks.ProcessingTimeService;
import org.apache.flink.table.data.RowData;
import org.flinkgpu.session.Session;

/** Feeds rows to a session, and keeps its results and errors moving while the input is quiet. */
final class Feed {
  private static final long TICK_MILLIS = 5;

  private final Session session;
  private final ProcessingTimeService clock;
  private final boolean boundsDelay;
  private final long maxDelayMillis;
  private long batchBegan;
  private boolean ticking;
  private boolean listensAlways;

  /** With {@code boundsDelay}, a batch leaves after {@code gpu.batch.max-delay}, full or not. */
  Feed(Session session, ProcessingTimeService clock, boolean boundsDelay) {
    this.session = session;
    this.clock = clock;
    this.boundsDelay = boundsDelay;
    maxDelayMillis = session.options().duration("gpu.batch.max-delay").toMillis();
    if (boundsDelay) {
      session.sendExactBatchesAtOnce();
    }
  }

  void append(RowData row) throws Exception {
    boolean beginsBatch = !session.isFilling() && !session.isFinished();
    session.append(row);
    if (beginsBatch) {
      // Only now: time spent waiting for a free slot is no reason to send a batch of one row.
      batchBegan = clock.getCurrentProcessingTime();
      scheduleTick();
    }
  }

  /** For a worker that may speak without having been given rows. */
  void listenAlways() {
    listensAlways = true;
    scheduleTick();
  }

  private void scheduleTick() {
    if (!ticking) {
      ticking = true;
      long now = clock.getCurrentProcessingTime();
      long due = batchBegan + maxDelayMillis;
      long next = boundsDelay && due > now ? Math.min(due, now + TICK_MILLIS) : now + TICK_MILLIS;
      clock.registerTimer(next, time -> tick());
    }
  }

  private void tick() throws Exception {
    ticking = false;
    if (boundsDelay && clock.getCurrentProcessingTime() - batchBegan >= maxDelayMillis) {
      session.release();
    } else {
      session.poll(0);
    }
    boolean expectsMore =
        listensAlways || session.isAwaitingResults() || boundsDelay && session.holdsRows();
    if (expectsMore && !session.isFinished()) {
      scheduleTick();
    }
  }
}

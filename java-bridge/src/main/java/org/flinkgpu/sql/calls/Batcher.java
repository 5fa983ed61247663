package org.flinkgpu.sql.calls;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.arrow.BatchReader;
import org.flinkgpu.session.Session;
import org.flinkgpu.session.SessionMetrics;
import org.flinkgpu.session.SessionSpec;

/**
 * Gathers the calls of an asynchronous function into batches, on a thread that owns the session.
 *
 * <p>Flink tells such a function neither that its input has ended nor that it holds all the calls
 * it may. So a batch that is not full also leaves when the worker is idle and the calls pause.
 */
public final class Batcher implements AutoCloseable {
  private static final long PAUSE_MILLIS = 1;

  /** The calls in flight are cut into this many batches, so that JVM and worker overlap. */
  private static final int BATCHES_IN_FLIGHT = 4;

  private static final int SMALLEST_CUT = 16;

  private record Call(RowData arguments, CompletableFuture<Collection<RowData>> result) {}

  private final Subtask subtask;
  private final Function<RowData, Collection<RowData>> toRows;
  private final int batchRows;
  private final long maxDelayNanos;
  private final Session session;
  private final Thread thread;

  /** The calls that the worker has yet to answer, in order. Only {@link #thread} uses it. */
  private final ArrayDeque<Call> sent = new ArrayDeque<>();

  // Guarded by this.
  private List<Call> waiting = new ArrayList<>();
  private long waitingSince;
  private boolean closing;
  private Throwable failure;

  private volatile long answered;
  private long submitted;

  /**
   * Opens the session.
   *
   * @param inFlight the most calls that Flink makes before it waits for an answer
   * @param toRows turns the worker's answer to a call into the call's rows
   */
  public Batcher(
      Subtask subtask,
      SessionSpec spec,
      RowType argumentType,
      int inFlight,
      Function<RowData, Collection<RowData>> toRows)
      throws Exception {
    this.subtask = subtask;
    this.toRows = toRows;
    batchRows = Math.max(inFlight / BATCHES_IN_FLIGHT, Math.min(inFlight, SMALLEST_CUT));
    session = subtask.open(spec, argumentType, this::answer);
    maxDelayNanos = session.options().duration("gpu.batch.max-delay").toNanos();
    SessionMetrics.register(subtask.context().getMetricGroup(), session);
    thread = new Thread(this::run, "flink-gpu calls of " + Thread.currentThread().getName());
    thread.setDaemon(true);
    thread.start();
  }

  /** Never blocks. The arguments must not change afterwards. */
  public synchronized void submit(
      RowData arguments, CompletableFuture<Collection<RowData>> result) {
    if (failure != null) {
      result.completeExceptionally(failure);
      return;
    }
    submitted++;
    waiting.add(new Call(arguments, result));
    if (waiting.size() == 1) {
      waitingSince = System.nanoTime();
    }
    if (waiting.size() == 1 || waiting.size() == batchRows) {
      notify();
    }
  }

  /** Ends the session, or cancels it where calls are unanswered. */
  @Override
  public void close() throws InterruptedException {
    synchronized (this) {
      closing = true;
      notify();
    }
    if (answered < submitted) {
      thread.interrupt();
    }
    try {
      thread.join();
    } catch (InterruptedException cancelled) {
      thread.interrupt();
      throw cancelled;
    }
    SessionMetrics.accumulate(subtask.context(), session);
  }

  private void run() {
    // Only this thread may close the session, which unmaps the memory that it writes to.
    try (session) {
      for (List<Call> calls = next(); calls != null; calls = next()) {
        if (calls.isEmpty()) {
          session.poll(PAUSE_MILLIS);
          continue;
        }
        sent.addAll(calls);
        for (Call call : calls) {
          session.append(call.arguments());
        }
        session.release();
      }
      session.finish();
    } catch (Throwable cause) {
      fail(cause);
    }
  }

  /** The calls to send now; none where answers are due first; null at the end. */
  private synchronized List<Call> next() throws InterruptedException {
    for (int seen = -1; !closing; ) {
      int count = waiting.size();
      boolean overdue = count > 0 && System.nanoTime() - waitingSince >= maxDelayNanos;
      if (count >= batchRows || count > 0 && sent.isEmpty() && (count == seen || overdue)) {
        List<Call> calls = waiting;
        waiting = new ArrayList<>(count);
        return calls;
      }
      if (!sent.isEmpty()) {
        return List.of();
      }
      seen = count;
      wait(count == 0 ? 0 : PAUSE_MILLIS);
    }
    return null;
  }

  private void answer(BatchReader batch) {
    // Counted first: the last answer lets the subtask close this at once.
    answered += batch.rows();
    for (int row = 0; row < batch.rows(); row++) {
      Collection<RowData> rows = toRows.apply(batch.row(row));
      sent.remove().result().complete(rows);
    }
  }

  private synchronized void fail(Throwable cause) {
    failure = cause;
    if (!closing) {
      sent.addAll(waiting);
      sent.forEach(call -> call.result().completeExceptionally(cause));
    }
  }
}

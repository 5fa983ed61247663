package org.flinkgpu.sql.cache;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.stream.IntStream;
import org.apache.flink.api.connector.source.ReaderOutput;
import org.apache.flink.api.connector.source.RichSourceReaderContext;
import org.apache.flink.api.connector.source.SourceEvent;
import org.apache.flink.api.connector.source.SourceReader;
import org.apache.flink.api.connector.source.SourceReaderContext;
import org.apache.flink.core.io.InputStatus;
import org.apache.flink.runtime.jobgraph.JobType;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.table.data.RowData;
import org.apache.flink.util.FlinkRuntimeException;
import org.apache.flink.util.IOUtils;
import org.flinkgpu.arrow.BatchReader;
import org.flinkgpu.operators.Sessions;
import org.flinkgpu.session.Session;
import org.flinkgpu.session.SessionMetrics;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.session.TaskIdentity;
import org.flinkgpu.sql.calls.Subtask;

/** Emits its splits' rows one at a time, straight from the ring, so that barriers can pass. */
final class ScanReader implements SourceReader<RowData, ScanSplit> {
  /** The longest that the task's other work waits for the worker. */
  private static final long POLL_MILLIS = 10;

  private final SourceReaderContext context;
  private final Subtask subtask;
  private final SessionSpec spec;
  private final Versions versions;
  private final Deque<ScanSplit> splits = new ArrayDeque<>();

  /** Splits that are kept for a retained checkpoint, with the first checkpoint that lacks each. */
  private final Map<ScanSplit, Long> kept = new HashMap<>();

  private CompletableFuture<Void> hasWork = new CompletableFuture<>();
  private Session session;
  private BatchReader batch;
  private int row;
  private int width;
  private boolean isFiltered;
  private long position;
  private long lastCheckpoint;
  private boolean isReading;
  private boolean hasAllSplits;
  private boolean isDone;

  ScanReader(SourceReaderContext context, SessionSpec spec, Versions versions) {
    this.context = context;
    this.subtask = Subtask.of(((RichSourceReaderContext) context).getRuntimeContext());
    this.spec = spec;
    this.versions = versions;
  }

  @Override
  public void start() {
    double[] held = new double[0];
    // A streaming job's splits may come from a checkpoint, and then readers have no choice.
    if (subtask.context().getJobType() == JobType.BATCH) {
      JsonNode cached = unchecked(this::session).ready().path("held");
      held =
          IntStream.range(0, cached.size()).mapToDouble(at -> cached.get(at).asDouble()).toArray();
    }
    context.sendSourceEventToCoordinator(new ScanEnumerator.Ready(null, held));
  }

  @Override
  public InputStatus pollNext(ReaderOutput<RowData> output) throws Exception {
    if (batch != null && row < batch.rows()) {
      position = isFiltered ? (Long) batch.get(row, width) : position + 1;
      output.collect(batch.row(row++, width));
      return InputStatus.MORE_AVAILABLE;
    }
    if (isReading) {
      batch = session.nextBatch(POLL_MILLIS);
      row = 0;
      if (batch != null && subtask.context().isObjectReuseEnabled()) {
        batch.reuseVectors();
      } else if (batch == null && !session.isAwaitingResults()) {
        ScanSplit finished = splits.remove();
        if (retainsCheckpoints()) { // An earlier attempt may have kept it.
          kept.putIfAbsent(finished, lastCheckpoint + 1);
        }
        isReading = false;
      }
    } else if (hasAllSplits && !splits.isEmpty()) {
      // Had a row failed the task before that last event, Flink would report the lost event
      // instead.
      session().beginReading(splits.peek().toJson());
      position = splits.peek().done();
      isReading = true;
    } else {
      return hasAllSplits ? end() : idle();
    }
    return InputStatus.MORE_AVAILABLE;
  }

  @Override
  public List<ScanSplit> snapshotState(long checkpoint) {
    lastCheckpoint = checkpoint;
    List<ScanSplit> state = new ArrayList<>(splits);
    if (isReading) {
      state.set(0, state.get(0).at(position));
    }
    if (retainsCheckpoints()) {
      for (ScanSplit split : splits) {
        if (!kept.containsKey(split)) {
          keep(split, "");
        }
        kept.put(split, checkpoint + 1);
      }
    }
    return state;
  }

  @Override
  public void notifyCheckpointComplete(long checkpoint) throws Exception {
    for (ScanSplit split : List.copyOf(kept.keySet())) {
      if (kept.get(split) <= checkpoint) {
        versions.letGo(subtask, split.version(), split.splitId());
        kept.remove(split);
      }
    }
  }

  @Override
  public void handleSourceEvents(SourceEvent event) {
    if (event instanceof ScanEnumerator.Keep) {
      splits.forEach(split -> keep(split, "-savepoint"));
    } else {
      String version = unchecked(() -> versions.find(subtask));
      context.sendSourceEventToCoordinator(new ScanEnumerator.Ready(version, new double[0]));
    }
  }

  @Override
  public void addSplits(List<ScanSplit> more) {
    splits.addAll(more);
    hasWork.complete(null);
  }

  @Override
  public void notifyNoMoreSplits() {
    hasAllSplits = true;
    hasWork.complete(null);
  }

  @Override
  public CompletableFuture<Void> isAvailable() {
    return hasWork;
  }

  @Override
  public void close() {
    IOUtils.closeQuietly(session);
  }

  private Session session() throws Exception {
    if (session == null) {
      session = subtask.open(spec, Sessions.TICKET, null);
      SessionMetrics.register(context.metricGroup(), session);
      isFiltered = spec.plan().get("source").hasNonNull("filter");
      width = spec.receivedType().getFieldCount() - (isFiltered ? 1 : 0);
    }
    return session;
  }

  private boolean retainsCheckpoints() {
    return TaskIdentity.of(subtask.context()).retainsCheckpoints();
  }

  private InputStatus idle() {
    hasWork = hasWork.isDone() ? new CompletableFuture<>() : hasWork;
    return InputStatus.NOTHING_AVAILABLE;
  }

  private InputStatus end() throws Exception {
    if (!isDone && session != null) {
      session.finish();
      SessionMetrics.accumulate(subtask.context(), session);
      session.close();
    }
    if (!isDone && subtask.context().getJobType() == JobType.STREAMING) {
      context.sendSourceEventToCoordinator(new ScanEnumerator.Done());
    }
    isDone = true;
    return InputStatus.END_OF_INPUT;
  }

  private void keep(ScanSplit split, String suffix) {
    unchecked(
        () -> {
          versions.keep(subtask, split.version(), split.splitId() + suffix);
          return null;
        });
  }

  private static <T> T unchecked(Callable<T> action) {
    try {
      return action.call();
    } catch (Exception failure) {
      throw failure instanceof RuntimeException known ? known : new FlinkRuntimeException(failure);
    }
  }
}

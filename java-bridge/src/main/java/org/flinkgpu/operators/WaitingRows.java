package org.flinkgpu.operators;

import java.util.ArrayDeque;
import org.apache.flink.table.data.ArrayData;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.binary.BinarySection;
import org.apache.flink.table.data.binary.BinaryStringData;
import org.flinkgpu.session.Session;

/** The rows whose results a session has yet to give, in order. */
final class WaitingRows<T> {
  /** They may be this many times larger than a batch before it leaves early. */
  private static final int HELD_BATCHES = 2;

  /** A queue for each batch: storing into a long-lived one costs the collector's write barrier. */
  private final ArrayDeque<ArrayDeque<T>> batches = new ArrayDeque<>();

  private long heldBytes;

  /** Holds {@code row}, of about this size, and feeds its {@code arguments} to the session. */
  void add(T row, long bytes, RowData arguments, Session session, Feed feed) throws Exception {
    if (!session.isFilling()) {
      heldBytes = 0;
      batches.add(new ArrayDeque<>());
    }
    batches.getLast().add(row);
    heldBytes += bytes;
    feed.append(arguments);
    if (heldBytes >= (long) HELD_BATCHES * session.batchBytes()) {
      session.sendBatch();
    }
  }

  T remove() {
    // A batch's queue is complete before its first result comes.
    T row = batches.getFirst().remove();
    if (batches.getFirst().isEmpty()) {
      batches.removeFirst();
    }
    return row;
  }

  void requireEmpty() {
    if (!batches.isEmpty()) {
      throw new IllegalStateException(batches.size() + " batches got no result from the worker.");
    }
  }

  static long approximateBytes(Object value) {
    if (value == null || value instanceof Number) {
      return 16;
    } else if (value instanceof byte[] bytes) {
      return bytes.length;
    } else if (value instanceof BinarySection section) {
      return section.getSizeInBytes();
    } else if (value instanceof BinaryStringData text) {
      return text.getSizeInBytes();
    } else if (value instanceof ArrayData array) {
      return 16L * array.size();
    } else if (value instanceof GenericRowData row) {
      long total = 0;
      for (int field = 0; field < row.getArity(); field++) {
        total += approximateBytes(row.getField(field));
      }
      return total;
    }
    return 256;
  }
}

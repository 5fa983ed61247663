package org.flinkgpu.operators;

import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.File;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.flink.runtime.state.OperatorStateCheckpointOutputStream;
import org.apache.flink.runtime.state.StateInitializationContext;
import org.apache.flink.runtime.state.StatePartitionStreamProvider;
import org.apache.flink.runtime.state.StateSnapshotContext;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Plans;

/**
 * A rank that learns from a stream, and whose model is part of Flink's checkpoints.
 *
 * <p>The state passes between this operator and its worker in a file, and is raw state, so that it
 * never lies on the heap. {@code compute/training/stream_state.py} reads and writes that file.
 */
final class StreamGangOperator extends GangOperator {
  private static final long serialVersionUID = 1L;
  private static final int COPIED_AT_ONCE = 1 << 16;

  private transient Path state;

  StreamGangOperator(SessionSpec spec, RowType inputType) {
    super(spec, inputType);
  }

  /** After a change of parallelism a subtask has any number of ranks' states, even none. */
  @Override
  public void initializeState(StateInitializationContext context) throws Exception {
    super.initializeState(context);
    File file = getContainingTask().getEnvironment().getIOManager().createChannel().getPathFile();
    state = file.toPath();
    byte[] buffer = new byte[COPIED_AT_ONCE];
    try (OutputStream restored = Files.newOutputStream(state)) {
      for (StatePartitionStreamProvider partition : context.getRawOperatorStateInputs()) {
        DataInputStream stored = new DataInputStream(partition.getStream());
        for (long left = stored.readLong(); left > 0; left -= buffer.length) {
          int count = (int) Math.min(left, buffer.length);
          stored.readFully(buffer, 0, count);
          restored.write(buffer, 0, count);
        }
      }
    }
  }

  @Override
  SessionSpec opened() {
    return Plans.edited(
        spec, plan -> ((ObjectNode) plan.get("sink")).put("state", state.toString()));
  }

  @Override
  public void prepareSnapshotPreBarrier(long checkpointId) throws Exception {
    session.checkpoint(checkpointId);
  }

  /** Once the input has ended, the file keeps the last state. */
  @Override
  public void snapshotState(StateSnapshotContext context) throws Exception {
    super.snapshotState(context);
    OperatorStateCheckpointOutputStream stored = context.getRawOperatorStateOutput();
    stored.startNewPartition();
    new DataOutputStream(stored).writeLong(Files.size(state));
    Files.copy(state, stored);
  }

  /** This subtask may now skip that barrier, at which other ranks wait for it. */
  @Override
  public void notifyCheckpointAborted(long checkpointId) throws Exception {
    super.notifyCheckpointAborted(checkpointId);
    if (session != null) {
      session.abortCheckpoint(checkpointId);
    }
  }

  @Override
  public void close() throws Exception {
    super.close();
    if (state != null) {
      Files.deleteIfExists(state);
    }
  }
}

package org.flinkgpu.operators;

import java.time.Duration;
import java.util.TreeMap;
import java.util.concurrent.TimeUnit;
import org.apache.flink.api.common.TaskInfo;
import org.apache.flink.api.common.accumulators.ListAccumulator;
import org.apache.flink.api.common.functions.AggregateFunction;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.streaming.api.watermark.Watermark;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.streaming.runtime.watermarkstatus.WatermarkStatus;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.GpuException;
import org.flinkgpu.arrow.BatchReader;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;

/** One rank of a gang. It introduces the ranks to one another through the JobManager. */
class GangOperator extends FeedOperator {
  private static final long serialVersionUID = 1L;
  private static final long LONGEST_PAUSE_MILLIS = 20;

  private final boolean streamed;
  private transient ListAccumulator<String> receipts;

  GangOperator(SessionSpec spec, RowType inputType) {
    super(spec, inputType, true);
    streamed = spec.readsRing();
  }

  @Override
  public void open() throws Exception {
    receipts = new ListAccumulator<>();
    getRuntimeContext().addAccumulator(Sessions.GANG_RECEIPTS, receipts);
    super.open();
    feed.listenAlways();
  }

  @Override
  public void processElement(StreamRecord<RowData> element) throws Exception {
    if (streamed) {
      super.processElement(element);
    }
  }

  @Override
  void emit(BatchReader batch) {
    for (int row = 0; row < batch.rows(); row++) {
      receipts.add(batch.row(row).getString(0).toString());
    }
  }

  // Nothing follows a gang, and waiting for a rank to drain could stall the others.
  @Override
  public void processWatermark(Watermark mark) {}

  @Override
  public void processWatermarkStatus(WatermarkStatus status) {}

  @Override
  public JsonNode exchange(JsonNode announcement) throws Exception {
    TaskInfo task = getRuntimeContext().getTaskInfo();
    // The aggregate survives a failover, so each attempt has its own.
    String name = "gpu-gang-" + getOperatorID() + "-" + task.getAttemptNumber();
    String[] entry = {Integer.toString(task.getIndexOfThisSubtask()), announcement.toString()};
    // The adaptive batch scheduler starts some ranks while others still wait for slots.
    Duration timeout =
        session
            .options()
            .duration("gpu.worker.start-timeout")
            .plus(session.options().duration("gpu.gang.slot-timeout"));
    long deadline = System.nanoTime() + timeout.toNanos();
    for (long pause = 1; ; pause = Math.min(pause + 1, LONGEST_PAUSE_MILLIS)) {
      TreeMap<Integer, String> ranks =
          getRuntimeContext()
              .getGlobalAggregateManager()
              .updateGlobalAggregate(name, entry, new Roll());
      if (ranks.size() == task.getNumberOfParallelSubtasks()) {
        return Json.parse("[" + String.join(",", ranks.values()) + "]");
      }
      if (System.nanoTime() > deadline) {
        throw new GpuException(
            "GangError",
            String.format(
                "Only ranks %s of %d started within %d s. Raise gpu.worker.start-timeout if the"
                    + " others are merely slow.",
                ranks.keySet(), task.getNumberOfParallelSubtasks(), timeout.toSeconds()));
      }
      TimeUnit.MILLISECONDS.sleep(pause);
    }
  }

  private static final class Roll
      implements AggregateFunction<String[], TreeMap<Integer, String>, TreeMap<Integer, String>> {
    private static final long serialVersionUID = 1L;

    @Override
    public TreeMap<Integer, String> createAccumulator() {
      return new TreeMap<>();
    }

    @Override
    public TreeMap<Integer, String> add(String[] entry, TreeMap<Integer, String> ranks) {
      ranks.put(Integer.valueOf(entry[0]), entry[1]);
      return ranks;
    }

    @Override
    public TreeMap<Integer, String> getResult(TreeMap<Integer, String> ranks) {
      return new TreeMap<>(ranks);
    }

    @Override
    public TreeMap<Integer, String> merge(
        TreeMap<Integer, String> first, TreeMap<Integer, String> second) {
      first.putAll(second);
      return first;
    }
  }
}

package org.flinkgpu.session;

import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayDeque;
import java.util.HashSet;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import java.util.stream.Stream;
import org.apache.flink.core.memory.MemorySegment;
import org.apache.flink.core.memory.MemorySegmentFactory;
import org.apache.flink.metrics.Histogram;
import org.apache.flink.runtime.execution.SuppressRestartsException;
import org.apache.flink.runtime.metrics.DescriptiveStatisticsHistogram;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.util.IOUtils;
import org.flinkgpu.GpuException;
import org.flinkgpu.arrow.BatchLayout;
import org.flinkgpu.arrow.BatchReader;
import org.flinkgpu.arrow.BatchWriter;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * One subtask's conversation with a device worker.
 *
 * <p>Rows are packed into ring slots and several slots are in flight, so packing, computing and
 * emitting overlap. Results reach the listener in order, on the calling thread, from within any
 * call that sends or waits. One thread at a time may use a session.
 */
public final class Session implements AutoCloseable {
  private static final Logger LOG = LoggerFactory.getLogger(Session.class);
  private static final long EXIT_REPORT_MILLIS = 5_000;
  private static final int LATENCY_WINDOW = 1024;

  /** Receives what the worker sends. */
  public interface Listener {
    /** The batch is valid until this returns; the values read from it stay valid. */
    void onBatch(BatchReader batch) throws Exception;

    /** Answers a gang rank's address with those of all ranks. */
    default JsonNode exchange(JsonNode announcement) throws Exception {
      throw new IllegalStateException("Only a gang exchanges addresses.");
    }
  }

  private final Listener listener;
  private final BatchWriter writer;
  private final RowType receivedType;
  private final ArrayDeque<Integer> freeSlots = new ArrayDeque<>();
  private final Histogram latency = new DescriptiveStatisticsHistogram(LATENCY_WINDOW);
  private final int smallestExactBatch;
  private final Set<String> finalErrors = new HashSet<>();
  private Consumer<JsonNode> onMetrics = latest -> {};
  private TaskIdentity task;
  private WorkerLog log;
  private long[] fillingSince;
  private long timeoutMillis;
  private long silentSince;
  private boolean workerMayHoldRows;
  private GpuOptions options;
  private Channel lease;
  private Channel worker;
  private Ring ring;
  private JsonNode ready;
  private BatchReader lent;
  private int lentSlot;
  private int batchBytes;
  private int batchRows;
  private int filling = -1;
  private int usableSlots;
  private int unanswered;
  private boolean finished;
  private volatile JsonNode metrics = Json.object();

  private Session(SessionSpec spec, RowType inputType, Listener listener) {
    this.listener = listener;
    this.writer = new BatchWriter(inputType, spec.sentPositions(inputType));
    this.receivedType = spec.receivedType();
    this.smallestExactBatch = spec.smallestExactBatch();
  }

  /** Takes a worker from the pool, and opens a session whose input rows have {@code inputType}. */
  public static Session open(
      SessionSpec spec, RowType inputType, TaskIdentity task, Listener listener) throws Exception {
    Session session = new Session(spec, inputType, listener);
    try {
      session.start(spec, task);
      return session;
    } catch (Exception failure) {
      session.close();
      throw failure;
    }
  }

  /** The job's options, completed by the TaskManager's. */
  public GpuOptions options() {
    return options;
  }

  /** The worker's description of the session: its device, the reason for it, and more. */
  public JsonNode ready() {
    return ready;
  }

  /** The worker's latest counters. Safe to read from any thread. */
  public JsonNode metrics() {
    return metrics;
  }

  /** Has {@code observer} called with each new set of counters. */
  void observeMetrics(Consumer<JsonNode> observer) {
    onMetrics = observer;
  }

  /** The milliseconds from each batch's first row to its last result. */
  public Histogram latency() {
    return latency;
  }

  /** Lets a batch leave as soon as it has the rows that a stage's {@code batch_size} asks for. */
  public void sendExactBatchesAtOnce() {
    batchRows = Math.min(batchRows, smallestExactBatch);
  }

  /** The size at which a batch leaves. */
  public int batchBytes() {
    return batchBytes;
  }

  /** Whether the worker has ended the session. A gang rank may do so before its input ends. */
  public boolean isFinished() {
    return finished;
  }

  /** Whether rows wait in a batch that has not left. */
  public boolean isFilling() {
    return filling >= 0;
  }

  /** Whether rows wait for more, here or in the worker, until {@link #release}. */
  public boolean holdsRows() {
    return isFilling() || workerMayHoldRows;
  }

  /** Whether the worker owes results for batches that have left. */
  public boolean isAwaitingResults() {
    return unanswered > 0 || freeSlots.size() + (isFilling() ? 1 : 0) < usableSlots;
  }

  /** Adds a row to the current batch, which leaves when full. Waits while all slots are busy. */
  public void append(RowData row) throws Exception {
    if (filling < 0) {
      while (freeSlots.isEmpty() && !finished) {
        receive(Channel.FOREVER);
      }
      if (finished) {
        return;
      }
      filling = freeSlots.pop();
      fillingSince[filling] = System.nanoTime();
      writer.begin(ring.input(filling));
    }
    writer.append(row);
    if (writer.rows() >= batchRows || writer.bytes() >= batchBytes) {
      sendBatch();
    }
  }

  /** Sends the current batch, full or not, and delivers the results that are ready. */
  public void sendBatch() throws Exception {
    if (filling >= 0 && !finished) {
      MemorySegment slot = ring.input(filling);
      // A batch that outgrew its slot travels in the frame.
      byte[] payload = new byte[writer.bytes() > slot.size() ? Math.toIntExact(writer.bytes()) : 0];
      BatchLayout layout =
          writer.finish(payload.length > 0 ? MemorySegmentFactory.wrap(payload) : slot);
      ObjectNode header = Json.message("batch").put("slot", filling).put("rows", layout.rows());
      header.set("nodes", Json.of(layout.nodes()));
      header.set("buffers", Json.of(layout.buffers()));
      if (!isAwaitingResults()) {
        silentSince = System.nanoTime();
      }
      filling = -1;
      workerMayHoldRows = smallestExactBatch < Integer.MAX_VALUE;
      send(header, payload);
    }
    poll(0);
  }

  /** Has every row appended so far computed, even if a stage then gets fewer than it asks for. */
  public void release() throws Exception {
    sendBatch();
    if (workerMayHoldRows && !finished) {
      ask(Json.message("release"));
    }
  }

  /** Delivers the results that are ready, waiting at most this long for the first. */
  public void poll(long timeoutMillis) throws Exception {
    for (long wait = timeoutMillis; !finished && receive(wait); ) {
      wait = 0;
    }
  }

  /** Delivers the results of every row appended so far. */
  public void drain() throws Exception {
    release();
    while (!finished && isAwaitingResults()) {
      receive(Channel.FOREVER);
    }
  }

  /** Drains, and has a sink that gathers rows write them out. */
  public void flush() throws Exception {
    request(Json.message("flush"));
  }

  /** Waits until a gang's rank has learned every row appended so far, and has saved its state. */
  public void checkpoint(long id) throws Exception {
    request(Json.message("checkpoint").put("id", id));
  }

  public void abortCheckpoint(long id) throws Exception {
    if (!finished) {
      send(Json.message("aborted").put("id", id), new byte[0]);
    }
  }

  /** Has a block or file source read the share that {@code ticket} names, to its end. */
  public void read(JsonNode ticket) throws Exception {
    request(Json.message("read").set("ticket", ticket));
  }

  /**
   * Starts a {@link #read} whose batches {@link #nextBatch} gives, in a session without a listener.
   */
  public void beginReading(JsonNode ticket) throws Exception {
    ask(Json.message("read").set("ticket", ticket));
  }

  /** The batch that comes within the time, or null. It is valid until the next call. */
  public BatchReader nextBatch(long timeoutMillis) throws Exception {
    if (lent != null) {
      free(lentSlot);
      lent = null;
    }
    receive(timeoutMillis);
    return lent;
  }

  /** Ends the input, and delivers everything that is left. */
  public void finish() throws Exception {
    request(Json.message("end"));
  }

  /** Frees the worker and the ring. Before {@link #finish}, this cancels the session. */
  @Override
  public void close() {
    finished = true;
    IOUtils.closeAllQuietly(worker, lease, ring);
    ring = null;
  }

  private void start(SessionSpec spec, TaskIdentity task) throws Exception {
    this.task = task;
    options = spec.options().orElse(GpuOptions.from(task.taskManager())).withAbsolutePaths();
    JsonNode plan = spec.plan();
    plan.path("final_errors").forEach(kind -> finalErrors.add(kind.asText()));
    JsonNode grant = acquire(spec, plan.path("worker"), task);
    if (grant.path("announce").asBoolean()) {
      LOG.info("Running on {}: {}", grant.get("device").asText(), grant.get("reason").asText());
    }
    try {
      worker = new Channel(Path.of(grant.get("socket").asText()));
    } catch (IOException gone) {
      throw workerLost();
    }
    ObjectNode open = Json.message("open").put("blobs", spec.blobs().size());
    open.set("plan", plan);
    open.set("options", Json.of(options.toMap()));
    open.set("task", task.toJson());
    open.set("grant", grant);
    send(open, spec.code().archive());
    for (Blob blob : spec.blobs()) {
      ObjectNode header = Json.message("blob");
      if (blob.digest() != null) {
        LargeBlobs.locate(blob, task, header);
      }
      send(header, blob.bytes());
    }
    while (ready == null) {
      receive(Channel.FOREVER);
    }
    batchRows = Math.min(batchRows, plan.path("most_rows").asInt(batchRows));
    timeoutMillis = plan.path("timeout_millis").asLong();
  }

  private JsonNode acquire(SessionSpec spec, JsonNode needs, TaskIdentity task) throws Exception {
    String python =
        Stream.of(
                task.dependencies().holds(spec.python()) ? spec.python() : null,
                options.get("gpu.python.executable"),
                needs.path("executable").asText(null),
                spec.python(),
                task.taskManager().getString("python.executable", "python3"))
            .filter(Objects::nonNull)
            .findFirst()
            .orElseThrow();
    Duration timeout = options.duration("gpu.worker.start-timeout");
    String packagePath = needs.path("package_path").asText(null);
    lease = WorkerPool.connect(python, packagePath, task.dependencies(), timeout);
    ObjectNode request =
        Json.message("acquire")
            .put("version", GpuOptions.VERSION)
            .put("code", spec.code().digest());
    request.set("needs", needs.isObject() ? needs : Json.object());
    request.set("options", Json.of(options.toMap()));
    request.set("task", task.toJson());
    request.set("gpus", Json.of(task.gpuIndices()));
    Channel.Frame reply = null;
    try {
      lease.send(request);
      while (reply == null) {
        reply = lease.receive(Channel.FOREVER); // The supervisor enforces the start timeout.
      }
    } catch (IOException gone) {
      throw GpuException.worker("The workers' supervisor was killed. Run the job again.");
    }
    if (reply.type().equals("error")) {
      throw error(reply.header());
    }
    return reply.header();
  }

  private void request(JsonNode message) throws Exception {
    sendBatch();
    if (!finished) {
      ask(message);
    }
    while (unanswered > 0 && !finished) {
      receive(Channel.FOREVER);
    }
  }

  private void ask(JsonNode message) throws Exception {
    if (!isAwaitingResults()) {
      silentSince = System.nanoTime();
    }
    workerMayHoldRows = false;
    unanswered++;
    send(message, new byte[0]);
  }

  private void send(JsonNode header, byte[] payload) throws Exception {
    try {
      worker.send(header, payload);
    } catch (IOException closed) {
      // The next receive finds the worker's last words, or that it left none.
      LOG.debug("The worker closed its socket.", closed);
    }
  }

  private boolean receive(long waitMillis) throws Exception {
    boolean isTimed = timeoutMillis > 0 && isAwaitingResults();
    Channel.Frame frame;
    try {
      frame = worker.receive(isTimed ? Math.min(waitMillis, timeoutMillis) : waitMillis);
    } catch (IOException closed) {
      throw workerLost();
    }
    if (frame == null) {
      if (isTimed
          && TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - silentSince) >= timeoutMillis) {
        throw GpuException.worker(
            "The worker gave no result within the call's timeout of "
                + timeoutMillis
                + " ms. Raise or remove it.");
      }
      return false;
    }
    JsonNode header = frame.header();
    if (header.has("metrics")) {
      metrics = header.get("metrics");
      onMetrics.accept(metrics);
    }
    switch (frame.type()) {
      case "ready" -> mapRing(header);
      case "batch" -> deliver(header, frame.payload());
      case "consumed" -> reclaim(header);
      case "answered" -> unanswered--;
      case "announce" ->
          send(
              Json.message("peers").set("peers", listener.exchange(header.get("value"))),
              new byte[0]);
      case "finished", "error" -> end(header);
      default -> throw GpuException.worker("The worker sent an unknown message: " + frame.type());
    }
    silentSince = System.nanoTime();
    return true;
  }

  private void end(JsonNode lastWord) throws InterruptedException {
    if (log != null) {
      log.awaitEnd();
    }
    if (lastWord.has("kind")) {
      GpuException error = error(lastWord);
      if (finalErrors.contains(error.kind())
          || (!finalErrors.isEmpty() && lastWord.has("remedy"))) {
        error.initCause(
            new SuppressRestartsException(new Exception("A restart would fail alike.")));
      }
      throw error;
    }
    finished = true;
  }

  private void mapRing(JsonNode header) throws InterruptedException {
    try {
      ring =
          new Ring(
              Path.of(header.get("ring").asText()),
              header.get("slots").asInt(),
              header.get("slot_bytes").asInt());
      if (header.hasNonNull("log")) {
        log = new WorkerLog(header.get("log").asText(), task);
      }
    } catch (IOException gone) {
      throw workerLost();
    }
    for (int slot = 0; slot < ring.slots(); slot++) {
      freeSlots.add(slot);
    }
    usableSlots = ring.slots();
    fillingSince = new long[ring.slots()];
    batchBytes = header.get("batch_bytes").asInt();
    batchRows = header.get("batch_rows").asInt();
    ready = header;
    try {
      worker.send(Json.message("mapped"));
    } catch (IOException gone) {
      throw workerLost();
    }
  }

  /** A function that kept a view of its input keeps the slot too. */
  private void reclaim(JsonNode consumed) {
    int slot = consumed.get("slot").asInt();
    latency.update(TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - fillingSince[slot]));
    if (consumed.get("kept").asBoolean()) {
      usableSlots--;
    } else {
      freeSlots.push(slot);
    }
  }

  private void deliver(JsonNode header, byte[] payload) throws Exception {
    int slot = header.get("slot").asInt();
    MemorySegment memory = payload.length > 0 ? MemorySegmentFactory.wrap(payload) : ring.whole();
    BatchLayout layout =
        new BatchLayout(
            header.get("rows").asInt(),
            Json.ints(header.get("nodes")),
            Json.ints(header.get("buffers")));
    BatchReader batch = new BatchReader(receivedType, layout, memory);
    if (listener == null) {
      lent = batch;
      lentSlot = slot;
    } else {
      listener.onBatch(batch);
      free(slot);
    }
  }

  private void free(int slot) throws Exception {
    send(Json.message("free").put("slot", slot), new byte[0]);
  }

  private GpuException workerLost() throws InterruptedException {
    try {
      Channel.Frame report = lease.receive(EXIT_REPORT_MILLIS);
      if (report != null) {
        return error(report.header());
      }
    } catch (IOException supervisorGone) {
      LOG.debug("The supervisor is gone too.", supervisorGone);
    }
    return GpuException.worker("The connection to the device worker was lost. Run the job again.");
  }

  private static GpuException error(JsonNode header) {
    GpuException error =
        new GpuException(header.get("kind").asText(), header.get("message").asText());
    if (header.has("remedy")) { // For GangJob, which sees a failure only as text.
      error.addSuppressed(new Exception("[flink-gpu remedy] " + header.get("remedy")));
    }
    return error;
  }
}

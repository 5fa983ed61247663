package org.flinkgpu.operators;

import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.function.Consumer;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;
import org.apache.flink.api.common.state.ListState;
import org.apache.flink.api.common.state.ListStateDescriptor;
import org.apache.flink.api.common.state.OperatorStateStore;
import org.apache.flink.api.common.typeutils.TypeSerializer;
import org.apache.flink.metrics.MetricGroup;
import org.apache.flink.runtime.state.StateInitializationContext;
import org.apache.flink.streaming.api.operators.AbstractStreamOperator;
import org.apache.flink.streaming.api.operators.BoundedOneInput;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.api.watermark.Watermark;
import org.apache.flink.streaming.runtime.streamrecord.StreamElement;
import org.apache.flink.streaming.runtime.streamrecord.StreamElementSerializer;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.streaming.runtime.watermarkstatus.WatermarkStatus;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.binary.BinaryRowData;
import org.apache.flink.table.data.utils.JoinedRowData;
import org.apache.flink.table.data.utils.ProjectedRowData;
import org.apache.flink.table.runtime.generated.GeneratedProjection;
import org.apache.flink.table.runtime.generated.Projection;
import org.apache.flink.table.runtime.typeutils.InternalSerializers;
import org.apache.flink.table.runtime.typeutils.RowDataSerializer;
import org.apache.flink.util.IOUtils;
import org.flinkgpu.arrow.BatchReader;
import org.flinkgpu.session.Session;
import org.flinkgpu.session.SessionMetrics;
import org.flinkgpu.sql.calls.Subtask;

/**
 * Takes the place of the operator that Flink planned for SQL calls. Each row goes through one or
 * more sessions, and keeps its kind and timestamp. None is in flight when a barrier passes.
 */
public final class CallOperator extends AbstractStreamOperator<RowData>
    implements OneInputStreamOperator<RowData, RowData>, BoundedOneInput, GpuOperator {
  private static final long serialVersionUID = 1L;

  /** Where Flink's asynchronous operator saves the rows that it has in flight. */
  private static final String ASYNC_STATE = "_async_wait_operator_state_";

  private record Waiting(StreamRecord<RowData> kept, GenericRowData values) {}

  private final Calls calls;
  private final GeneratedProjection forwarded;
  private final RowDataSerializer wholeRows;
  private final boolean boundsDelay;

  /** Each column's position, or that of a NULL behind the row where nothing will read it. */
  private int[] keptColumns;

  private transient Projection<RowData, BinaryRowData> projection;
  private transient RowData.FieldGetter[] getters;
  private transient List<TypeSerializer<Object>> copiers;
  private transient List<Link> links;
  private transient List<StreamRecord<RowData>> restored;
  private transient boolean reusesObjects;
  private transient RowCopies copies;
  private transient UnaryOperator<RowData> withoutUnread;

  /** With one session, no row's values outlive a call, so all rows use these. */
  private transient GenericRowData sharedValues;

  private CallOperator(
      Calls calls,
      GeneratedProjection forwarded,
      RowDataSerializer wholeRows,
      boolean boundsDelay) {
    this.calls = calls;
    this.forwarded = forwarded;
    this.wholeRows = wholeRows;
    this.boundsDelay = boundsDelay;
  }

  /** Keeps the columns that Flink's projection selects. */
  public static CallOperator keeping(GeneratedProjection columns, Calls calls, boolean streaming) {
    return new CallOperator(calls, columns, null, streaming);
  }

  public static CallOperator keepingAll(RowDataSerializer rows, Calls calls, boolean streaming) {
    return new CallOperator(calls, null, rows, streaming);
  }

  /** Lets it put NULL for the columns that the next operator does not read. */
  public void keepOnly(Set<Integer> read) {
    if (wholeRows != null) {
      int arity = wholeRows.getArity();
      keptColumns =
          IntStream.range(0, arity).map(column -> read.contains(column) ? column : arity).toArray();
    }
  }

  @Override
  public String label() {
    return calls.label();
  }

  @Override
  public String uid() {
    return calls.uid();
  }

  @Override
  public boolean isPlanned() {
    return true;
  }

  @Override
  public void initializeState(StateInitializationContext context) throws Exception {
    super.initializeState(context);
    restored = new ArrayList<>();
    OperatorStateStore store = context.getOperatorStateStore();
    if (wholeRows != null && store.getRegisteredStateNames().contains(ASYNC_STATE)) {
      ListState<StreamElement> inFlight =
          store.getListState(
              new ListStateDescriptor<>(ASYNC_STATE, new StreamElementSerializer<>(wholeRows)));
      for (StreamElement element : inFlight.get()) {
        if (element.isRecord()) {
          restored.add(element.asRecord());
        }
      }
      inFlight.clear();
    }
  }

  @Override
  @SuppressWarnings("unchecked")
  public void open() throws Exception {
    super.open();
    reusesObjects = getExecutionConfig().isObjectReuseEnabled();
    projection = forwarded == null ? null : forwarded.newInstance(getUserCodeClassloader());
    List<Calls.Argument> arguments = calls.arguments();
    getters =
        arguments.stream().map(each -> each.getter().get()).toArray(RowData.FieldGetter[]::new);
    copiers = arguments.stream().map(each -> InternalSerializers.create(each.type())).toList();
    copies = new RowCopies();
    withoutUnread = UnaryOperator.identity();
    if (keptColumns != null) {
      ProjectedRowData projected = ProjectedRowData.from(keptColumns);
      JoinedRowData padded = new JoinedRowData();
      RowData nullColumn = new GenericRowData(1);
      withoutUnread = row -> projected.replaceRow(padded.replace(row, nullColumn));
    }
    links = new ArrayList<>();
    int width = getters.length;
    for (Calls.Step step : calls.steps()) {
      Link link = new Link(step, width, links.size());
      links.add(link);
      link.open();
      width += step.outputs();
    }
    sharedValues = new GenericRowData(width);
    // Inside an operator for several inputs, there is no state to initialize.
    for (StreamRecord<RowData> element :
        restored == null ? List.<StreamRecord<RowData>>of() : restored) {
      processElement(element);
    }
    restored = null;
  }

  @Override
  public void processElement(StreamRecord<RowData> element) throws Exception {
    RowData row = element.getValue();
    RowData kept = keep(row);
    boolean isShared = links.size() == 1;
    GenericRowData values = isShared ? sharedValues : new GenericRowData(sharedValues.getArity());
    for (int position = 0; position < getters.length; position++) {
      Object value = getters[position].getFieldOrNull(row);
      values.setField(
          position, isShared || value == null ? value : copiers.get(position).copy(value));
    }
    links.get(0).add(new Waiting(element.copy(kept), values));
  }

  @Override
  public void processWatermark(Watermark mark) throws Exception {
    drain();
    super.processWatermark(mark);
  }

  @Override
  public void processWatermarkStatus(WatermarkStatus status) throws Exception {
    drain();
    super.processWatermarkStatus(status);
  }

  @Override
  public void prepareSnapshotPreBarrier(long checkpointId) throws Exception {
    drain();
  }

  @Override
  public void endInput() throws Exception {
    for (Link link : links) {
      link.session.finish();
      link.waiting.requireEmpty();
      SessionMetrics.accumulate(getRuntimeContext(), link.session);
      link.session.close();
    }
  }

  @Override
  public void close() throws Exception {
    if (links != null) {
      links.forEach(link -> IOUtils.closeQuietly(link.session));
    }
    copies = null; // Flink holds on to a finished task for some seconds.
    super.close();
  }

  /**
   * Where objects are reused, what comes next copies what it holds, so a kept row may be reused
   * too.
   */
  private RowData keep(RowData row) {
    if (projection == null && !reusesObjects) {
      return row;
    }
    BinaryRowData columns =
        projection == null
            ? wholeRows.toBinaryRow(withoutUnread.apply(row))
            : projection.apply(row);
    RowData kept = reusesObjects ? copies.of(columns) : columns.copy();
    kept.setRowKind(row.getRowKind());
    return kept;
  }

  private void drain() throws Exception {
    for (Link link : links) {
      link.session.drain();
    }
  }

  /** One session, which hands its rows to the next or to the output. */
  private final class Link implements Session.Listener, Consumer<RowData> {
    private final Calls.Step step;
    private final int firstOutput;
    private final int index;
    private final ProjectedRowData sent;
    private final WaitingRows<Waiting> waiting = new WaitingRows<>();
    private Session session;
    private Feed feed;
    private StreamRecord<RowData> emitting;

    Link(Calls.Step step, int firstOutput, int index) {
      this.step = step;
      this.firstOutput = firstOutput;
      this.index = index;
      sent = ProjectedRowData.from(step.positions());
    }

    void open() throws Exception {
      Subtask subtask = new Subtask(getRuntimeContext());
      session = subtask.open(step.spec().specFor(subtask), step.sent(), this);
      feed = new Feed(session, getProcessingTimeService(), boundsDelay);
      MetricGroup group = getMetricGroup();
      SessionMetrics.register(
          index == 0 ? group : group.addGroup("session", "" + (index + 1)), session);
    }

    void add(Waiting row) throws Exception {
      long bytes = WaitingRows.approximateBytes(row.kept().getValue());
      if (row.values() != sharedValues) {
        bytes += WaitingRows.approximateBytes(row.values());
      }
      waiting.add(row, bytes, sent.replaceRow(row.values()), session, feed);
    }

    @Override
    public void onBatch(BatchReader batch) throws Exception {
      boolean isLast = index == links.size() - 1;
      if (isLast && reusesObjects) {
        batch.reuseVectors();
      }
      for (int row = 0; row < batch.rows(); row++) {
        Waiting next = waiting.remove();
        for (int column = 0; column < step.outputs(); column++) {
          next.values().setField(firstOutput + column, batch.get(row, column));
        }
        if (isLast) {
          emitting = next.kept();
          if (reusesObjects) {
            copies.releaseBefore((BinaryRowData) emitting.getValue());
          }
          calls.results().emit(emitting.getValue(), next.values(), this);
        } else {
          links.get(index + 1).add(next);
        }
      }
    }

    @Override
    public void accept(RowData result) {
      output.collect(emitting.replace(result));
    }
  }
}

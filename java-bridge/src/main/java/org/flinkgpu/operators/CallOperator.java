package org.flinkgpu.operators;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Consumer;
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
import org.apache.flink.table.data.utils.ProjectedRowData;
import org.apache.flink.table.runtime.generated.GeneratedProjection;
import org.apache.flink.table.runtime.generated.Projection;
import org.apache.flink.table.runtime.typeutils.InternalSerializers;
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
  private final TypeSerializer<RowData> wholeRows;
  private final boolean boundsDelay;

  private transient Projection<RowData, BinaryRowData> projection;
  private transient RowData.FieldGetter[] getters;
  private transient List<TypeSerializer<Object>> copiers;
  private transient List<Link> links;
  private transient List<StreamRecord<RowData>> restored;
  private transient boolean reusesObjects;

  /** With one session, no row's values outlive a call, so all rows use these. */
  private transient GenericRowData sharedValues;

  private CallOperator(
      Calls calls,
      GeneratedProjection forwarded,
      TypeSerializer<RowData> wholeRows,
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

  public static CallOperator keepingAll(
      TypeSerializer<RowData> rows, Calls calls, boolean streaming) {
    return new CallOperator(calls, null, rows, streaming);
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
    getters = arguments.stream().map(each -> each.getter().get()).toArray(RowData.FieldGetter[]::new);
    copiers = arguments.stream().map(each -> InternalSerializers.create(each.type())).toList();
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
    for (StreamRecord<RowData> element : restored == null ? List.<StreamRecord<RowData>>of() : restored) {
      processElement(element);
    }
    restored = null;
  }

  @Override
  public void processElement(StreamRecord<RowData> element) throws Exception {
    RowData row = element.getValue();
    RowData kept;
    if (projection == null) {
      kept = reusesObjects ? wholeRows.copy(row) : row;
    } else {
      kept = projection.apply(row).copy();
      kept.setRowKind(row.getRowKind());
    }
    boolean isShared = links.size() == 1;
    GenericRowData values = isShared ? sharedValues : new GenericRowData(sharedValues.getArity());
    for (int position = 0; position < getters.length; position++) {
      Object value = getters[position].getFieldOrNull(row);
      values.setField(position, isShared || value == null ? value : copiers.get(position).copy(value));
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
    super.close();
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
      SessionMetrics.register(index == 0 ? group : group.addGroup("session", "" + (index + 1)), session);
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

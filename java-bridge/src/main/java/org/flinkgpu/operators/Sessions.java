package org.flinkgpu.operators;

import java.util.ArrayList;
import java.util.List;
import org.apache.flink.api.common.RuntimeExecutionMode;
import org.apache.flink.api.common.functions.Partitioner;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.dag.Transformation;
import org.apache.flink.api.java.functions.KeySelector;
import org.apache.flink.configuration.BatchExecutionOptions;
import org.apache.flink.configuration.ExecutionOptions;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.operators.ChainingStrategy;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.api.transformations.OneInputTransformation;
import org.apache.flink.streaming.api.transformations.PartitionTransformation;
import org.apache.flink.streaming.api.transformations.PhysicalTransformation;
import org.apache.flink.streaming.runtime.partitioner.GlobalPartitioner;
import org.apache.flink.streaming.runtime.partitioner.RebalancePartitioner;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.StringData;
import org.apache.flink.table.runtime.typeutils.InternalSerializers;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;
import org.apache.flink.table.runtime.typeutils.RowDataSerializer;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.VarCharType;
import org.flinkgpu.GpuException;
import org.flinkgpu.routing.Routing;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;

/** Adds sessions to streams of {@link RowData}. */
public final class Sessions {
  /** Keeps the input's parallelism, so that the operator is chained to it. */
  public static final int SAME_PARALLELISM = 0;

  public static final RowType TICKET =
      RowType.of(false, new LogicalType[] {VarCharType.STRING_TYPE}, new String[] {"ticket"});

  /** The accumulator that lists the receipts of a gang's ranks. */
  public static final String GANG_RECEIPTS = "gang.receipts";

  private Sessions() {}

  /**
   * Feeds {@code input} to a session whose source is the ring. Where the plan's sink has a {@code
   * result}, each row gets one result, with the columns that it lists.
   */
  public static DataStream<RowData> feed(
      DataStream<RowData> input, SessionSpec spec, int parallelism) {
    RowType inputType = rowType(input);
    RowType received = spec.receivedType();
    boolean streaming = !isBatch(input);
    JsonNode result = spec.plan().path("sink").path("result");
    DataStream<RowData> dealt = parallelism == SAME_PARALLELISM ? input : input.rebalance();
    if (result.isMissingNode()) {
      return attach(dealt, new FeedOperator(spec, inputType, streaming), received, parallelism);
    }
    RowType type = resultType(inputType, spec);
    return attach(dealt, new MapOperator(spec, inputType, type, streaming), type, parallelism);
  }

  /**
   * Feeds a session that writes. Where {@code marked} is not null, rows may be changes, and it is
   * their type with a last column for whether each is a retraction.
   */
  public static DataStream<RowData> write(
      DataStream<RowData> input, SessionSpec spec, RowType marked, int parallelism) {
    FeedOperator operator =
        marked == null
            ? new FeedOperator(spec, rowType(input), false)
            : new WriteOperator(spec, marked);
    return attach(input, operator, spec.receivedType(), parallelism);
  }

  /** The columns that a plan's {@code result} lists, each the session's or else the input's. */
  public static RowType resultType(RowType input, SessionSpec spec) {
    RowType received = spec.receivedType();
    List<RowType.RowField> fields = new ArrayList<>();
    for (JsonNode name : spec.plan().path("sink").path("result")) {
      RowType origin = received.getFieldIndex(name.asText()) >= 0 ? received : input;
      fields.add(origin.getFields().get(origin.getFieldIndex(name.asText())));
    }
    return new RowType(false, fields);
  }

  /** One ticket for each of {@code shares} subtasks. */
  public static DataStream<RowData> tickets(StreamExecutionEnvironment env, int shares) {
    DataStream<Long> numbers = env.fromSequence(0, shares - 1).name("Shares").setParallelism(1);
    if (shares > 1) {
      // A parallel source would give a quick subtask a slow one's ticket too.
      numbers = numbers.partitionCustom(new ToSubtask(), new ToSubtask());
    }
    return numbers
        .map(share -> ticket(share, shares), InternalTypeInfo.of(TICKET))
        .name("Tickets")
        .setParallelism(shares);
  }

  /** Runs a session whose source is blocks or files, once for each ticket. */
  public static DataStream<RowData> read(DataStream<RowData> tickets, SessionSpec spec) {
    // Trades live in the JobManager's memory, so nothing that outlives it may depend on them.
    boolean trades =
        isBatch(tickets)
            && !tickets
                .getExecutionEnvironment()
                .getConfiguration()
                .get(BatchExecutionOptions.JOB_RECOVERY_ENABLED);
    ShareOperator operator = new ShareOperator(spec, TICKET, trades);
    return attach(tickets, operator, spec.receivedType(), SAME_PARALLELISM);
  }

  /** Publishes what the writers' receipts name, in one subtask. */
  public static DataStream<RowData> commit(DataStream<RowData> receipts, SessionSpec spec) {
    CommitOperator operator = new CommitOperator(spec, rowType(receipts));
    // A barrier must not overtake the receipts of the rows before it.
    GlobalPartitioner<RowData> aligned = new GlobalPartitioner<>();
    aligned.disableUnalignedCheckpoints();
    Transformation<RowData> gathered =
        receipts.getParallelism() == 1
            ? receipts.getTransformation()
            : new PartitionTransformation<>(receipts.getTransformation(), aligned);
    DataStream<RowData> input = new DataStream<>(receipts.getExecutionEnvironment(), gathered);
    DataStream<RowData> committed = attach(input, operator, spec.receivedType(), 1);
    committed.getTransformation().setMaxParallelism(1);
    return committed;
  }

  /** A gang's ranks. The all-to-all edge makes them start together. */
  public static DataStream<RowData> gang(DataStream<RowData> input, SessionSpec spec, int ranks) {
    GangOperator operator = new GangOperator(spec, rowType(input));
    DataStream<RowData> ranked = attach(input.rebalance(), operator, spec.receivedType(), ranks);
    // A speculative copy of a rank would join the gang too.
    ((PhysicalTransformation<?>) ranked.getTransformation())
        .setSupportsConcurrentExecutionAttempts(false);
    return ranked;
  }

  /** The ranks of a gang that takes checkpoints. */
  public static DataStream<RowData> streamGang(
      DataStream<RowData> input, SessionSpec spec, int ranks) {
    // A barrier that overtook the end of the input would reach only some of the ranks in time.
    RebalancePartitioner<RowData> inTurn = new RebalancePartitioner<>();
    inTurn.disableUnalignedCheckpoints();
    Transformation<RowData> dealt =
        new PartitionTransformation<>(input.getTransformation(), inTurn);
    return attach(
        new DataStream<>(input.getExecutionEnvironment(), dealt),
        new StreamGangOperator(spec, rowType(input)),
        spec.receivedType(),
        ranks);
  }

  public static RowType rowType(DataStream<RowData> rows) {
    TypeInformation<RowData> type = rows.getType();
    if (type instanceof InternalTypeInfo<RowData> internal) {
      return internal.toRowType();
    }
    throw GpuException.usage(
        "The stream's type is " + type + ". Declare it with InternalTypeInfo.of(rowType).");
  }

  private static final class ToSubtask implements KeySelector<Long, Long>, Partitioner<Long> {
    private static final long serialVersionUID = 1L;

    @Override
    public Long getKey(Long share) {
      return share;
    }

    @Override
    public int partition(Long share, int subtasks) {
      return (int) (share % subtasks);
    }
  }

  private static RowData ticket(long share, int shares) {
    String json = Json.object().put("share", share).put("shares", shares).toString();
    return GenericRowData.of(StringData.fromString(json));
  }

  public static boolean isBatch(DataStream<RowData> stream) {
    return stream.getExecutionEnvironment().getConfiguration().get(ExecutionOptions.RUNTIME_MODE)
        == RuntimeExecutionMode.BATCH;
  }

  /** Gives each row, whole, to {@code calls}, whose rows have the type {@code result}. */
  public static DataStream<RowData> call(DataStream<RowData> input, Calls calls, RowType result) {
    RowDataSerializer rows = InternalSerializers.create(rowType(input));
    CallOperator operator = CallOperator.keepingAll(rows, calls, !isBatch(input));
    return attach(input, operator, result, SAME_PARALLELISM);
  }

  /** Builds the transformation without registering it, so it only runs where a sink needs it. */
  private static <O extends OneInputStreamOperator<RowData, RowData> & GpuOperator>
      DataStream<RowData> attach(
          DataStream<RowData> input, O operator, RowType type, int parallelism) {
    Routing.install(input.getExecutionEnvironment());
    Transformation<RowData> upstream = input.getTransformation();
    boolean same = parallelism == SAME_PARALLELISM;
    OneInputTransformation<RowData, RowData> transformation =
        new OneInputTransformation<>(
            upstream,
            operator.label(),
            operator,
            InternalTypeInfo.of(type),
            same ? upstream.getParallelism() : parallelism,
            !same || upstream.isParallelismConfigured());
    transformation.setChainingStrategy(ChainingStrategy.ALWAYS);
    // Here too, since an environment that forbids generated ids checks before submission.
    if (operator.uid() != null) {
      transformation.setUid(operator.uid());
    }
    return new DataStream<>(input.getExecutionEnvironment(), transformation);
  }
}

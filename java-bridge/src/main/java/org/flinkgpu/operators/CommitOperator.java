package org.flinkgpu.operators;

import org.apache.flink.api.common.state.ListState;
import org.apache.flink.api.common.state.ListStateDescriptor;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.runtime.state.StateInitializationContext;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.StringData;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.session.SessionSpec;

/**
 * Gathers the writers' receipts, and has the worker publish what they name when the input ends.
 * They are state, so that files written before a checkpoint are still named after a restore.
 */
final class CommitOperator extends SessionOperator {
  private static final long serialVersionUID = 1L;

  private transient ListState<String> receipts;

  CommitOperator(SessionSpec spec, RowType receiptType) {
    super(spec, receiptType);
  }

  @Override
  public void initializeState(StateInitializationContext context) throws Exception {
    super.initializeState(context);
    receipts =
        context
            .getOperatorStateStore()
            .getListState(new ListStateDescriptor<>("receipts", Types.STRING));
  }

  @Override
  public void processElement(StreamRecord<RowData> element) throws Exception {
    receipts.add(element.getValue().getString(0).toString());
  }

  @Override
  public void endInput() throws Exception {
    for (String receipt : receipts.get()) {
      session.append(GenericRowData.of(StringData.fromString(receipt)));
    }
    super.endInput();
  }
}

package org.flinkgpu.operators;

import java.util.HashMap;
import org.apache.flink.api.common.functions.AggregateFunction;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.types.logical.RowType;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;

/**
 * Has the worker read shares of a persisted table or of files. Each input row is a ticket for one
 * share, as JSON with the fields {@code share} and {@code shares}.
 */
final class ShareOperator extends SessionOperator {
  private static final long serialVersionUID = 1L;

  private final boolean tradesTickets;

  /** With {@code tradesTickets}, a ticket is traded for a share that the worker has cached. */
  ShareOperator(SessionSpec spec, RowType ticketType, boolean tradesTickets) {
    super(spec, ticketType);
    this.tradesTickets = tradesTickets;
  }

  @Override
  public void processElement(StreamRecord<RowData> element) throws Exception {
    ObjectNode ticket = (ObjectNode) Json.parse(element.getValue().getString(0).toString());
    JsonNode held = session.ready().path("held");
    if (tradesTickets && held.size() > 1) {
      ticket.put("share", claim(ticket.get("share").asInt(), held));
    }
    session.read(ticket);
  }

  private int claim(int ticket, JsonNode held) throws Exception {
    // The ticket, then the cached fraction of each share.
    double[] request = new double[1 + held.size()];
    request[0] = ticket;
    for (int share = 0; share < held.size(); share++) {
      request[1 + share] = held.get(share).asDouble();
    }
    HashMap<Integer, Integer> claims =
        getRuntimeContext()
            .getGlobalAggregateManager()
            .updateGlobalAggregate("gpu-shares-" + getOperatorID(), request, new Claims());
    return claims.get(ticket);
  }

  /** Maps tickets to shares one to one. A ticket keeps its share when its task is retried. */
  static final class Claims
      implements AggregateFunction<double[], HashMap<Integer, Integer>, HashMap<Integer, Integer>> {
    private static final long serialVersionUID = 1L;

    @Override
    public HashMap<Integer, Integer> createAccumulator() {
      return new HashMap<>();
    }

    @Override
    public HashMap<Integer, Integer> add(double[] request, HashMap<Integer, Integer> claims) {
      int ticket = (int) request[0];
      int shares = request.length - 1;
      int best = -1;
      for (int step = 0; step < shares; step++) {
        int share = (ticket + step) % shares;
        if (!claims.containsValue(share) && (best < 0 || request[1 + share] > request[1 + best])) {
          best = share;
        }
      }
      claims.putIfAbsent(ticket, best);
      return claims;
    }

    @Override
    public HashMap<Integer, Integer> getResult(HashMap<Integer, Integer> claims) {
      return new HashMap<>(claims);
    }

    @Override
    public HashMap<Integer, Integer> merge(
        HashMap<Integer, Integer> first, HashMap<Integer, Integer> second) {
      throw new UnsupportedOperationException("Global aggregates are never merged.");
    }
  }
}

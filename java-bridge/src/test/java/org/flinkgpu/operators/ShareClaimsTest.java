package org.flinkgpu.operators;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.HashMap;
import java.util.Map;
import org.junit.jupiter.api.Test;

class ShareClaimsTest {
  private final ShareOperator.Claims claims = new ShareOperator.Claims();
  private final HashMap<Integer, Integer> shareByTicket = claims.createAccumulator();

  @Test
  void withNothingCachedEachTicketKeepsItsShare() {
    claims.add(new double[] {1, 0, 0}, shareByTicket);
    claims.add(new double[] {0, 0, 0}, shareByTicket);
    assertEquals(Map.of(0, 0, 1, 1), shareByTicket);
  }

  @Test
  void aTicketIsTradedForACachedShareAndNoShareIsGivenTwice() {
    claims.add(new double[] {0, 0, 0.1, 1}, shareByTicket);
    claims.add(new double[] {2, 0, 0.1, 1}, shareByTicket);
    claims.add(new double[] {1, 0, 0.1, 1}, shareByTicket);
    assertEquals(Map.of(0, 2, 2, 1, 1, 0), shareByTicket);
  }

  @Test
  void aRetriedTicketGetsItsShareAgain() {
    claims.add(new double[] {0, 0, 1}, shareByTicket);
    claims.add(new double[] {0, 1, 0}, shareByTicket);
    assertEquals(Map.of(0, 1), shareByTicket);
  }
}

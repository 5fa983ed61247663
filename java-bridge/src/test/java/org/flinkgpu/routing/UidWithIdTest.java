package org.flinkgpu.routing;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.Random;
import org.apache.flink.runtime.jobgraph.OperatorID;
import org.apache.flink.streaming.api.graph.StreamGraphHasherV2;
import org.junit.jupiter.api.Test;

class UidWithIdTest {
  @Test
  void flinkHashesTheUidToTheId() {
    Random random = new Random(0);
    for (int trial = 0; trial < 10; trial++) {
      OperatorID id = new OperatorID(trial * random.nextLong(), trial * random.nextLong());
      String uid = UidWithId.of(id);
      assertArrayEquals(id.getBytes(), StreamGraphHasherV2.generateUserSpecifiedHash(uid));
      assertTrue(uid.matches(UidWithId.PREFIX + "\\p{Graph}+"), uid);
    }
  }
}

package org.flinkgpu.sql.calls;

import static org.apache.flink.table.api.config.ExecutionConfigOptions.TABLE_EXEC_ASYNC_VECTOR_SEARCH_TIMEOUT;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.Map;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableConfig;
import org.flinkgpu.GpuException;
import org.junit.jupiter.api.Test;

class InFlightTest {
  private final TableConfig session = TableConfig.getDefault();

  @Test
  void onlyWhatTheUserLeftUnsetIsRaisedAndRestored() {
    session.set(TABLE_EXEC_ASYNC_VECTOR_SEARCH_TIMEOUT, Duration.ofSeconds(5));
    Map<String, String> before = session.toMap();

    InFlight.VECTOR_SEARCH.raise(session);
    assertEquals(1024, InFlight.VECTOR_SEARCH.resolve(session, new Configuration()));
    assertEquals(Duration.ofSeconds(5), session.get(TABLE_EXEC_ASYNC_VECTOR_SEARCH_TIMEOUT));

    InFlight.VECTOR_SEARCH.restore(session);
    assertEquals(before, session.toMap());
  }

  @Test
  void theClustersSettingAndThenTheCallsWin() {
    session.setRootConfiguration(
        Configuration.fromMap(
            Map.of("table.exec.async-ml-predict.max-concurrent-operations", "200")));
    InFlight.ML_PREDICT.raise(session);
    assertEquals(200, InFlight.ML_PREDICT.resolve(session, new Configuration()));
    assertEquals(300, InFlight.ML_PREDICT.resolve(session, call(300)));
    assertThrows(GpuException.class, () -> InFlight.ML_PREDICT.resolve(session, call(0)));
  }

  @Test
  void flinksDefaultIsReportedWithItsFix() {
    String warning = InFlight.ML_PREDICT.warning(10).orElseThrow();
    assertTrue(warning.contains("MAP['max-concurrent-operations', '4096']"), warning);
    assertTrue(InFlight.ML_PREDICT.warning(4096).isEmpty());
  }

  private static Configuration call(int limit) {
    return Configuration.fromMap(Map.of("max-concurrent-operations", Integer.toString(limit)));
  }
}

package org.flinkgpu.session;

import java.util.HashSet;
import java.util.List;
import java.util.Set;
import org.apache.flink.api.common.functions.RuntimeContext;
import org.apache.flink.metrics.Gauge;
import org.apache.flink.metrics.MetricGroup;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;

/** Publishes a session's counters. The worker counts them in {@code runtime/counters.py}. */
public final class SessionMetrics {
  private static final List<String> COUNTERS =
      List.of(
          "rowsIn",
          "rowsOut",
          "bytesIn",
          "bytesOut",
          "batches",
          "transferMillis",
          "computeMillis",
          "bytesToDevice",
          "bytesFromDevice",
          "fallbacks",
          "retries",
          "badRows",
          "bytesRead",
          "cacheHits",
          "cacheMisses",
          "unlockedRings");

  private SessionMetrics() {}

  /** Registers gauges in the group {@code gpu}. */
  public static void register(MetricGroup operator, Session session) {
    MetricGroup group = operator.addGroup("gpu");
    for (String name : List.of("device", "deviceReason")) {
      group.gauge(name, (Gauge<String>) () -> session.metrics().path(name).asText());
    }
    COUNTERS.forEach(name -> registerNumber(group, session, name));
    registerNumber(group, session, "deviceMemoryBytes");
    registerNumber(group, session, "workerPid");
    registerNumber(group, session, "tableVersion");
    registerNumber(group, session, "modelVersion");
    group.histogram("latencyMillis", session.latency());
    Set<String> registered = new HashSet<>();
    session.observeMetrics(
        latest ->
            latest
                .path("own")
                .fieldNames()
                .forEachRemaining(
                    path -> {
                      if (registered.add(path)) {
                        registerOwn(operator, session, path);
                      }
                    }));
  }

  /** Adds a finished session's counters to the job's accumulators, which outlive the job. */
  public static void accumulate(RuntimeContext context, Session session) {
    for (String name : COUNTERS) {
      context.getLongCounter("gpu." + name).add(session.metrics().path(name).asLong());
    }
    context.getLongCounter("gpu.sessions").add(1);
    context.getLongCounter("gpu.sessions." + session.metrics().path("device").asText()).add(1);
    context.getLongCounter("gpu.workersStarted").add(session.ready().path("cold").asInt());
    session
        .ready()
        .path("cards")
        .forEach(card -> context.getLongCounter("gpu.cards." + card.asText()).add(1));
  }

  /** A metric of the user's code. Its path is JSON: groups, as names or pairs, then its name. */
  private static void registerOwn(MetricGroup operator, Session session, String path) {
    JsonNode parts = Json.parse(path);
    MetricGroup group = operator;
    for (int depth = 0; depth < parts.size() - 1; depth++) {
      JsonNode part = parts.get(depth);
      group =
          part.isArray()
              ? group.addGroup(part.get(0).asText(), part.get(1).asText())
              : group.addGroup(part.asText());
    }
    Gauge<Number> value = () -> session.metrics().path("own").path(path).numberValue();
    group.gauge(parts.get(parts.size() - 1).asText(), value);
  }

  private static void registerNumber(MetricGroup group, Session session, String name) {
    group.gauge(name, (Gauge<Long>) () -> session.metrics().path(name).asLong());
  }
}

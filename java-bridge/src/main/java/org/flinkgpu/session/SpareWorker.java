package org.flinkgpu.session;

import java.io.IOException;
import java.util.Objects;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.flinkgpu.GpuException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Has an embedded program's first worker start and import torch, while Flink itself is loading. */
public final class SpareWorker {
  private static final Logger LOG = LoggerFactory.getLogger(SpareWorker.class);
  private static final AtomicBoolean IS_STARTED = new AtomicBoolean();

  private SpareWorker() {}

  /** Returns at once. {@code needsJson} is what a Python client's workers need. */
  public static void start(Configuration settings, String needsJson) {
    if (!IS_STARTED.getAndSet(true)) {
      Configuration copy = new Configuration(settings);
      Thread thread = new Thread(() -> ask(copy, Json.parse(needsJson)), "gpu-spare-worker");
      thread.setDaemon(true);
      thread.start();
    }
  }

  private static void ask(Configuration settings, JsonNode needs) {
    try {
      GpuOptions options = GpuOptions.from(settings).withAbsolutePaths();
      if (!options.flag("gpu.worker.start-early")) {
        return;
      }
      String python =
          Objects.requireNonNullElse(
              options.get("gpu.python.executable"), needs.get("executable").asText());
      ObjectNode request = Json.message("prepare").put("version", GpuOptions.VERSION);
      request.set("needs", needs);
      request.set("options", Json.of(options.toMap()));
      try (Channel supervisor =
          WorkerPool.connect(
              python,
              needs.path("package_path").asText(null),
              new Dependencies(settings, null),
              options.duration("gpu.worker.start-timeout"))) {
        supervisor.send(request);
      }
    } catch (IOException | InterruptedException | GpuException failure) {
      // A job that needs a worker meets the same cause, and reports it. One with archives has its
      // own workers.
      LOG.debug("No worker is started early.", failure);
    }
  }
}

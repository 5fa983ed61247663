package org.flinkgpu.session;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Copies what a session's functions print and log into the TaskManager's log.
 *
 * <p>The lines have a pipe and a thread of their own, so that a talkative function never waits for
 * a subtask that is waiting for it. The Python side is {@code worker/output.py}.
 */
final class WorkerLog {
  private static final Logger LOG = LoggerFactory.getLogger("org.flinkgpu.functions");
  private static final long LAST_LINES_MILLIS = 500;

  private final Thread thread;

  WorkerLog(String pipe, TaskIdentity task) throws IOException {
    BufferedReader lines = Files.newBufferedReader(Path.of(pipe));
    String origin =
        String.format(
            "[job %s, subtask %d of %s]",
            task.job(), task.task().getIndexOfThisSubtask(), task.task().getTaskName());
    thread = new Thread(() -> copy(lines, origin), "flink-gpu log " + origin);
    thread.setDaemon(true);
    thread.start();
  }

  /** Waits briefly for the worker's last lines, so that they come before the job's end. */
  void awaitEnd() throws InterruptedException {
    thread.join(LAST_LINES_MILLIS);
  }

  private static void copy(BufferedReader lines, String origin) {
    try (lines) {
      for (String line = lines.readLine(); line != null; line = lines.readLine()) {
        JsonNode entry = Json.parse(line);
        String text = entry.get("text").asText();
        switch (entry.get("level").asText()) {
          case "error" -> LOG.error("{} {}", origin, text);
          case "warning" -> LOG.warn("{} {}", origin, text);
          default -> LOG.info("{} {}", origin, text);
        }
      }
    } catch (IOException | UncheckedIOException workerDied) {
      LOG.debug("{} The worker's log broke off.", origin, workerDied);
    }
  }
}

package org.flinkgpu;

import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.flink.util.ExceptionUtils;

/**
 * A failure with a cause that the user can act on.
 *
 * <p>The message is framed by markers because Flink carries failures between processes as text, and
 * the Python client turns the framed part back into the error class that {@code kind} names.
 */
public final class GpuException extends RuntimeException {
  private static final long serialVersionUID = 1L;
  private static final Pattern FRAMED =
      Pattern.compile("(?s)\\[flink-gpu (\\w+Error)] (.*?) \\[/flink-gpu]");

  private final String kind;

  public GpuException(String kind, String message) {
    super("[flink-gpu " + kind + "] " + message + " [/flink-gpu]");
    this.kind = kind;
  }

  /** The name of the matching class in {@code flink_gpu.errors}. */
  public String kind() {
    return kind;
  }

  /** Whether the text of a failure holds one of these. */
  public static boolean isIn(String text) {
    return text.contains("[/flink-gpu]");
  }

  /** The one among a job's causes of failure, or else an unchecked form of the failure. */
  public static RuntimeException among(Exception failure, String action) {
    Matcher framed = FRAMED.matcher(ExceptionUtils.stringifyException(failure));
    if (!(failure instanceof GpuException) && framed.find()) {
      GpuException found = new GpuException(framed.group(1), framed.group(2));
      found.initCause(failure);
      return found;
    }
    return failure instanceof RuntimeException unchecked
        ? unchecked
        : new IllegalStateException(action + " failed.", failure);
  }

  public static GpuException usage(String message) {
    return new GpuException("UsageError", message);
  }

  public static GpuException data(String message) {
    return new GpuException("DataError", message);
  }

  public static GpuException storage(String message) {
    return new GpuException("StorageError", message);
  }

  public static GpuException setup(String message) {
    return new GpuException("SetupError", message);
  }

  public static GpuException worker(String message) {
    return new GpuException("WorkerError", message);
  }
}

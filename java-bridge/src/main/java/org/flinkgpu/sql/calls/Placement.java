package org.flinkgpu.sql.calls;

import org.flinkgpu.GpuException;

/**
 * Where a session asks to run.
 *
 * @param device null leaves it to {@code gpu.device}
 * @param isolated whether each subtask has a process of its own
 * @param stayOnCpu why a GPU would not pay under {@code auto}, or null
 */
public record Placement(String device, boolean isolated, String stayOnCpu) {
  public static final Placement CPU = on("cpu");

  public Placement {
    if (device != null && !device.matches("auto|cpu|cuda(:\\d+)?")) {
      throw GpuException.usage(
          "Unknown device '" + device + "'. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.");
    }
  }

  public static Placement on(String device) {
    return new Placement(device, false, null);
  }
}

package org.flinkgpu.session;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.time.Duration;
import java.util.Map;
import org.apache.flink.configuration.Configuration;
import org.flinkgpu.GpuException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class SessionSpecTest {
  private static GpuOptions options(Map<String, String> values) {
    return GpuOptions.from(Configuration.fromMap(values));
  }

  @Test
  void aJobsOptionsComeBeforeTheTaskManagersAndThenTheDefaults() {
    GpuOptions merged =
        options(Map.of("gpu.device", "cpu"))
            .orElse(options(Map.of("gpu.device", "cuda", "gpu.ring.slots", "2")));
    assertEquals(Map.of("gpu.device", "cpu", "gpu.ring.slots", "2"), merged.toMap());
    assertEquals(Duration.ofMinutes(2), merged.duration("gpu.worker.start-timeout"));
  }

  @Test
  void anUnknownOptionIsAnError() {
    GpuException error = assertThrows(GpuException.class, () -> options(Map.of("gpu.devise", "x")));
    assertEquals("UsageError", error.kind());
  }

  @Test
  void theDigestOfUserCodeFollowsItsContentsAlone(@TempDir Path folder) throws IOException {
    Configuration files = Configuration.fromMap(Map.of("python.files", folder.toString()));
    Path module = Files.writeString(folder.resolve("model.py"), "x = 1");
    String first = UserCode.from(files).digest();

    Files.setLastModifiedTime(module, FileTime.fromMillis(0));
    Files.writeString(Files.createDirectory(folder.resolve("__pycache__")).resolve("m.pyc"), "?");
    assertEquals(first, UserCode.from(files).digest());

    Files.writeString(module, "x = 2");
    assertNotEquals(first, UserCode.from(files).digest());
  }
}

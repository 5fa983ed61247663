package org.flinkgpu.embedded;

import java.io.IOException;
import java.net.URISyntaxException;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.flink.streaming.api.graph.StreamGraph;

/**
 * Lets jobs use this jar where the JVM has it on its class path, with classes that are compiled
 * already.
 */
final class OwnJar {
  static final boolean IS_ON_CLASS_PATH =
      OwnJar.class.getClassLoader() == ClassLoader.getSystemClassLoader();

  private OwnJar() {}

  /**
   * A job without jars needs no class loader of its own, so it also finds the code that Flink
   * generated before.
   */
  static void leaveOutOf(StreamGraph graph) {
    if (IS_ON_CLASS_PATH) {
      graph.getUserJars().removeIf(jar -> isThisJar(jar.toUri().getPath()));
    }
  }

  private static boolean isThisJar(String file) {
    try {
      Path own = Path.of(OwnJar.class.getProtectionDomain().getCodeSource().getLocation().toURI());
      return Files.isSameFile(own, Path.of(file));
    } catch (IOException | URISyntaxException elsewhere) {
      return false;
    }
  }
}

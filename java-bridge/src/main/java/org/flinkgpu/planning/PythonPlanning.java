package org.flinkgpu.planning;

import java.io.File;
import java.io.IOException;
import java.net.URISyntaxException;
import java.net.URL;
import java.nio.file.Path;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.util.MutableURLClassLoader;

/**
 * Flink plans scalar GPU calls with the classes of flink-python, which lies in its {@code opt/}.
 */
final class PythonPlanning {
  private PythonPlanning() {}

  /** Lets the planner load those classes, where a Java job's class path lacks them. */
  static void provide(ClassLoader loader) {
    if (loader.getResource("org/apache/flink/python/PythonOptions.class") != null
        || !(loader instanceof MutableURLClassLoader extensible)) {
      return;
    }
    try {
      URL runtime = StreamGraph.class.getProtectionDomain().getCodeSource().getLocation();
      File[] jars =
          Path.of(runtime.toURI())
              .resolveSibling("../opt")
              .toFile()
              .listFiles((folder, name) -> name.matches("flink-python.*\\.jar"));
      if (jars != null && jars.length > 0) {
        extensible.addURL(jars[0].toURI().toURL());
      }
    } catch (URISyntaxException | IOException unusual) {
      throw new IllegalStateException("Flink's own jar has no usable location.", unusual);
    }
  }
}

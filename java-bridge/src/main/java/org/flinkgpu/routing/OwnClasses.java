package org.flinkgpu.routing;

import java.io.IOException;
import java.io.Serializable;
import org.apache.flink.util.InstantiationUtil;
import org.flinkgpu.GpuException;

/**
 * The SQL client loads this jar anew for each statement, so a function in a graph may be of another
 * copy of its class than the one that the rewriting knows.
 */
final class OwnClasses {
  private static final ClassLoader LOADER = OwnClasses.class.getClassLoader();

  private OwnClasses() {}

  static boolean isOfAnotherCopy(Object value) {
    return value instanceof Serializable
        && value.getClass().getName().startsWith("org.flinkgpu.")
        && value.getClass().getClassLoader() != LOADER;
  }

  static Object adopt(Object value) {
    return isOfAnotherCopy(value) ? copy((Serializable) value) : value;
  }

  static <T extends Serializable> T copy(T value) {
    try {
      return InstantiationUtil.clone(value, LOADER);
    } catch (IOException | ClassNotFoundException failure) {
      throw GpuException.setup(
          "The flink-gpu jar on the client's class path is not the job's. Use one version for both: "
              + failure);
    }
  }
}

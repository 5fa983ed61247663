package org.flinkgpu.planning;

import java.lang.reflect.Field;
import org.flinkgpu.GpuException;

/** Reaches the parts of a table environment that Flink keeps to itself. */
final class Reflection {
  private Reflection() {}

  @SuppressWarnings("unchecked")
  static <T> T field(Class<?> owner, Object instance, String name) {
    try {
      Field field = owner.getDeclaredField(name);
      field.setAccessible(true);
      return (T) field.get(instance);
    } catch (ReflectiveOperationException missing) {
      throw unsupported(missing);
    }
  }

  @SuppressWarnings("unchecked")
  static <T> T call(Object instance, String method) {
    try {
      return (T) instance.getClass().getMethod(method).invoke(instance);
    } catch (ReflectiveOperationException missing) {
      throw unsupported(missing);
    }
  }

  private static GpuException unsupported(Exception cause) {
    return GpuException.setup("flink-gpu needs Flink 2.3, and this is another version: " + cause);
  }
}

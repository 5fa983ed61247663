package org.flinkgpu.embedded;

import java.lang.reflect.InvocationHandler;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Proxy;
import org.apache.commons.lang3.ArrayUtils;

/** Stands in front of one of Flink's objects, whichever methods its version has. */
final class Proxies {
  private Proxies() {}

  static <T> T of(InvocationHandler handler, Class<T> type, Class<?>... more) {
    return type.cast(
        Proxy.newProxyInstance(type.getClassLoader(), ArrayUtils.add(more, type), handler));
  }

  static Object forward(Object target, Method method, Object[] arguments) throws Throwable {
    try {
      return method.invoke(target, arguments);
    } catch (InvocationTargetException failed) {
      throw failed.getCause();
    }
  }
}

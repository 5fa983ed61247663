package org.flinkgpu.api;

import java.util.HashMap;
import java.util.Map;
import java.util.Objects;
import java.util.function.Supplier;

/** The settings of one of the {@link Algorithms}. Each method returns a changed copy. */
public abstract class Settings<T extends Settings<T>> {
  final Map<String, Object> values = new HashMap<>();
  private final Supplier<T> empty;

  Settings(Supplier<T> empty) {
    this.empty = empty;
  }

  T with(String name, Object value) {
    T copy = empty.get();
    copy.values.putAll(values);
    copy.values.put(name, Objects.requireNonNull(value, name));
    return copy;
  }
}

package org.flinkgpu.api;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.StreamSupport;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.flinkgpu.GpuException;

/** What an algorithm reports. docs/algorithms.md lists the names. An undefined figure is NaN. */
public class Figures {
  private final JsonNode figures;

  Figures(JsonNode receipt) {
    figures = receipt.get("figures");
  }

  public List<String> names() {
    List<String> names = new ArrayList<>();
    figures.fieldNames().forEachRemaining(names::add);
    return names;
  }

  /** A figure that is one number, such as {@code inertia}. */
  public double figure(String name) {
    if (found(name).isArray()) {
      throw GpuException.usage("'" + name + "' is a series of numbers. Call series for it.");
    }
    return number(found(name));
  }

  /** A figure with a number for each cluster, component or epoch, or else its only number. */
  public double[] series(String name) {
    return found(name).isArray()
        ? StreamSupport.stream(found(name).spliterator(), false)
            .mapToDouble(Figures::number)
            .toArray()
        : new double[] {figure(name)};
  }

  @Override
  public String toString() {
    return figures.toString();
  }

  private static double number(JsonNode value) {
    return value.isNull() ? Double.NaN : value.asDouble();
  }

  private JsonNode found(String name) {
    if (!figures.has(name)) {
      throw GpuException.usage(
          "There is no figure '" + name + "'. The figures are " + names() + ".");
    }
    return figures.get(name);
  }
}

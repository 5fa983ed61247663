package org.flinkgpu;

import java.util.Set;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.table.factories.Factory;

/** A factory of something that is named by its identifier alone. */
public abstract class OptionlessFactory implements Factory {
  @Override
  public final Set<ConfigOption<?>> requiredOptions() {
    return Set.of();
  }

  @Override
  public final Set<ConfigOption<?>> optionalOptions() {
    return Set.of();
  }
}

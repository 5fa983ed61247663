package org.flinkgpu.sql;

import java.util.Set;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.table.factories.FactoryUtil;
import org.apache.flink.table.factories.ModuleFactory;
import org.apache.flink.table.module.Module;
import org.flinkgpu.routing.Routing;

/** Serves {@code LOAD MODULE gpu}, which takes no options. */
public final class GpuModuleFactory implements ModuleFactory {
  @Override
  public String factoryIdentifier() {
    return GpuModule.NAME;
  }

  @Override
  public Set<ConfigOption<?>> requiredOptions() {
    return Set.of();
  }

  @Override
  public Set<ConfigOption<?>> optionalOptions() {
    return Set.of();
  }

  @Override
  public Module createModule(Context context) {
    FactoryUtil.createModuleFactoryHelper(this, context).validate();
    Routing.requireFindableTarget(context.getConfiguration());
    return new GpuModule();
  }
}

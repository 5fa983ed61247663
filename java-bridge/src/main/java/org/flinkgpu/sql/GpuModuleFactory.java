package org.flinkgpu.sql;

import org.apache.flink.table.factories.FactoryUtil;
import org.apache.flink.table.factories.ModuleFactory;
import org.apache.flink.table.module.Module;
import org.flinkgpu.OptionlessFactory;
import org.flinkgpu.routing.Routing;

/** Serves {@code LOAD MODULE gpu}, which takes no options. */
public final class GpuModuleFactory extends OptionlessFactory implements ModuleFactory {
  @Override
  public String factoryIdentifier() {
    return GpuModule.NAME;
  }

  @Override
  public Module createModule(Context context) {
    FactoryUtil.createModuleFactoryHelper(this, context).validate();
    Routing.requireFindableTarget(context.getConfiguration());
    return new GpuModule();
  }
}

package org.flinkgpu.sql.functions;

import org.apache.flink.table.catalog.Catalog;
import org.apache.flink.table.factories.CatalogFactory;
import org.apache.flink.table.factories.FactoryUtil;
import org.flinkgpu.OptionlessFactory;
import org.flinkgpu.algorithms.Procedures;

/** Serves {@code CREATE CATALOG gpu WITH ('type' = 'gpu')}. */
public final class GpuCatalogFactory extends OptionlessFactory implements CatalogFactory {
  @Override
  public String factoryIdentifier() {
    return GpuCatalog.NAME;
  }

  @Override
  public Catalog createCatalog(Context context) {
    FactoryUtil.createCatalogFactoryHelper(this, context).validate();
    return new GpuCatalog(
        context.getName(),
        context.getConfiguration(),
        call -> Procedures.jobsOf(call, context.getConfiguration()));
  }
}

package org.flinkgpu.planning;

import java.util.List;
import java.util.Map;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.catalog.DefaultCatalogTable;
import org.apache.flink.table.connector.source.DynamicTableSource;
import org.apache.flink.table.factories.DynamicTableSourceFactory;
import org.apache.flink.table.factories.FactoryUtil;
import org.flinkgpu.GpuException;
import org.flinkgpu.OptionlessFactory;

/** Hands the planner the {@link MappedTable} that an anonymous table carries. */
public final class MappedTableFactory extends OptionlessFactory
    implements DynamicTableSourceFactory {
  static final String IDENTIFIER = "gpu-call";

  /** Flink describes a table by options alone, which could not hold another table. */
  static final class Carrier extends DefaultCatalogTable {
    private final MappedTable source;

    Carrier(Schema schema, MappedTable source) {
      super(schema, null, List.of(), Map.of(FactoryUtil.CONNECTOR.key(), IDENTIFIER));
      this.source = source;
    }
  }

  @Override
  public String factoryIdentifier() {
    return IDENTIFIER;
  }

  @Override
  public DynamicTableSource createDynamicTableSource(Context context) {
    if (context.getCatalogTable().getOrigin() instanceof Carrier carrier) {
      return carrier.source.copy();
    }
    throw GpuException.usage(
        "Only map_batches makes tables with the connector " + IDENTIFIER + ".");
  }
}

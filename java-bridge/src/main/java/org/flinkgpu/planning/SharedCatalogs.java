package org.flinkgpu.planning;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.internal.TableEnvironmentImpl;
import org.apache.flink.table.catalog.Catalog;
import org.apache.flink.table.catalog.CatalogManager;
import org.flinkgpu.FlinkInternals;

/**
 * Lets several threads create, list and drop an environment's tables, views, models and functions.
 *
 * <p>Flink keeps them in plain maps, which then fail or lose entries.
 */
public final class SharedCatalogs {
  private SharedCatalogs() {}

  public static void install(TableEnvironment environment) {
    CatalogManager catalogs = ((TableEnvironmentImpl) environment).getCatalogManager();
    share(catalogs, FlinkInternals.TEMPORARY_TABLES, FlinkInternals.TEMPORARY_MODELS);
    share(
        FlinkInternals.FUNCTIONS.of(environment),
        FlinkInternals.TEMPORARY_FUNCTIONS,
        FlinkInternals.TEMPORARY_SYSTEM_FUNCTIONS);
    Catalog builtIn = catalogs.getCatalogOrError(catalogs.getBuiltInCatalogName());
    if (FlinkInternals.MEMORY_TABLES.isOn(builtIn)) {
      share(
          builtIn,
          FlinkInternals.MEMORY_TABLES,
          FlinkInternals.MEMORY_MODELS,
          FlinkInternals.MEMORY_FUNCTIONS);
    }
  }

  private static void share(Object owner, FlinkInternals... fields) {
    for (FlinkInternals field : fields) {
      Map<?, ?> entries = field.of(owner);
      if (!(entries instanceof ConcurrentHashMap)) {
        field.set(owner, new ConcurrentHashMap<>(entries));
      }
    }
  }
}
